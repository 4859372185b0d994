"""Detection of the label files in a dataset directory, and of their formats."""

from collections import defaultdict

from multibox.data.file_index import File, ImageIndex, group_by_directory
from multibox.data.formats import FORMATS
from multibox.data.formats.parsing import read_head
from multibox.data.naming import STANDARD_SPLITS, tokenize_name

LabelFiles = dict[str, list[File]]  # by format name

_LABEL_TOKENS = {"annotation", "annotations", "coco", "instances", "metadata", "result"}
_TABLE_SUFFIXES = (".csv", ".ndjson", ".parquet")
_SIDECAR_HEAD_BYTES, _MANIFEST_HEAD_BYTES = 4096, 1 << 20


def detect_formats(files: list[File], image_index: ImageIndex) -> LabelFiles:
    """Return the label files among `files`, by format.

    An undetectable file that is named like detected ones is included with them, so that their
    reader reports it as corrupt or empty.
    """
    detected: LabelFiles = defaultdict(list)
    sidecar_groups, other_files = _partition_sidecars(files, image_index)
    unknown: list[File] = []
    for group in sidecar_groups:
        # The first detected file decides for its directory, to avoid opening every file twice.
        name = next(filter(None, (_detect_format(f, _SIDECAR_HEAD_BYTES) for f in group)), None)
        (detected[name] if name else unknown).extend(group)
    for name, group in detected.items():
        group += (file for file in unknown if file.suffix == FORMATS[name].suffix)

    formats = {file: _detect_format(file, _MANIFEST_HEAD_BYTES) for file in other_files}
    by_pattern = {_get_name_pattern(file): name for file, name in formats.items() if name}
    for file, name in formats.items():
        if name is None and read_head(file)[:1] not in (b"{", b"["):  # ignore unrelated JSON
            name = by_pattern.get(_get_name_pattern(file))
        if name:
            detected[name].append(file)
    return {name: detected[name] for name in FORMATS if name in detected}


def guess_label_files(
    files: list[File], image_index: ImageIndex, requested_format: str | None
) -> LabelFiles:
    """Return the likeliest label files among undetectable `files`, under a format to try."""
    if requested_format:
        files = [file for file in files if file.suffix == FORMATS[requested_format].suffix]
    sidecar_groups, other_files = _partition_sidecars(files, image_index)
    candidates = (
        [file for group in sidecar_groups for file in group]
        or [file for file in other_files if tokenize_name(file.stem) & _LABEL_TOKENS]
        or [
            file
            for file in other_files
            if file.suffix != ".txt"
            and (requested_format or file.suffix in _TABLE_SUFFIXES or not read_head(file))
        ]
    )
    if not candidates:
        return {}
    suffix = candidates[0].suffix
    name = requested_format or next(name for name in FORMATS if FORMATS[name].suffix == suffix)
    return {name: [file for file in candidates if file.suffix == suffix]}


def _partition_sidecars(
    files: list[File], image_index: ImageIndex
) -> tuple[list[list[File]], list[File]]:
    """Return the files named after an image, grouped by suffix and directory, and all others."""
    sidecars: dict[str, list[File]] = defaultdict(list)
    other_files: list[File] = []
    for file in files:
        (sidecars[file.suffix] if image_index.has_name(file.stem) else other_files).append(file)
    groups = [group for files in sidecars.values() for group in group_by_directory(files).values()]
    return groups, other_files


def _detect_format(file: File, head_bytes: int) -> str | None:
    head, suffix = read_head(file, head_bytes), file.suffix
    for name, spec in FORMATS.items():
        if spec.suffix == suffix and spec.is_label_file(file, head):
            return name
    return None


def _get_name_pattern(file: File) -> frozenset[str]:
    """Return a key that is equal for `instances_train.json` and `instances_val.json`."""
    return tokenize_name(file.name).difference(STANDARD_SPLITS)
