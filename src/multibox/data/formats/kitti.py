"""KITTI: one text file per image. Each line has a class and 14 numbers, including the 2D box."""

import re
from functools import partial

from multibox.data.annotations import RawAnnotations
from multibox.data.file_index import File, group_by_directory
from multibox.data.formats.class_lists import sort_classes
from multibox.data.formats.pairing import Sidecar, find_split_lists, read_sidecars, read_split_list
from multibox.data.formats.parsing import parse_number, read_lines
from multibox.utils.names import casefold_name

_ROW = re.compile(rb"[^\d\s:#][^\s:]*( [a-zA-Z]+)*([ \t]+[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?){14}")
_FIRST_NUMBER = re.compile(r"\s[-+.\d]")  # marks the end of the class, which may contain spaces
_BOX_FIELDS = ("left", "top", "right", "bottom")
_IGNORED_DIRECTORIES = ("calib", "planes")  # these also have one text file per image


def is_label_file(file: File, head: bytes) -> bool:
    return bool(_ROW.match(head))


def read_labels(raw: RawAnnotations, files: list[File]) -> None:
    raw.position_template = "line {}"
    files = [
        f for f in files if not casefold_name(f.directory.name).startswith(_IGNORED_DIRECTORIES)
    ]
    read_sidecars(raw, files, lambda file: Sidecar(partial(_read_objects, raw, file)))
    sort_classes(raw)
    # KITTI's unlabeled `testing` images reuse the names of those in `training`, so their split
    # list would select labeled training images.
    unlabeled_splits = set(map(raw.infer_splits, group_by_directory(raw.image_index.files)))
    unlabeled_splits -= {record.splits for record in raw.records}
    for split, file in find_split_lists(raw):
        if (split,) not in unlabeled_splits:
            raw.add_to_split(split, read_split_list(raw, file))


def _read_objects(raw: RawAnnotations, file: File) -> None:
    for line_number, line in enumerate(read_lines(file), 1):
        if not (line := line.strip()):
            continue
        name_end = match.start() if (match := _FIRST_NUMBER.search(line)) else len(line)
        name, values = line[:name_end], line[name_end:].split()
        try:
            if len(values) not in (14, 15):  # the optional last value is a score
                raise ValueError(f"has {len(values)} values after its class; expected 14")
            box = list(map(parse_number, values[3:7], _BOX_FIELDS, strict=True))
        except ValueError as error:
            raw.report_invalid(file, f"line {line_number} {error}")
            continue
        if casefold_name(name) == "dontcare":
            raw.ignored_regions.setdefault(file, []).append(box)
        else:
            raw.add_object(file, name, box, line_number)
