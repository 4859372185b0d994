"""Backbones: feature extractors that map normalized images to feature maps."""
