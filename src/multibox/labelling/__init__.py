"""Automatic labeling: draft annotations from a model, for correction in a labeling tool."""
