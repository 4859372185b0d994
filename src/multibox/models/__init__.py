"""Network definitions, model configuration and model files."""
