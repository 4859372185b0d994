"""The built-in detector architectures, one module per paper."""
