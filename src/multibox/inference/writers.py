"""Output files that are written incrementally, and the CSV format for detections."""

import csv
import logging
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from io import StringIO
from pathlib import Path
from typing import BinaryIO

import msgspec

from multibox.detections import Detections
from multibox.utils.files import Overwrite, check_output_file, make_header_matcher, open_output_file
from multibox.utils.names import iter_numbered_paths
from multibox.utils.paths import format_path

logger = logging.getLogger(__name__)

STANDARD_OUTPUT = Path("-")
# Spreadsheets evaluate a cell that starts with one of these as a formula, even after spaces.
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")

is_detections_csv = make_header_matcher(rb"image,(frame,time,)?(id,)?label,score,x0,y0,x1,y1\r\n")
is_event_log = make_header_matcher(rb'\{"event":"(cross|enter|exit)","name":"')


class _IncompleteOutputError(Exception):
    """Makes `open_output_file` keep the existing file when no other exception does."""


@contextmanager
def open_incremental_output(
    path: Path, overwrite: Overwrite, is_complete: Callable[[Path, BaseException | None], bool]
) -> Iterator[BinaryIO]:
    """Open `name.partial.suffix`, and rename it to `path` on exit if it is complete.

    Args:
        path: The final path, or `-` for standard output.
        overwrite: Whether an existing file at `path` may be replaced.
        is_complete: Called with `path` and the exception that ended the block, if any. An output
            can be complete despite an exception: Ctrl-C is the normal way to stop a camera.
    """
    if path == STANDARD_OUTPUT:
        yield sys.stdout.buffer
        return
    error, partial_path = None, None
    output = open_output_file(path, overwrite=overwrite, keep_partial=True)
    try:
        with suppress(_IncompleteOutputError), output as file:
            partial_path = Path(file.name)
            try:
                yield file
            except BaseException as raised:
                error = raised
            if not is_complete(path, error):
                raise error or _IncompleteOutputError
    finally:
        if partial_path and partial_path != path and partial_path.exists():
            logger.warning("The incomplete output is saved in %s.", partial_path)
    if error:
        raise error


@contextmanager
def open_event_log(path: Path, truncate: bool) -> Iterator[Callable[[Sequence[object]], None]]:
    """Yield a function that appends events to `path` as JSON Lines.

    Unlike other outputs, the file has its final name from the start, for programs that follow it.

    Args:
        path: The file, or `-` for standard output.
        truncate: At the first call, move the events of a previous run to a numbered file.
    """

    def write_events(events: Sequence[object]) -> None:
        nonlocal truncate
        if truncate:
            _back_up_events(path)
            file.truncate(0)  # a rename would detach the programs that follow the file
            truncate = False
        file.write(encoder.encode_lines(events))
        file.flush()

    encoder = msgspec.json.Encoder()
    with ExitStack() as stack:
        if path == STANDARD_OUTPUT:
            file, truncate = sys.stdout.buffer, False
        else:
            check_output_file(path, is_event_log)
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(path.open("ab"))
            # Pipes and redirected standard output are only appended to.
            truncate = truncate and path.is_file() and not os.path.sameopenfile(file.fileno(), 1)
        yield write_events


def _back_up_events(path: Path) -> None:
    if path.stat().st_size:
        backup_path = next(p for p in iter_numbered_paths(path) if not os.path.lexists(p))
        with path.open("rb") as source, open_output_file(backup_path, overwrite=False) as target:
            shutil.copyfileobj(source, target)
        logger.info("Moved the earlier events of %s to %s.", path, backup_path)


class CsvFormatter:
    """Formats detections as CSV, one row per detection."""

    def __init__(self, has_frames: bool, has_ids: bool) -> None:
        optional_columns = ["frame", "time"] * has_frames + ["id"] * has_ids
        self._columns = ["image", *optional_columns, "label", "score", "x0", "y0", "x1", "y1"]
        self._pending_header = ",".join(self._columns) + "\r\n"

    def format_rows(
        self, image: str, detections: Detections, frame: int | None, time: float | None
    ) -> bytes:
        """Return the rows of one image or frame. The first call also returns the header."""
        header, self._pending_header = self._pending_header, ""
        image = escape_csv_formula(format_path(image))
        shared_cells = {"image": image, "frame": frame, "time": time and round(time, 6)}
        text = StringIO()
        # Quote all text, because spreadsheets in many locales also split cells at `;`.
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
        for record in detections.records():
            row = shared_cells | record | {"label": escape_csv_formula(record["label"])}
            writer.writerow(map(row.get, self._columns))
        return (header + text.getvalue()).encode()


def escape_csv_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    is_formula = text.lstrip().startswith(_FORMULA_PREFIXES) or text.startswith(("\t", "\r"))
    return f"'{text}" if is_formula else text
