"""One trainer for all architectures and recipes."""
