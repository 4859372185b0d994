"""The `serve` command."""

from contextlib import suppress
from typing import Any

import multibox


def run_serve(*args: Any, **options: Any) -> None:
    # Ctrl-C and SIGTERM are a normal shutdown. They are re-raised after the last response is sent.
    with suppress(KeyboardInterrupt):
        multibox.serve(*args, **options)
