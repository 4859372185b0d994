"""Boxes as `x0, y0, x1, y1` in continuous pixels; (0, 0) is the top left corner of the image."""
