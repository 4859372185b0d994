"""Name normalization, and safe, unique file names."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from pathlib import Path
from unicodedata import normalize

from multibox.utils.paths import format_path

# Control characters, line separators, surrogates and noncharacters: invalid in XML or text lists.
INVALID_CHARACTERS = "[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]"

_UNSAFE = re.compile(rf"{INVALID_CHARACTERS}|[/\\]|^[\s.]|\s$")
_WINDOWS_RESERVED = re.compile(r'[:*?"<>|]|\.$')
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d) *(\.|$)", re.IGNORECASE)
_MAX_NAME_BYTES = 200  # of the 255 allowed; the rest is reserved for a counter and a suffix


def normalize_name(name: str) -> str:
    """Strip `name`, replace no-break spaces with spaces, and apply Unicode NFC."""
    return normalize("NFC", name.strip().replace("\N{NO-BREAK SPACE}", " "))


def casefold_name(name: str) -> str:
    """Normalize `name` for case-insensitive comparison."""
    return name.strip().lower() if name.isascii() else normalize_name(name).casefold()


def replace_unsafe_characters(name: str) -> str:
    """Replace invalid characters, separators, outer whitespace and a leading dot with `_`."""
    return _UNSAFE.sub("_", name)


def sanitize_file_name(text: str) -> str:
    """Convert arbitrary `text` to a non-hidden file name that is valid on every platform."""
    name = replace_unsafe_characters(truncate_file_name(format_path(text)))
    name = _WINDOWS_RESERVED.sub("_", name) or "_"
    return f"_{name}" if _WINDOWS_DEVICE.match(name) else name


def truncate_file_name(name: str) -> str:
    """Truncate `name` to `_MAX_NAME_BYTES` of UTF-8, at a character boundary."""
    encoded = name.encode(errors="surrogateescape")
    if len(encoded) <= _MAX_NAME_BYTES:
        return name
    return encoded[:_MAX_NAME_BYTES].decode(errors="ignore")


def iter_numbered_names(name: str) -> Iterator[str]:
    """Yield `name`, `name-2`, `name-3`, and so on without end."""
    yield name
    for number in count(2):
        yield f"{truncate_file_name(name)}-{number}"


def iter_numbered_paths(path: Path) -> Iterator[Path]:
    """Yield `a.jpg`, `a-2.jpg`, `a-3.jpg`, and so on without end."""
    return map(path.with_stem, iter_numbered_names(path.stem))


class PathAllocator:
    """Allocates unique paths, other than `reserved`. It ignores case, as many file systems do."""

    def __init__(self, reserved: Iterable[Path] = ()) -> None:
        self._allocated = {casefold_name(str(path)) for path in reserved}
        # Resuming each iterator keeps N requests for the same path linear in N.
        self._candidates: dict[Path, Iterator[Path]] = {}

    def allocate(self, path: Path, is_usable: Callable[[Path], bool] = lambda _: True) -> Path:
        """Return the first of `iter_numbered_paths(path)` that is free and `is_usable`."""
        candidates = self._candidates.setdefault(path, iter_numbered_paths(path))
        while True:
            key = casefold_name(str(candidate := next(candidates)))
            if key not in self._allocated and is_usable(candidate):
                self._allocated.add(key)
                return candidate
