"""Regions whose class may be stored in a user-defined attribute, as in VIA and Label Studio.

The attribute is selected once for the whole dataset, so all files are parsed before any is added.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from multibox.data.annotations import RawAnnotations
from multibox.data.file_index import File
from multibox.data.formats.class_lists import sort_classes
from multibox.data.formats.pairing import Manifest
from multibox.utils.class_names import format_names
from multibox.utils.errors import MultiboxError, make_unknown_name_error
from multibox.utils.names import casefold_name

# Conventional names of the class attribute, in order of preference.
_CLASS_ATTRIBUTES = ("class", "classname", "label", "category", "type", "kind", "object", "name")
_BOOLEAN_VALUES = frozenset({"yes", "no", "true", "false"})
_NO_ATTRIBUTE = "none"  # the value of --class-attribute for a single class


class Region(NamedTuple):
    record_index: int
    position: int
    box: Sequence[float]
    attributes: Mapping[str, Sequence[str]]  # the non-empty values, by name in lowercase
    default_name: str  # the class if no attribute holds one
    names: Sequence[str] = ()  # explicit classes, which only --class-attribute overrides
    angle: float = 0


def read_regions(
    raw: RawAnnotations, files: list[File], parse_regions: Callable[[Manifest], Iterable[Region]]
) -> None:
    """Add the regions that `parse_regions` yields for each of the `files` to `raw`."""
    regions: dict[Manifest, list[Region]] = {Manifest(raw, file): [] for file in files}
    for manifest, group in regions.items():
        with raw.collect_errors(manifest.file):
            group.extend(parse_regions(manifest))
    attribute = _select_attribute(raw, files[0], (r for g in regions.values() for r in g))
    for manifest, group in regions.items():
        for region in group:
            names = () if raw.reading.class_attribute and attribute else region.names
            names = names or (
                region.attributes.get(attribute, ()) if attribute else [region.default_name]
            )
            if not names:  # its object would otherwise be trained as background
                reason = f"has no {attribute!r} for region {region.position}"
                manifest.skip_image(region.record_index, reason)
            for name in names:
                manifest.add_object(
                    region.record_index, name, region.box, region.position, angle=region.angle
                )
        manifest.close()
    sort_classes(raw)


def _select_attribute(raw: RawAnnotations, file: File, regions: Iterable[Region]) -> str | None:
    """Return the name of the attribute that holds the class, or None if there is none."""
    requested = casefold_name(raw.reading.class_attribute or "")
    values: dict[str, set[str]] = defaultdict(set)
    for region in regions:
        for name, items in region.attributes.items() if requested or not region.names else ():
            values[name].update(map(casefold_name, items))
    if requested in values:
        return requested
    if requested == _NO_ATTRIBUTE or not values:
        return None
    if requested:
        raise make_unknown_name_error("--class-attribute", requested, sorted(values))
    candidates = [name for name in values if not values[name] <= _BOOLEAN_VALUES]
    by_key = {name.replace("_", "").replace(" ", "").removesuffix("s"): name for name in candidates}
    keys = (name.removesuffix("s") for name in _CLASS_ATTRIBUTES)
    selected = next((by_key[key] for key in keys if key in by_key), None)
    if selected is None and len(candidates) > 1:
        raise MultiboxError(
            f"{file}: the class may be any of the attributes {format_names(sorted(candidates))}. "
            f"Select one with --class-attribute NAME, or pass {_NO_ATTRIBUTE} for a single class."
        )
    selected = selected or next(iter(candidates), None)
    if ignored := sorted(values.keys() - {selected}):
        source = f"the classes are from {selected!r}" if selected else "there is a single class"
        message = f"{source}; ignoring {format_names(ignored)} (override with --class-attribute)"
        raw.report("ignored attributes", file, message)
    return selected
