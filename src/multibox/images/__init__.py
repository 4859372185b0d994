"""Image and video decoding, encoding, resizing and drawing."""

from multibox.utils.system import override_environ

# Importing OpenCV's wheel modifies the library search path, which child processes would inherit.
with override_environ():
    import cv2  # noqa: F401
