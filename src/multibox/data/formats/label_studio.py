"""Label Studio JSON and JSON-MIN: a list of tasks, with regions in percent of the image size."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import cos, isfinite, radians, sin
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec

from multibox.data.annotations import (
    RawAnnotations,
    enclose_ellipse,
    enclose_points,
    format_annotation_id,
)
from multibox.data.file_index import File
from multibox.data.formats.pairing import Manifest
from multibox.data.formats.parsing import parse_label_json, read_json
from multibox.data.formats.regions import Region, read_regions
from multibox.utils.errors import MultiboxError
from multibox.utils.names import casefold_name

_REGION_KEY = re.compile(rb'"(rectanglelabels|polygonlabels|ellipselabels|original_width)"\s*:')
_FILE_EXTENSION = re.compile(r"\.[a-zA-Z]{3,4}(?=$|\?)")  # a signed URL continues with a query
_UNLABELED_SHAPE_TYPES = ("rectangle", "polygon", "ellipse")
_GEOMETRY_PREFIX = "geometry:"
_METADATA_KEYS = ("annotator", "annotation_id", "created_at", "updated_at", "lead_time")

_Task = dict[str, msgspec.Raw]  # the keys of JSON-MIN depend on the project


class _Value(msgspec.Struct, gc=False):
    x: float | None = None
    y: float | None = None
    width: float | None = None
    height: float | None = None
    rotation: float | None = None  # degrees, about the corner (x, y)
    radius_x: float | None = msgspec.field(name="radiusX", default=None)
    radius_y: float | None = msgspec.field(name="radiusY", default=None)
    points: list[tuple[float, float]] | None = None
    rectanglelabels: list[str] | None = None
    polygonlabels: list[str] | None = None
    ellipselabels: list[str] | None = None
    labels: list[str] | None = None
    choices: list[str] | None = None
    taxonomy: list[list[str]] | None = None  # paths from the root
    original_width: float | None = None
    original_height: float | None = None

    @property
    def class_names(self) -> list[str]:
        return self.rectanglelabels or self.polygonlabels or self.ellipselabels or self.labels or []

    @property
    def attribute_values(self) -> list[str]:
        return self.choices or [path[-1] for path in self.taxonomy or () if path]


class _Result(msgspec.Struct, gc=False):
    """The output of one control tag. The results for one region have the same `id`."""

    type: str = ""
    id: str | int | None = None  # in JSON-MIN, `_GEOMETRY_PREFIX` and the region's geometry
    from_name: str = ""
    value: _Value | None = None
    original_width: float | None = None
    original_height: float | None = None

    @property
    def size(self) -> tuple[float, float]:
        return self.original_width or 0, self.original_height or 0


class _Annotation(msgspec.Struct, gc=False):
    result: list[_Result] | None = None
    was_cancelled: bool | None = None
    ground_truth: bool | None = None
    created_at: str | None = None
    updated_at: str | None = None
    annotation_id: int | str | None = None  # only in JSON-MIN


_AnnotationsByImage = dict[File | str, list[_Annotation]]  # a missing image is keyed by its name


def is_label_file(file: File, head: bytes) -> bool:
    return bool(_REGION_KEY.search(head))


def read_labels(raw: RawAnnotations, files: list[File]) -> None:
    raw.position_template, raw.is_normalized = "region {} of {image}", True
    raw.browser_label_files.update(files)
    annotations: dict[File, _AnnotationsByImage] = {file: {} for file in files}
    for file in files:
        with raw.collect_errors(file):
            annotations[file] = _parse_tasks(Manifest(raw, file))
    # An export supersedes the imported tasks, and earlier exports, in its directory.
    latest_files: dict[tuple[Path, File | str], tuple[tuple[bool, str], File]] = {}
    for file, groups in annotations.items():
        for image, group in groups.items():
            version = bool(group), max((a.updated_at or "" for a in group), default="")
            key = file.directory, image
            if key not in latest_files or version > latest_files[key][0]:
                latest_files[key] = version, file

    def parse_regions(manifest: Manifest) -> Iterator[Region]:
        for image, group in annotations[file := manifest.file].items():
            if latest_files[file.directory, image][1] != file:
                continue
            if group := [annotation for annotation in group if not annotation.was_cancelled]:
                yield from _parse_regions(manifest, image, group)
            elif raw.reading.unlabelled_as_background:
                manifest.add_image(image)
            elif isinstance(image, File):
                raw.skip_image(image, "has no submitted annotation")

    read_regions(raw, files, parse_regions)


def _parse_tasks(manifest: Manifest) -> _AnnotationsByImage:
    raw, file = manifest.raw, manifest.file
    tasks: Any = read_json(file, list[_Task] | _Task)  # type: ignore[arg-type]
    tasks = tasks if isinstance(tasks, list) else [tasks]
    choice_keys = _find_choice_keys([task for task in tasks if "data" not in task])
    # By image, because JSON-MIN repeats a task for each of its annotations.
    annotations: _AnnotationsByImage = defaultdict(list)
    for index, task in enumerate(tasks):
        with raw.collect_errors(file):
            location, is_full = f"task {index}", "data" in task
            fields = parse_label_json(task["data"], _Task, location) if is_full else task
            image = _find_image(manifest, fields, location)
            with raw.collect_errors(file, image if isinstance(image, File) else None):
                parsed = _parse_annotations(task, choice_keys, location)
                annotations[image] += parsed
    return annotations


def _parse_annotations(task: _Task, choice_keys: set[str], location: str) -> list[_Annotation]:
    """Return the annotations of `task`, without its predictions."""
    if "data" in task:
        value = task.get("annotations") or task.get("completions") or b"[]"
        return parse_label_json(value, list[_Annotation], location)
    annotation = parse_label_json(msgspec.json.encode(task), _Annotation, location)
    annotation.result = _restore_results(task, choice_keys, location)
    return [annotation] if annotation.result or annotation.annotation_id is not None else []


def _find_choice_keys(tasks: list[_Task]) -> set[str]:
    """Return the keys of JSON-MIN `tasks` that hold per-region choices.

    The outputs follow `id`. One choice is written as a string, and several as a list.
    """
    string_keys, list_keys, image_keys = set[str](), set[str](), set[str]()
    for task in tasks:
        values = {key: bytes(value) for key, value in task.items()}
        region_count = max((v.count(b'"original_width"') for v in values.values()), default=0)
        keys = list(task)
        for key in keys[keys.index("id") + 1 :] if "id" in task else ():
            if re.match(rb'\[\s*"', values[key]):
                list_keys.add(key)
            elif values[key].startswith(b'"') and key != "image":
                (image_keys if region_count != 1 else string_keys).add(key)
    return (list_keys | (string_keys - image_keys)).difference(_METADATA_KEYS)


def _restore_results(task: _Task, choice_keys: set[str], location: str) -> list[_Result]:
    """Return the results of a JSON-MIN `task`, which has no result types or region ids."""
    results, shapes = [], []
    for key in (key for key, value in task.items() if _REGION_KEY.search(bytes(value))):
        for value in parse_label_json(task[key], list[_Value], location):
            kind = "choices" if value.attribute_values else "rectangle"
            kind = "labels" if value.class_names else kind
            geometry = _GEOMETRY_PREFIX + repr(msgspec.structs.astuple(value)[:8])  # x to points
            size = value.original_width, value.original_height
            results.append(_Result(kind, geometry, key, value, *size))
            if kind != "choices":
                shapes.append(geometry)
    shapes = list(dict.fromkeys(shapes))
    for key in (key for key in task if key in choice_keys):
        choices = parse_label_json(task[key], Any, location)
        choices = choices if isinstance(choices, list) else [choices]
        if len(choices) == len(shapes):  # otherwise, their regions are unknown
            for geometry, choice in zip(shapes, choices, strict=True):
                if isinstance(choice, str):
                    results.append(_Result("choices", geometry, key, _Value(choices=[choice])))
    return results


def _parse_regions(
    manifest: Manifest, image: File | str, annotations: list[_Annotation]
) -> Iterator[Region]:
    """Yield the regions of the ground-truth annotation, or else of the latest."""
    if len(annotations) > 1 and isinstance(image, File):
        message = (
            f"{image.name} has {len(annotations)} annotations; using the ground truth or the last"
        )
        manifest.raw.report("tasks with several annotations", manifest.file, message, image)
    latest = max(reversed(annotations), key=lambda a: (bool(a.ground_truth), a.created_at or ""))
    results = [(result, result.value) for result in latest.result or () if result.value]
    labeled_ids = {result.id for result, value in results if value.class_names}
    attributes: dict[object, dict[str, list[str]]] = defaultdict(dict)
    for result, value in results:
        if value.attribute_values and result.id is not None:
            attributes[result.id][casefold_name(result.from_name)] = value.attribute_values
    # A shape with no class is covered by a `labels` result of the same id, if there is one.
    shapes = [
        (result, value)
        for result, value in results
        if result.type.endswith("labels")
        or value.class_names
        or (result.type in _UNLABELED_SHAPE_TYPES and result.id not in labeled_ids)
    ]
    ids = [None, *(None if str(r.id).startswith(_GEOMETRY_PREFIX) else r.id for r, _ in shapes)]
    size = shapes[0][0].size if shapes else (0, 0)
    if (record_index := manifest.add_image(image, size, annotation_ids=ids)) is None:
        return
    for position, (result, value) in enumerate(shapes, 1):
        location = f"region {position}{format_annotation_id(ids[position])}"
        if (angle := value.rotation or 0) and not (isfinite(angle) and all(size)):
            message = f"{location} requires a finite rotation and an image size"
            manifest.report_invalid(record_index, message, ids[position])
        elif box := _compute_box(value, size):
            if not value.class_names and result.type.endswith("labels"):
                manifest.skip_image(record_index, f"has no class for region {position}")
                continue
            angle = angle if value.radius_x is None else 0  # an ellipse is already enclosed
            # With no labels or choices, the project has a single class, named by its control tag.
            class_source = attributes[result.id], result.from_name, value.class_names
            yield Region(record_index, position, box, *class_source, angle)
        elif value.rectanglelabels:
            message = f"{location} lacks x, y, width or height"
            manifest.report_invalid(record_index, message, ids[position])
        else:
            manifest.report_skipped_shape(record_index, f"region {position}")


def _find_image(manifest: Manifest, fields: _Task, location: str) -> File | str:
    """Return a task's image, or its name if missing. Matching is fuzzy: uploads are renamed."""
    values = (fields[key] for key in sorted(fields, key=lambda key: key != "image"))
    for url in (parse_label_json(v, str, location) for v in values if bytes(v)[:1] == b'"'):
        if extension := _FILE_EXTENSION.search(url):
            path, index = url[: extension.end()].rpartition("?d=")[2], manifest.raw.image_index
            image = manifest.find_image(path) or manifest.find_image(path := unquote(path))
            name = path.rpartition("/")[2]
            return image or index.find_similar(name, manifest.file.directory) or path
    raise MultiboxError(f"{location} has no image name.")


def _compute_box(region: _Value, size: tuple[float, float]) -> Sequence[float]:
    """Return the normalized box, or () if `region` has no area. A rectangle's box is unrotated."""
    if region.points:
        return [value / 100 for value in enclose_points(*zip(*region.points, strict=True))]
    if (x := region.x) is None or (y := region.y) is None:
        return ()
    angle = radians(region.rotation or 0)
    aspect = size[0] / size[1] if angle else 1  # converts x to the units of y, for rotation
    if region.radius_x is not None and region.radius_y is not None:
        _, _, dx, dy = enclose_ellipse(0, 0, region.radius_x * aspect, region.radius_y, angle)
        dx /= aspect
    elif region.width is not None and region.height is not None:
        dx, dy = region.width / 2, region.height / 2
        x += dx * cos(angle) - dy * sin(angle) / aspect
        y += dy * cos(angle) + dx * sin(angle) * aspect
    else:
        return ()
    return (x - dx) / 100, (y - dy) / 100, (x + dx) / 100, (y + dy) / 100
