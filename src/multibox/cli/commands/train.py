"""The `train` command."""

import gc
import sys
from typing import Annotated, Any

import cyclopts

import multibox
from multibox.cli.options import CLASS_OPTIONS

OPTION_TYPES = {
    **CLASS_OPTIONS,
    "rate": Annotated[float | None, cyclopts.Parameter(alias="--lr")],
    "freeze": list[str] | None,
}


def run_train(*data: str, **options: Any) -> None:
    from multibox.utils.system import configure_allocator

    configure_allocator()
    multibox.train(data, **options)
    # Collecting PyTorch's objects at exit takes a second. Triton would report its own as leaked.
    if "triton" not in sys.modules:
        gc.freeze()
