"""Shared utilities: errors, files, paths, names, concurrency and the terminal."""
