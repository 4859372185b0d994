"""Resolution of paths, globs, URLs and camera indices to image and video sources."""

import logging
import os
import re
from collections.abc import Iterable, Sequence
from glob import glob
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from multibox.images.animation import ANIMATION_SUFFIXES
from multibox.images.decode import IMAGE_SUFFIXES, TIFF_SUFFIXES, count_pages, read_header
from multibox.images.video.base import VIDEO_SUFFIXES, Location, StreamUrl, is_url
from multibox.utils.errors import MultiboxError
from multibox.utils.names import sanitize_file_name
from multibox.utils.paths import DirectoryWalker, StrPath

logger = logging.getLogger(__name__)

_WILDCARD = re.compile(r"[*?[]")
_MEDIA_SUFFIXES = tuple(IMAGE_SUFFIXES | VIDEO_SUFFIXES)
_PAGED_SUFFIXES = TIFF_SUFFIXES | ANIMATION_SUFFIXES


class Source(NamedTuple):
    """An image file, video file, stream or camera."""

    location: Location
    name: Path  # the relative path of its outputs: its path from the root of the search
    is_video: bool
    is_discovered: bool = False  # found by a directory search or a glob, not given explicitly

    @property
    def is_file(self) -> bool:
        return isinstance(self.location, Path)


def find_sources(
    names: Iterable[StrPath | int], output_directories: Sequence[Path] = ()
) -> tuple[list[Source], list[MultiboxError]]:
    """Return the sources of `names` in order, and an error for each name that has none.

    Directories are searched recursively, skipping hidden entries and `output_directories`.
    """
    sources: list[Source] = []
    errors: list[MultiboxError] = []
    excluded = [directory.resolve() for directory in output_directories]
    for name in names:
        try:
            if isinstance(name, int) or not is_directory_or_glob(name):
                sources.append(_create_source(resolve_location(name)))
            elif Path(name).is_dir():
                sources += _search_directory(Path(name), excluded, errors)
            else:
                sources += _search_glob(Path(name), excluded)
        except MultiboxError as error:
            errors.append(error)
    return sources, errors


def find_images(name: StrPath) -> list[Path]:
    """Return the image paths of a file, directory or glob. Raise if there are none."""
    sources, errors = find_sources([name])
    if paths := [Path(str(source.location)) for source in sources if not source.is_video]:
        if count := len(sources) - len(paths):
            logger.warning("%s: skipped videos and multi-page images: %d.", name, count)
        return paths
    raise errors[0] if errors else MultiboxError(f"{sources[0].location}: no still images found.")


def resolve_location(name: StrPath | int) -> Location:
    """Interpret `name` as an existing file, a stream URL or a camera index, in that order."""
    if isinstance(name, int):
        return name
    if not isinstance(name, str | os.PathLike):
        raise MultiboxError(
            f"source must be a path, a URL or a camera index, not {type(name).__name__}. "
            "For an image in memory, use `multibox.load().predict(...)`."
        )
    text = os.fspath(name)
    if os.path.exists(text):  # noqa: PTH110 (`Path.exists` raises for a long URL)
        return Path(text)
    if is_url(text):
        return StreamUrl(text)
    if text.isdecimal():
        return int(text)
    raise MultiboxError(f"{_redact_password(text)}: no such file or directory.")


def is_directory_or_glob(name: object) -> bool:
    """Return whether `name` needs a search. An existing `photo [1].jpg` is not a glob."""
    if not isinstance(name, str | os.PathLike) or is_url(text := os.fspath(name)):
        return False
    return os.path.isdir(text) or bool(_WILDCARD.search(text) and not os.path.lexists(text))  # noqa: PTH112


def is_video_name(name: StrPath) -> bool:
    return is_url(os.fspath(name)) or Path(name).suffix.lower() in VIDEO_SUFFIXES


def _create_source(location: Location) -> Source:
    if isinstance(location, int):
        return Source(location, Path(f"camera-{location}.mp4"), is_video=True)
    if isinstance(location, StreamUrl):
        host_and_path = Path(str(location).partition("://")[2].partition("?")[0].rstrip("/"))
        stem = host_and_path.with_suffix("") if is_video_name(host_and_path.name) else host_and_path
        return Source(location, Path(sanitize_file_name(stem.as_posix()) + ".mp4"), is_video=True)
    return Source(location, Path(location.name), _is_video(location))


def _is_video(path: Path) -> bool:
    """Classify a file by its suffix, or by its content if the suffix is unknown."""
    if path.suffix.lower() in _PAGED_SUFFIXES:  # pages are processed as frames
        return path.is_file() and count_pages(path, limit=2) > 1
    if path.name.lower().endswith(_MEDIA_SUFFIXES) or not path.is_file():
        return path.suffix.lower() in VIDEO_SUFFIXES
    try:
        read_header(path)
    except MultiboxError:
        from multibox.images.video.containers import is_video_file

        return is_video_file(path)
    return False


def _search_directory(
    root: Path, excluded: Sequence[Path], errors: list[MultiboxError]
) -> list[Source]:
    def record_error(error: OSError) -> None:
        errors.append(MultiboxError(f"{error.filename}: cannot be listed ({error.strerror})."))

    walker = DirectoryWalker(record_error)
    for directory in set(excluded) - {root.resolve()}:
        walker.skip(directory)
    files = sorted(walker.walk(root))  # a directory's files sort before its subdirectories
    if sources := _select_media([directory / name for directory, name in files], root):
        return sources
    raise MultiboxError(f"{root}: no images or videos in this directory.")


def _search_glob(pattern: Path, excluded: Sequence[Path]) -> list[Source]:
    root = Path(*takewhile(lambda part: not _WILDCARD.search(part), pattern.parts))
    excluded = [path for path in excluded if not root.resolve().is_relative_to(path)]
    # Unlike `Path.glob`, `glob` accepts absolute patterns and skips hidden files, as shells do.
    files = [
        path
        for path in map(Path, sorted(glob(str(pattern), recursive=True)))  # noqa: PTH207
        if path.is_file() and not any(path.resolve().is_relative_to(other) for other in excluded)
    ]
    if sources := _select_media(files, root):
        return sources
    raise MultiboxError(
        f"{_redact_password(str(pattern))}: no such file, and no image or video matches it."
    )


def _select_media(paths: list[Path], root: Path) -> list[Source]:
    sources = []
    for path in paths:
        if path.name.lower().endswith(_MEDIA_SUFFIXES):
            name = path.relative_to(root)
            name = Path(path.name) if ".." in name.parts else name
            sources.append(Source(path, name, _is_video(path), is_discovered=True))
    return sources


def _redact_password(name: str) -> str:
    """Mask the password of a URL that was interpreted as a path because its scheme is invalid."""
    return re.sub(r":[^/\\].*@", ":***@", name)
