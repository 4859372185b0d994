"""Conversion of checkpoints from other projects, and detectors from model hubs."""
