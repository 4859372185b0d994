"""Terminal output that several commands share."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from multibox.utils.errors import MultiboxError
from multibox.utils.terminal import console, escape_control_characters, is_progress_enabled, stdout


def raise_if_failed(failure_count: int) -> None:
    if failure_count:
        files = "input file" if failure_count == 1 else "input files"
        raise MultiboxError(f"{failure_count:,} {files} failed; see the errors above.")


def show_spinner(text: str) -> AbstractContextManager[object]:
    return console.status(text) if is_progress_enabled() else nullcontext()


def print_line(text: str, style: str | None = None) -> None:
    """Print one line of a result, which may contain untrusted file or class names."""
    stdout.print(escape_control_characters(text), style=style)


def print_report_path(output_directory: str | None) -> None:
    if output_directory:
        print_line(f"Report: {Path(output_directory, 'report.html')}")
