"""A Label Studio ML backend: predictions in the editor, and retraining on its annotations."""
