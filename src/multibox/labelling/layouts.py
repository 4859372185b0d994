"""The directories, class lists and split lists of a dataset that drafts are added to."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from multibox.data.dataset import Dataset, Sample
from multibox.data.file_index import File, FileIndex
from multibox.data.formats import voc, yolo
from multibox.data.formats.class_lists import read_class_names
from multibox.data.formats.parsing import MAX_MANIFEST_BYTES, read_json, read_lines
from multibox.data.formats.writing import write_lines
from multibox.data.formats.yolo_config import GENERATED_LISTS, read_config_names, write_config
from multibox.data.journal import STANDARD_LAYOUTS, Layout
from multibox.data.naming import DEFAULT_SUBSET, infer_split, match_split
from multibox.data.review_state import CocoDocument
from multibox.data.splits.holdout import get_default_training_split
from multibox.images.decode import IMAGE_SUFFIXES
from multibox.utils.errors import MultiboxError
from multibox.utils.files import write_file
from multibox.utils.names import casefold_name

PROVENANCE_NOTE = "Model-labelled drafts from `multibox label`: see MODEL_LABELLED.md."

_CLASS_LIST = voc.CLASS_LIST_FILE
_PATH_PATTERN = re.compile(r"(?P<directory>.*[/\\]|)(?P<name>.*)", re.DOTALL)


def split_reference(reference: str) -> tuple[str, str]:
    """Split a POSIX or Windows path into its directory, with the separator, and its file name."""
    match = _PATH_PATTERN.fullmatch(reference)
    assert match
    return match["directory"], match["name"]


def infer_layout(dataset: Dataset) -> Layout:
    """Return the layout that adds images to the training split of `dataset`."""
    root, split = dataset.root, get_default_training_split(dataset)
    if dataset.format not in STANDARD_LAYOUTS:
        raise MultiboxError(f"{root}: drafts cannot be added to {dataset.format} labels.")
    if split in (None, "val"):
        raise MultiboxError(f"{root} has no training split to add drafts to.")
    samples = [sample for sample in dataset.split(split) if len(sample.boxes)]
    directories = Counter(sample.path.parent for sample in samples or dataset.split(split))
    [(image_directory, _)] = directories.most_common(1)
    samples = [sample for sample in dataset.split(split) if sample.path.parent == image_directory]
    stems, index = {casefold_name(sample.path.stem) for sample in samples}, FileIndex(root)
    label_format = STANDARD_LAYOUTS[dataset.format].format
    if label_format == "coco":
        label_location, lists = _find_coco_file(index, stems), []
    else:
        files = index.get_files(".xml" if label_format == "voc" else ".txt")
        label_location = _find_label_directory(files, stems, image_directory)
        lists = [file.path for file in index.get_files(".txt") if _is_training_list(file, stems)]
    if label_location is None or not image_directory.is_relative_to(root):
        raise MultiboxError(f"{root}: the training images or their labels are outside it.")
    images, labels, *split_lists = (
        path.relative_to(root).as_posix() for path in (image_directory, label_location, *lists)
    )
    layout = Layout(label_format, images, labels, tuple(split_lists))
    if label_format == "yolo":
        _check_class_indices(root, layout, samples)
    return layout


def list_labeled_classes(dataset: Dataset) -> tuple[str, ...]:
    """Return the classes that have objects. Class lists often have others, such as labelImg's."""
    counts = zip(dataset.classes, dataset.count_objects(), strict=True)
    return tuple(name for name, count in counts if count)


def list_images(root: Path, layout: Layout) -> list[Path]:
    """Return the images that are directly in the layout's image directory."""
    paths = sorted((root / layout.image_directory).glob("[!.]*"))
    return [path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES]


def list_used_stems(root: Path, layout: Layout) -> set[str]:
    """Return the case-folded stems of all images and labels, including orphaned labels."""
    label_location = root / layout.label_location
    if label_location.is_file():
        stems = _read_coco_stems(label_location)
    else:
        stems = {casefold_name(path.stem) for path in label_location.glob("*")}
    return stems | {casefold_name(path.stem) for path in list_images(root, layout)}


def read_classes(root: Path, layout: Layout) -> Sequence[str]:
    """Return the current classes of a dataset in a standard layout; empty if it lists none."""
    if layout.format == "coco":
        if not (path := root / layout.label_location).is_file():
            return []
        return [str(category.name) for category in read_json(path, CocoDocument).categories]
    if layout.format == "yolo" and (root / yolo.CONFIG_FILE).is_file():
        names = read_config_names(root / yolo.CONFIG_FILE)
        return [names.get(index, str(index)) for index in range(max(names, default=-1) + 1)]
    return read_class_names(root / _CLASS_LIST) if (root / _CLASS_LIST).is_file() else []


def write_tool_files(directory: Path, layout: Layout, classes: Sequence[str]) -> None:
    """Write the class lists that labeling tools need to open a dataset in a standard layout."""
    if layout.format == "voc":
        write_lines(directory / _CLASS_LIST, classes)
        # Without this file (name:color:parts:actions), CVAT assumes the 20 Pascal VOC classes.
        write_lines(directory / "labelmap.txt", (f"{name}:::" for name in classes))
    elif layout.format == "yolo":
        write_lines(directory / _CLASS_LIST, classes)
        write_lines(directory / layout.label_location / _CLASS_LIST, classes)  # for labelImg
        config = directory / yolo.CONFIG_FILE
        write_config(config, classes, dict(zip(("train", "val"), GENERATED_LISTS, strict=True)))
        config.write_bytes(f"# {PROVENANCE_NOTE}\n".encode() + config.read_bytes())


def update_split_lists(root: Path, layout: Layout, file_names: Sequence[str]) -> None:
    """Add the images `file_names` to the dataset's split lists. Repeating this is harmless."""
    images = list_images(root, layout)
    if layout is STANDARD_LAYOUTS["yolo"]:
        splits = yolo.split_by_name([image.name for image in images])
        for list_name, names in zip(GENERATED_LISTS, splits.values(), strict=True):
            _replace_lines(root / list_name, [f"./{layout.image_directory}/{n}" for n in names])
    stems = {casefold_name(image.stem) for image in images}
    for path in (root / name for name in layout.split_lists):
        if not path.is_file():
            _replace_lines(path, [image.stem for image in images])
            continue
        lines = [line for line in _read_list(path) if line.strip()]
        # New lines have the form of the existing ones: a stem, a file name, or a path.
        example = next((line for line in lines if _get_listed_stem(line) in stems), "")
        directory, name = split_reference(example.strip())
        has_suffix = Path(name).suffix.lower() in IMAGE_SUFFIXES
        listed = set(map(_get_listed_stem, lines))
        for other in path.parent.glob("*.txt"):  # evaluation images must not be trained on
            if match_split(other.stem) in ("val", "test"):
                listed.update(map(_get_listed_stem, _read_list(other)))
        new_names = [n for n in file_names if casefold_name(Path(n).stem) not in listed]
        if new_lines := [directory + (n if has_suffix else Path(n).stem) for n in new_names]:
            _replace_lines(path, lines + new_lines)


def _find_coco_file(index: FileIndex, stems: set[str]) -> Path | None:
    """Return the COCO file whose images are most similar to `stems`, by Jaccard index."""
    similarities = {}
    for file in index.get_files(".json"):
        with suppress(MultiboxError):  # another kind of JSON file
            listed = _read_coco_stems(file.path)
            if shared_count := len(listed & stems):
                is_training = infer_split(*file.path.parts[-2:]) not in ("val", "test")
                similarities[file.path] = shared_count / len(listed | stems), is_training
    return max(similarities, key=similarities.__getitem__, default=None)


def _find_label_directory(files: list[File], stems: set[str], image_directory: Path) -> Path | None:
    """Return the directory with the most label files for `stems`, preferably in the same split."""
    counts = Counter(file.directory for file in files if casefold_name(file.stem) in stems)
    split = infer_split(*image_directory.parts[-2:])
    return max(counts, key=lambda d: (infer_split(*d.parts[-2:]) == split, counts[d]), default=None)


def _is_training_list(file: File, stems: set[str]) -> bool:
    is_named_as_list = file.stem == DEFAULT_SUBSET or infer_split(file.stem) in (
        "train",
        "trainval",
    )
    if not is_named_as_list or casefold_name(file.stem) in stems:
        return False
    return any(_get_listed_stem(line) in stems for line in _read_list(file.path))


def _check_class_indices(root: Path, layout: Layout, samples: list[Sample]) -> None:
    """Raise unless the dataset's labels equal the indices in its YOLO files, as drafts' will."""
    for sample in samples:
        if (path := layout.get_label_path(root, sample.path.name)).is_file():
            rows = filter(None, map(str.split, read_lines(path)))
            if not {str(label) for label in sample.labels} <= {
                re.split(r"[.,]", row[0])[0] for row in rows
            }:
                raise MultiboxError(f"{root}: its class list has gaps or duplicate names.")


def _read_coco_stems(path: Path) -> set[str]:
    images = read_json(path, CocoDocument).images
    return {casefold_name(Path(image.base_name).stem) for image in images}


def _get_listed_stem(line: str) -> str:
    path = Path(split_reference(line.strip())[1])
    return casefold_name(path.stem if path.suffix.lower() in IMAGE_SUFFIXES else path.name)


def _read_list(path: Path) -> list[str]:
    return read_lines(path, MAX_MANIFEST_BYTES)


def _replace_lines(path: Path, lines: Sequence[str]) -> None:
    content = "".join(f"{line}\n" for line in lines).encode(errors="surrogateescape")
    write_file(path, content, overwrite=True)
