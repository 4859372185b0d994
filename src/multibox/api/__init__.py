"""The public functions, one per CLI command, which combine the lower-level packages."""
