"""Ranking of suspected label errors, from detections on images that the model has not seen."""
