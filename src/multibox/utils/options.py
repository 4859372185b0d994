"""Types, defaults and validation of options that several commands share.

This module imports no heavy library, so that `--help` stays fast.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, Union, get_args

from multibox.utils.errors import MultiboxError, make_unknown_name_error
from multibox.utils.paths import StrPath

if TYPE_CHECKING:
    from torch import nn

# A model file, a run directory, a model name such as `bundled`, or a network from `build`.
Model = Union[StrPath, "nn.Module"]
# A side length, (width, height), or a string such as `512x288`.
SizeOption = int | str | tuple[int, int]
Layout = Literal["native", "yolo", "ssd"]  # the input and output tensors of an export
Metric = Literal["voc07", "voc", "coco"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]

DEFAULT_SCORE = 0.3  # score threshold of a model whose card specifies none
DEFAULT_MINUTES = 5  # training time if neither minutes nor epochs is given
MIN_INPUT_SIDE, MAX_INPUT_SIDE = 32, 4096


def parse_size(size: SizeOption) -> tuple[int, int]:
    """Parse a network input size into (width, height)."""
    parts = size if isinstance(size, tuple | list) else str(size).lower().split("x")
    sides = [int(side) if str(side).isdecimal() else 0 for side in parts]
    if len(sides) not in (1, 2) or not MIN_INPUT_SIDE <= min(sides) <= max(sides) <= MAX_INPUT_SIDE:
        raise MultiboxError(
            f"--size is from {MIN_INPUT_SIDE} to {MAX_INPUT_SIDE}, as in 320 or 512x288, "
            f"not {size}."
        )
    return sides[0], sides[-1]


def check_unit_interval(option: str, value: float | None) -> None:
    """Raise an error that names `option` unless `value` is None or in [0, 1]. NaN is rejected."""
    if value is not None and not 0 <= value <= 1:
        raise MultiboxError(f"{option} must be from 0 to 1, not {value}.")


def select_precision(requested: str, supported: Sequence[Precision], backend: str) -> Precision:
    """Validate `requested` for `backend`. `auto` selects the first (fastest) of `supported`."""
    if requested not in get_args(Precision):
        raise make_unknown_name_error("precision", requested, get_args(Precision))
    for precision in supported:
        if requested in ("auto", precision):
            return precision
    raise MultiboxError(
        f"{backend} cannot run in {requested}. Choose from: {', '.join(supported)}."
    )
