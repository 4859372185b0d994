"""Inference: input sources, preprocessing, engines, postprocessing and output writers."""

from collections.abc import Mapping, Sequence
from typing import Any

# The `line` and `zone` options: `[NAME=]X,Y,X,Y...` or coordinates, a list of those, or coordinates
# by name. It is defined here so that a signature can use it without importing the tracker.
Regions = str | Sequence[Any] | Mapping[str, Any]
