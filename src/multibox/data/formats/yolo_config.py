"""YOLO's `data.yaml`, which names the classes and gives the paths of the splits."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
import yaml

from multibox.data.annotations import LABEL, RawAnnotations
from multibox.data.file_index import File, make_absolute
from multibox.data.formats.class_lists import (
    MAX_UNNAMED_CLASSES,
    ClassLists,
    find_class_lists,
    read_class_lists,
)
from multibox.data.formats.parsing import (
    MAX_YAML_BYTES,
    YAML_SUFFIXES,
    read_head,
    read_json,
    read_yaml,
)
from multibox.data.naming import infer_split, match_split
from multibox.utils.errors import MultiboxError
from multibox.utils.names import casefold_name

# The lists that `convert` and `label` add for Ultralytics, which requires `train` and `val`.
# They are not splits of the dataset, and are ignored when it is read.
GENERATED_LISTS = ("generated_train.txt", "generated_val.txt")

_NAMES_KEY = re.compile(rb"\bnames['\"]?\s*:")
_COUNT_KEY = re.compile(rb"\bnc['\"]?\s*:")  # also in model configs, which have no splits
_SPLIT_KEY = re.compile(rb"\b(train|val|test)[a-z]*['\"]?\s*:", re.IGNORECASE)


class _Document(msgspec.Struct):
    names: list[str] | dict[int, str] | Literal["", "~", "null"] = ""
    nc: int | None = None
    kpt_shape: Any = None
    path: str = ""

    @property
    def names_by_index(self) -> dict[int, str]:
        if isinstance(self.names, str):
            return {index: str(index) for index in range(min(self.nc or 0, MAX_UNNAMED_CLASSES))}
        return self.names if isinstance(self.names, dict) else dict(enumerate(self.names))


class _Category(msgspec.Struct):
    id: int
    name: str | int


class _LabelStudioNotes(msgspec.Struct):
    categories: list[_Category] = []


class YoloConfig(NamedTuple):
    """A parsed `data.yaml`, with its paths resolved on this machine."""

    file: File
    names: dict[int, str]
    has_names: bool  # false if there is only the class count `nc`
    has_keypoints: bool
    split_paths: list[tuple[str, Path]]  # (split, directory or list file) for the paths that exist
    missing_path_messages: list[str]

    @property
    def is_stale(self) -> bool:
        return bool(self.missing_path_messages) and not self.split_paths


def read_config_names(path: Path) -> dict[int, str]:
    """Return the class names of the `data.yaml` at `path`, by index."""
    return read_yaml(path, _Document).names_by_index


def write_config(path: Path, classes: Sequence[str], split_paths: Mapping[str, str]) -> None:
    """Write a `data.yaml`. It omits the class count `nc`, which CVAT's importer rejects."""
    document = {**split_paths, "names": dict(enumerate(classes))}
    path.write_bytes(yaml.safe_dump(document, allow_unicode=True, sort_keys=False).encode())


def find_config_files(raw: RawAnnotations) -> list[File]:
    """Return the YAML files that name the classes or, if there are none, count them."""
    heads = {f: read_head(f, MAX_YAML_BYTES) for f in raw.file_index.get_files(*YAML_SUFFIXES)}
    return [file for file, head in heads.items() if _NAMES_KEY.search(head)] or [
        file for file, head in heads.items() if _COUNT_KEY.search(head) and _SPLIT_KEY.search(head)
    ]


def find_config(raw: RawAnnotations) -> YoloConfig | None:
    """Return the dataset's config, preferring one whose paths exist. Raises if several conflict."""
    if not (configs := [_read_config(raw, file) for file in find_config_files(raw)]):
        for file in () if find_class_lists(raw) else raw.file_index.get_files(*YAML_SUFFIXES):
            if casefold_name(file.stem) in ("data", "dataset"):
                cause = "has no `names`" if read_head(file) else "is empty"
                raise MultiboxError(f"{file}: {cause}. List the classes, as `names: [cat, dog]`.")
        return None
    config, *others = sorted(configs, key=lambda config: config.is_stale)
    for other in others:
        if other.is_stale and not config.is_stale:
            message = f"none of its paths exists; using {config.file.name}"
            raw.report("stale configurations", other.file, message)
        elif (other.names, other.split_paths) != (config.names, config.split_paths):
            raise MultiboxError(
                f"{config.file} and {other.file} describe the dataset differently. "
                "Select one with --labels FILE."
            )
    for message in config.missing_path_messages:
        raw.report("missing splits", config.file, message)
    return config


def select_class_lists(raw: RawAnnotations, config: YoloConfig | None) -> ClassLists:
    """Return the class lists of the most reliable source that covers the highest class index.

    `config` and Label Studio's `notes.json` have explicit indices, so they outrank text lists.
    """
    text_lists = read_class_lists(raw)
    if raw.reading.class_list or (text_lists and config and not config.has_names):
        return text_lists
    indexed_lists = {config.file: config.names} if config else _read_label_studio_notes(raw)
    if not (text_lists and indexed_lists):
        return indexed_lists or text_lists
    max_index = raw.objects[:, LABEL].max(initial=0)
    is_indexed_complete = any(max_index in names for names in indexed_lists.values())
    is_text_complete = any(max_index in names for names in text_lists.values())
    if config and config.is_stale and is_indexed_complete and is_text_complete:
        return indexed_lists | text_lists  # equally reliable, so the nearest list is used
    selected, ignored = indexed_lists, text_lists
    if is_text_complete and not is_indexed_complete:
        selected, ignored = ignored, selected
    for file, names in ignored.items():
        if names not in selected.values():
            message = f"differs from {next(iter(selected)).name}; ignored"
            raw.report("class lists that disagree", file, message)
    return selected


def _read_label_studio_notes(raw: RawAnnotations) -> ClassLists:
    return {
        file: {category.id: str(category.name) for category in categories}
        for file in raw.file_index.get_files(".json")
        if casefold_name(file.name) == "notes.json"
        and (categories := read_json(file, _LabelStudioNotes).categories)
    }


def _read_config(raw: RawAnnotations, file: File) -> YoloConfig:
    document = read_yaml(file, _Document)
    names, split_paths, messages = document.names_by_index, [], []
    if not names:
        raise MultiboxError(f"{file}: has no `names`. List the classes, as `names: [cat, dog]`.")
    if document.nc not in (None, len(names)):
        raise MultiboxError(f"{file}: nc is {document.nc}, but there are {len(names)} names.")
    for key, values in read_yaml(file, dict[str, Any]).items():
        if (split := match_split(key)) is None:
            continue
        for value in values if isinstance(values, list) else [values]:
            if not isinstance(value, str):
                raise MultiboxError(f"{file}: `{key}` must be a path or a list of paths.")
            if value.lower() in ("", "~", "null", "none", *GENERATED_LISTS):
                continue
            candidates = _list_candidate_paths(raw, file, document.path, value)
            if path := _find_existing_path(raw, candidates):
                split_paths.append((split, path))
            else:
                examples = ", ".join(map(str, candidates[:4]))
                messages.append(f"{key}: {value} was not found (tried {examples}); skipped")
    has_names = not isinstance(document.names, str)
    return YoloConfig(file, names, has_names, bool(document.kpt_shape), split_paths, messages)


def _list_candidate_paths(raw: RawAnnotations, file: File, base: str, value: str) -> list[Path]:
    """Return local paths, best first, for a split path `value` that may be from another machine."""
    path = Path(value.replace("\\", "/"))
    full_path = Path(base.replace("\\", "/")) / path
    tails = [Path(*full_path.parts[start:]) for start in range(len(full_path.parts))[-16:]]
    # `../valid/images` may resolve to `valid/images`, but not to `images`.
    split = infer_split(*path.parts[-2:])
    tails = [t for t in tails if ".." not in t.parts and split in (None, infer_split(*t.parts))]
    paths = [file.directory / path, file.directory / full_path]
    paths += [parent / tail for parent in (file.directory, raw.root) for tail in tails]
    # Exclude distant ancestors such as `/`, which are not splits and are very slow to index.
    unique = dict.fromkeys(p for p in map(make_absolute, paths) if p not in raw.root.parent.parents)
    # Prefer paths inside the dataset, since those outside may belong to another copy of it.
    return sorted(unique, key=lambda candidate: not candidate.is_relative_to(raw.root))


def _find_existing_path(raw: RawAnnotations, paths: list[Path]) -> Path | None:
    """Return the first of `paths` that exists, ignoring case as Windows and macOS do."""
    for path in paths:
        if os.path.exists(path):  # noqa: PTH110 (Path.exists may raise PermissionError)
            return path
        key, index = casefold_name(str(path)), raw.file_index
        entries = index.get_files(".txt") if key.endswith(".txt") else index.directories
        if match := next((entry for entry in entries if casefold_name(str(entry)) == key), None):
            return Path(match)
    return None
