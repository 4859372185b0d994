"""Terminal output. Logs and progress go to standard error, so that results can be piped."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich.console import Console

if TYPE_CHECKING:
    from rich.progress import Progress, ProgressColumn

# Markup and emoji codes are disabled, so that class and file names are printed verbatim.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
stdout = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)

_package_logger = logging.getLogger("multibox")

# Control characters, bidirectional overrides, and surrogates (undecodable bytes in file names).
_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_PREFIXES = {logging.WARNING: "Warning: ", logging.ERROR: "multibox: "}
_STYLES = {logging.DEBUG: "dim", logging.WARNING: "yellow"}


def escape_control_characters(text: str) -> str:
    """Replace characters that a terminal would interpret with Python escapes such as `\\x1b`."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


class ConsoleHandler(logging.Handler):
    """Prints each log record as one line on standard error, above any active progress bar.

    Newlines are escaped like other control characters, so a file name cannot forge a log line.
    """

    def emit(self, record: logging.LogRecord) -> None:
        message = _PREFIXES.get(record.levelno, "") + record.getMessage()
        console.print(escape_control_characters(message), style=_STYLES.get(record.levelno))


@contextmanager
def log_to_console(level: int) -> Iterator[None]:
    """Print the package's log records of at least `level` for the duration of the block."""
    handler = ConsoleHandler()
    previous_level, previous_propagate = _package_logger.level, _package_logger.propagate
    _package_logger.addHandler(handler)
    _package_logger.setLevel(level)
    _package_logger.propagate = False  # a library's root handler would print each record again
    try:
        yield
    finally:
        _package_logger.removeHandler(handler)
        _package_logger.setLevel(previous_level)
        _package_logger.propagate = previous_propagate


def is_progress_enabled() -> bool:
    """Return whether stderr is a terminal and the `multibox` logger is not set above INFO."""
    return console.is_terminal and _package_logger.level <= logging.INFO


def create_progress_bar(*columns: ProgressColumn) -> Progress:
    """Create a transient progress bar, which is hidden unless `is_progress_enabled()`."""
    from rich.progress import Progress

    return Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=sys.stdout.isatty(),  # piped results must not go to the terminal
        disable=not is_progress_enabled(),
    )
