"""Path formatting and comparison, and directory traversal."""

import os
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from unicodedata import normalize

from platformdirs import user_cache_path

from multibox.utils.errors import MultiboxError

StrPath = str | os.PathLike[str]

MAX_DIRECTORY_DEPTH = 64
_SYSTEM_DIRECTORIES = ("__MACOSX", "@eaDir", "lost+found")


def get_cache_directory() -> Path:
    """Return `MULTIBOX_CACHE` if it is set, or else the platform's user cache directory."""
    return Path(os.environ.get("MULTIBOX_CACHE") or user_cache_path("multibox"))


def format_path(path: StrPath) -> str:
    """Convert `path` to a serializable string. Non-UTF-8 bytes become escapes such as `\\xff`."""
    return os.fsencode(path).decode(errors="backslashreplace")


def split_path(path: StrPath) -> tuple[str, ...]:
    """Split a POSIX or Windows path into NFC-normalized components, without `.` and `..`."""
    names = normalize("NFC", format_path(path)).replace("\\", "/").split("/")
    return tuple(name for name in names if name not in ("", ".", ".."))


def count_common_prefix(a: Sequence[str], b: Sequence[str], key: Callable[[str], str] = str) -> int:
    """Count the leading components of `a` and `b` that are equal under `key`."""
    pairs = enumerate(zip(a, b, strict=False))
    return next((index for index, (x, y) in pairs if key(x) != key(y)), min(len(a), len(b)))


def count_common_suffix(a: Sequence[str], b: Sequence[str], key: Callable[[str], str] = str) -> int:
    """Count the trailing components of `a` and `b` that are equal under `key`."""
    return count_common_prefix(a[::-1], b[::-1], key)


class DirectoryWalker:
    """Lists non-hidden files recursively, visiting each directory once despite symlinks.

    Args:
        on_error: Called with the error for each unreadable directory. By default it is raised.
    """

    def __init__(self, on_error: Callable[[OSError], None] | None = None) -> None:
        self.visited: dict[Path, Path] = {}  # resolved path -> the path that it was visited by
        self._on_error = on_error

    def skip(self, directory: Path) -> None:
        """Exclude `directory` from later walks."""
        self.visited[directory.resolve()] = directory

    def walk(self, root: Path) -> Iterator[tuple[Path, str]]:
        """Yield (directory, file name) for each file under `root`, sorted by path.

        Symlinks to directories are followed last, so a real path takes precedence over a link.
        """
        ancestors = set(root.resolve().parents)
        queue = [(root, 0)]
        for directory, depth in queue:
            if (resolved := directory.resolve()) not in ancestors:
                yield from self._walk(directory, resolved, depth, queue)

    def _walk(
        self, directory: Path, resolved: Path, depth: int, symlinks: list[tuple[Path, int]]
    ) -> Iterator[tuple[Path, str]]:
        if resolved in self.visited:
            return
        if depth > MAX_DIRECTORY_DEPTH:
            raise MultiboxError(
                f"{directory}: nested over the limit of {MAX_DIRECTORY_DEPTH} directories."
            )
        self.visited[resolved] = directory
        for entry in self._list_entries(directory):
            name = entry.name
            if entry.is_dir(follow_symlinks=False):
                yield from self._walk(directory / name, resolved / name, depth + 1, symlinks)
            elif entry.is_dir():
                symlinks.append((directory / name, depth + 1))
            elif entry.is_file():
                yield directory, name

    def _list_entries(self, directory: Path) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(directory) as scan:
                entries = [
                    e for e in scan if e.name[0] != "." and e.name not in _SYSTEM_DIRECTORIES
                ]
        except OSError as error:
            if self._on_error is None:
                raise
            self._on_error(error)
            return []
        return sorted(entries, key=attrgetter("name"))
