"""The exception for invalid user input, and helpers that format error messages."""

from collections.abc import Iterable
from difflib import get_close_matches


class MultiboxError(Exception):
    """Invalid input. The message names the file or option and the cause."""


def make_unknown_name_error(kind: str, name: str, choices: Iterable[str]) -> MultiboxError:
    """Build the error for a `name` that is not in `choices`, suggesting the closest match."""
    choices = list(choices)
    closest = get_close_matches(name, choices, n=1)
    hint = f" Did you mean {closest[0]!r}?" if closest else ""
    return MultiboxError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}.")


def summarize_error(error: BaseException) -> str:
    """Return the first line of `error` without its final period, or its type name if empty."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
