"""The SSD family of object detectors: train in minutes on a CPU, run in real time."""

import lazy_loader

__version__ = "0.2.0"

# The public names are listed in `__init__.pyi`. Each is imported on first access, so that a program
# loads only the libraries that it uses.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
