"""Indexes of a dataset's files: by suffix, and by name to resolve references to images."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from copy import copy
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from multibox.data.naming import make_fuzzy_key, tokenize_name
from multibox.images.decode import IMAGE_SUFFIXES
from multibox.utils.errors import MultiboxError
from multibox.utils.files import has_output_marker
from multibox.utils.names import casefold_name, normalize_name
from multibox.utils.paths import DirectoryWalker, StrPath, count_common_prefix, count_common_suffix

_IMAGE_DIRECTORIES = frozenset({"images", "jpegimages"})


@dataclass(slots=True, eq=False)
class File:
    """A file path that is cheaper to create than a `Path`. Instances compare by identity."""

    directory: Path
    name: str

    @classmethod
    def from_path(cls, path: Path) -> Self:
        return cls(path.parent, path.name)

    @property
    def stem(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def suffix(self) -> str:
        """The extension in lowercase, including the dot."""
        return self.name[self.name.rfind(".") :].lower()

    @property
    def path(self) -> Path:
        return self.directory / self.name

    def __fspath__(self) -> str:
        return f"{self.directory}{os.sep}{self.name}"

    __str__ = __fspath__


class FileIndex:
    """The non-hidden files under a directory, grouped by suffix and sorted by path."""

    def __init__(self, root: Path) -> None:
        self.images: list[File] = []
        self._by_suffix: dict[str, list[File]] = defaultdict(list)
        self._walker = DirectoryWalker()
        self.add_directory(root)

    @property
    def directories(self) -> Iterable[Path]:
        return self._walker.visited.values()

    def add_directory(self, directory: Path) -> None:
        for parent, name in self._walker.walk(directory):
            file = File(parent, name)
            suffix = file.suffix
            (self.images if suffix in IMAGE_SUFFIXES else self._by_suffix[suffix]).append(file)

    def get_files(self, *suffixes: str) -> list[File]:
        """Return the non-image files that have one of the lowercase `suffixes`."""
        return [file for suffix in suffixes for file in self._by_suffix.get(suffix, ())]

    def filter_files(self, predicate: Callable[[File], bool]) -> Self:
        """Return a copy with all images, and the non-image files that satisfy `predicate`."""
        index = copy(self)
        index.images, index._by_suffix = list(self.images), defaultdict(list)
        for suffix, files in self._by_suffix.items():
            index._by_suffix[suffix] = list(filter(predicate, files))
        return index

    def get_indexed_path(self, directory: Path) -> Path:
        """Return the path under which `directory` was indexed, which may be through a symlink."""
        return self._walker.visited.get(directory.resolve(), directory)


class ImageIndex:
    """Image files by name. Letter case and Unicode normalization are used only to break ties."""

    def __init__(self, files: Iterable[File]) -> None:
        self.files: list[File] = []
        self._by_stem: dict[str, list[File]] = defaultdict(list)
        self._by_fuzzy_key: dict[str, list[File]] = defaultdict(list)  # built on first use
        for file in files:
            self.add_file(file)

    def add_file(self, file: File) -> File:
        self.files.append(file)
        self._by_stem[casefold_name(file.stem)].append(file)
        return file

    def has_name(self, name: str) -> bool:
        """Return whether `name` is the stem (`a`) or the file name (`a.jpg`) of an image."""
        return casefold_name(name) in self._by_stem or bool(self.find_by_name(name))

    def find_by_name(self, name: str, match_stem: bool = True) -> list[File]:
        """Return the images with this file name or, if none and `match_stem`, with this stem."""
        name = casefold_name(name)
        same_stem = self._by_stem.get(name.rpartition(".")[0], ())
        matches = [file for file in same_stem if casefold_name(file.name) == name]
        return matches or (self._by_stem.get(name, []) if match_stem else [])

    def find_by_path(self, path: Path) -> File | None:
        """Return the image at exactly `path`, indexing it if it is outside the dataset."""
        for file in self.find_by_name(path.name, match_stem=False):
            if file.name == path.name and file.directory == path.parent:
                return file
        for candidate in (path, Path(normalize_name(str(path)))):
            if os.path.isfile(candidate):  # noqa: PTH113 (Path.is_file may raise PermissionError)
                return self.add_file(File.from_path(candidate))
        return None

    def find_similar(self, name: str, base: Path) -> File | None:
        """Return the unique image nearest to the directory `base` that fuzzily matches `name`."""
        if not self._by_fuzzy_key:
            for file in self.files:
                self._by_fuzzy_key[make_fuzzy_key(file.stem)].append(file)
        matches = self._by_fuzzy_key.get(make_fuzzy_key(name), [])
        matches = select_best(matches, lambda file: compute_affinity(base, file.directory))
        return matches[0] if len(matches) == 1 else None

    def resolve_reference(
        self,
        reference: str,
        source: File,
        base: Path | None = None,
        *,
        match_stem: bool = True,
        name_hint: str = "",
        preferred: Collection[File] = (),
    ) -> File | None:
        """Return the image that the file `source` refers to, or raise if it is ambiguous.

        `reference` is a name or a path, possibly from another machine. Images of that name are
        ranked by their match with its directories, then by their affinity to the directory `base`
        (default: that of `source`), then by `name_hint` and `preferred`.
        """
        *directories, name = reference.replace("\\", "/").split("/")
        matches = self.find_by_name(name, match_stem)
        if len(matches) < 2:
            return matches[0] if matches else None
        tie_breakers: list[Callable[[File], Any]] = [
            lambda file: count_common_suffix(directories, file.directory.parts, casefold_name),
            lambda file: compute_affinity(base or source.directory, file.directory),
            lambda file: not has_output_marker(file.path),  # not annotated by `predict`
            lambda file: casefold_name(file.name) == casefold_name(name_hint),
            lambda file: file in preferred,
            lambda file: name in (file.name, file.stem),
            lambda file: bool(_IMAGE_DIRECTORIES & set(map(casefold_name, file.directory.parts))),
            # `a.jpg` refers to `images/a.jpg` rather than to `images/old/a.jpg`.
            lambda file: all(other.directory.is_relative_to(file.directory) for other in matches),
        ]
        for tie_breaker in tie_breakers:
            if len(matches := select_best(matches, tie_breaker)) == 1:
                return matches[0]
        first, second = matches[:2]
        if all(filecmp.cmp(first, other, shallow=False) for other in matches[1:]):
            return first
        remedy = "Rename one" if first.directory == second.directory else "Select one with --images"
        raise MultiboxError(f"{source}: {reference!r} could be {first} or {second}. {remedy}.")


@lru_cache(maxsize=65536)
def compute_affinity(a: Path, b: Path) -> tuple[bool, int, int]:
    """Return a sort key that is higher for related directories: `labels/val` and `images/val`."""
    prefix_length = count_common_prefix(a.parts, b.parts, casefold_name)
    tail_a, tail_b = a.parts[prefix_length:], b.parts[prefix_length:]
    suffix_length = count_common_suffix(tail_a, tail_b, casefold_name)
    common_tokens = tokenize_name(" ".join(tail_a)) & tokenize_name(" ".join(tail_b))
    return a == b, prefix_length + suffix_length, len(common_tokens)


def select_best(files: Collection[File], key: Callable[[File], Any]) -> list[File]:
    """Return all of the `files` that tie for the highest `key`."""
    scores = list(map(key, files))
    best_score = max(scores, default=None)
    return [file for file, score in zip(files, scores, strict=True) if score == best_score]


def select_files_under(files: Iterable[File], path: Path) -> list[File]:
    """Return the `files` that equal `path` or are anywhere below it."""
    exact, prefix = str(path), str(path).rstrip(os.sep) + os.sep
    return [file for file in files if (text := str(file)) == exact or text.startswith(prefix)]


def group_by_directory(files: Iterable[File]) -> dict[Path, list[File]]:
    groups = defaultdict(list)
    for file in files:
        groups[file.directory].append(file)
    return groups


def make_absolute(path: StrPath) -> Path:
    """Return `path` absolute and without `..`. Symlinks stay, as their names may denote splits."""
    return Path(os.path.normpath(Path(path).absolute()))
