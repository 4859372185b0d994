"""The `multibox` command line."""
