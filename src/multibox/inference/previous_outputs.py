"""Recognition of the outputs that an earlier `predict` wrote for the same input file.

Each output ends with a trailer that holds a hash of its input's path. A rerun thus replaces its
own outputs, and never those of another input with the same name.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

from multibox.utils.files import OUTPUT_MARKER, has_output_marker
from multibox.utils.names import casefold_name
from multibox.utils.paths import DirectoryWalker

UNKNOWN_SOURCE = b""  # the id of the outputs of multibox 0.2, whose trailer has no hash

_ID_BYTES = 16
_ID_HEADER = (8 + _ID_BYTES).to_bytes(4) + b"free"  # an ignored MP4 box, like `OUTPUT_MARKER`
_TRAILER_BYTES = len(_ID_HEADER) + _ID_BYTES + len(OUTPUT_MARKER)
_CROP_NAME = re.compile(r"(.*?)(_frame\d{6,})?_\d+(_id\d+)?(-\d+)?\.(jpg|png)", re.DOTALL)
_NUMBER_SUFFIX = re.compile(r"(-\d+)+$")

FileId = tuple[int, int] | None


def compute_source_id(location: object, output_directory: Path) -> bytes:
    """Hash the location of an input. The id survives moving it together with `output_directory`."""
    if isinstance(location, Path):
        location = location.resolve()
        with suppress(ValueError):  # on another Windows drive
            location = os.path.relpath(location, output_directory.resolve())
    return blake2b(os.fsencode(str(location)), digest_size=_ID_BYTES).digest()


def make_trailer(source_id: bytes) -> bytes:
    return _ID_HEADER + source_id + OUTPUT_MARKER


def read_source_id(path: Path, input_ids: Container[FileId]) -> bytes | None:
    """Return the id in the trailer of `path`, or None if it is not an output or is an input."""
    if not has_output_marker(path) or get_file_id(path) in input_ids:
        return None
    with suppress(OSError), path.open("rb", buffering=0) as file:
        file.seek(-_TRAILER_BYTES, os.SEEK_END)
        if file.read(len(_ID_HEADER)) == _ID_HEADER:
            return file.read(_ID_BYTES)
    return UNKNOWN_SOURCE


def get_file_id(path: Path) -> FileId:
    """Return the device and inode, which all paths to one file share; None if `stat` fails."""
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_dev, stat.st_ino


class PreviousCrops:
    """The crops in `directory` that are named after any of the input `stems`."""

    def __init__(
        self, directory: Path, stems: Iterable[str], read_id: Callable[[Path], bytes | None]
    ) -> None:
        # The paths by source id, for each stem as a path below the class directory.
        self._by_stem: dict[str, dict[bytes, list[Path]]] = defaultdict(dict)
        self._by_source: dict[bytes, list[Path]] = defaultdict(list)
        keys = set(map(_make_series_key, stems))
        for parent, name in DirectoryWalker(lambda _: None).walk(directory):
            match = _CROP_NAME.fullmatch(name)
            if not match or parent == directory or _make_series_key(match[1]) not in keys:
                continue
            if (source_id := read_id(path := parent / name)) is not None:
                stem = Path(*parent.relative_to(directory).parts[1:], match[1])
                self._by_stem[casefold_name(str(stem))].setdefault(source_id, []).append(path)
                self._by_source[source_id].append(path)

    def get_source_ids(self, stem: Path) -> set[bytes]:
        """Return the ids of the inputs whose crops are named after `stem`."""
        return set(self._by_stem.get(casefold_name(str(stem)), ()))

    def remove_crops(self, source_id: bytes, stem: Path) -> None:
        """Delete the crops of `source_id`, and those named after `stem` that record no source."""
        unidentified = self._by_stem.get(casefold_name(str(stem)), {}).pop(UNKNOWN_SOURCE, [])
        for path in (*self._by_source.pop(source_id, ()), *unidentified):
            path.unlink(missing_ok=True)


def _make_series_key(stem: str) -> str:
    """Return a key that is equal for `photo` and `photo-2`."""
    return _NUMBER_SUFFIX.sub("", casefold_name(stem))
