"""Conversion of raw boxes to valid pixel coordinates, vectorized over a whole dataset."""

from dataclasses import replace
from itertools import pairwise, starmap

import numpy as np

from multibox.boxes.ops import Size, box_area
from multibox.data.annotations import (
    ANGLE,
    AREA,
    CROWD,
    DIFFICULT,
    INVALID_NUMBER,
    LABEL,
    MAX_MAGNITUDE,
    ImageRecord,
    RawAnnotations,
)
from multibox.data.dataset import DatasetIssue, Sample
from multibox.data.file_index import File
from multibox.data.repair.images import WRONG_IMAGE_SIZE
from multibox.images.decode import ImageHeader
from multibox.images.transforms import orient_boxes
from multibox.utils.errors import MultiboxError

# Reaching both limits indicates a faulty export rather than isolated annotation errors.
_BAD_BOX_COUNT_LIMIT, _BAD_BOX_FRACTION_LIMIT = 10, 0.2
_ROUNDING_TOLERANCE = 0.02  # pixels by which a box may exceed the image without being reported
_SIZE_TOLERANCE = 0.02  # fraction of an image side
_WRONG_CONVENTION = "doubtful boxes"  # a value of `DatasetIssue.kind`


def build_samples(
    raw: RawAnnotations, headers: dict[ImageRecord, ImageHeader]
) -> dict[ImageRecord, Sample]:
    """Return a sample for each usable record in `headers`, and report every repair in `raw`."""
    records, table = list(headers), raw.objects
    counts = np.array([len(record.rows) for record in records], np.intp)
    record_indices = np.repeat(np.arange(len(records)), counts)  # (N,) for N objects
    starts = np.array([record.rows.start for record in records], np.intp)
    rows = np.arange(counts.sum()) + (starts - (counts.cumsum() - counts))[record_indices]

    # Boxes are repaired in the coordinate frame of their annotation, and reoriented last.
    orientations = np.array([h.orientation for h in headers.values()], np.int8)[record_indices]
    image_sizes = [h.size if h.orientation == 1 else h.stored_size for h in headers.values()]
    sizes = np.array(image_sizes, np.float64).reshape(-1, 2)[record_indices]
    is_finite = (abs(table[:, :4]) < MAX_MAGNITUDE).all(1) & np.isfinite(table[:, ANGLE])
    raw.check_objects(is_finite, INVALID_NUMBER)
    table[~is_finite, :4] = table[~is_finite, ANGLE] = 0
    boxes = table[rows, :4]
    is_misread, is_unscaled = np.zeros((2, len(boxes)), bool)
    if len(boxes) and not (raw.is_normalized or raw.invalid_rows):
        declared_sizes = _get_declared_sizes(headers, image_sizes)[record_indices]
        if raw.reading.rescale_boxes:
            boxes *= np.tile(sizes / declared_sizes, 2)
        else:
            is_misread = _find_resized_boxes(boxes, sizes, declared_sizes)
            is_unscaled = is_misread & _any_axis(boxes[:, 2:] > sizes * (1 + _SIZE_TOLERANCE))
        is_misread |= _check_box_convention(raw, records[record_indices[0]].file, boxes, sizes)
    keep_mask = _repair_boxes(raw, boxes, sizes, rows, records, record_indices, is_misread)
    orient_boxes(boxes, sizes, orientations)
    _add_issue_boxes(raw, boxes[is_finite[rows]], rows[is_finite[rows]])

    boxes, rows = boxes[keep_mask], rows[keep_mask]
    labels, areas = table[rows, LABEL].astype(np.int64), table[rows, AREA]
    difficult, crowd = table[rows, DIFFICULT] != 0, table[rows, CROWD] != 0
    filled_areas = np.where(areas > 0, areas, box_area(boxes)) if areas.any() else None
    ends = np.bincount(record_indices[keep_mask], minlength=len(records)).cumsum().tolist()
    spans = starmap(slice, pairwise([0, *ends]))
    samples = {
        record: Sample(
            record.image.path,
            header.size,
            boxes[span],
            labels[span],
            difficult[span],
            crowd[span],
            None if filled_areas is None else filled_areas[span],
            record.image_id,
            is_draft=record.is_draft,
            ignored_regions=_build_regions(raw.ignored_regions.get(record.file), header),
        )
        for (record, header), span in zip(headers.items(), spans, strict=True)
    }
    # A box that fits only the declared size proves that all boxes of its image are misplaced.
    for index in np.unique(record_indices[is_unscaled & (not raw.reading.allow_bad_boxes)]):
        record, message = (
            records[index],
            "was resized after labeling (use --rescale-boxes); skipped",
        )
        raw.report(WRONG_IMAGE_SIZE, record.image, message, record.image)
        del samples[record]
    return samples


def _build_regions(corners: list[list[float]] | None, header: ImageHeader) -> np.ndarray | None:
    """Return the (R, 4) upright boxes of `corners` that are at least partly inside the image."""
    if corners is None:
        return None
    size = header.size if header.orientation == 1 else header.stored_size
    boxes = np.sort(np.reshape(corners, (-1, 2, 2)), axis=1).clip(0, size).reshape(-1, 4)
    orient_boxes(boxes, np.tile(size, (len(boxes), 1)), np.full(len(boxes), header.orientation))
    return boxes[box_area(boxes) > 0]


def _repair_boxes(
    raw: RawAnnotations,
    boxes: np.ndarray,
    sizes: np.ndarray,
    rows: np.ndarray,
    records: list[ImageRecord],
    record_indices: np.ndarray,
    is_misread: np.ndarray,
) -> np.ndarray:
    """Convert (N, 4) `boxes` in place to pixels within (N, 2) `sizes`, and return a keep mask."""
    table, names = raw.objects, list(raw.classes)
    corners = boxes.reshape(-1, 2, 2)  # a view, indexed by [box, min or max, x or y]
    low, high = corners[:, 0], corners[:, 1]

    is_swapped = _any_axis(low > high)
    corners[is_swapped] = np.sort(corners[is_swapped], axis=1)
    is_empty = _any_axis(low == high)
    if raw.is_normalized:
        _denormalize_corners(corners, sizes)
    is_inclusive = np.array([r.pixel_base is not None for r in records], bool)[record_indices]
    if is_inclusive.any():
        pixel_bases = np.array([record.pixel_base or 0 for record in records])[record_indices, None]
        low -= pixel_bases
        high += is_inclusive[:, None] - pixel_bases
    angles = table[rows, ANGLE]
    is_rotated = angles % 180 != 0
    corners[is_rotated] = _enclose_rotated_boxes(corners[is_rotated], angles[is_rotated])

    is_clipped = _any_axis((low < -_ROUNDING_TOLERANCE) | (high > sizes + _ROUNDING_TOLERANCE))
    unclipped_areas = box_area(boxes)
    np.clip(corners, 0, sizes[:, None], out=corners)
    is_valid = raw.get_valid_mask()[rows]
    keep_mask = is_valid & ~is_empty & ~_any_axis(low >= high)

    first_issue = len(raw.issues)
    for mask, kind, description in (
        (is_empty, "boxes with no area", "has no area; skipped"),
        (~keep_mask & ~is_empty, "boxes outside the picture", "is outside the image; skipped"),
        (is_swapped & keep_mask, "boxes with swapped corners", "has swapped corners; reordered"),
        (is_clipped & keep_mask, "boxes partly outside", "is partly outside the image; clipped"),
        (is_rotated & keep_mask, "rotated boxes", "is rotated; using its axis-aligned bounds"),
    ):
        mask = mask & is_valid
        for row, index in zip(rows[mask].tolist(), record_indices[mask].tolist(), strict=True):
            record, name = records[index], names[int(table[row, LABEL])]
            values = ", ".join(f"{value:g}" for value in table[row, :4].tolist())
            raw.report_object(kind, record, row, f"({name} at {values}) {description}")
    is_bad = is_misread | is_swapped | ~keep_mask | (box_area(boxes) < 0.75 * unclipped_areas)
    _check_bad_box_count(raw, is_bad & is_valid, raw.issues[first_issue:])
    return keep_mask


def _add_issue_boxes(raw: RawAnnotations, boxes: np.ndarray, rows: np.ndarray) -> None:
    """Set the box of each issue that refers to one of the (N,) table `rows`."""
    if raw.issue_rows:
        box_indices = np.full(raw.row_count, -1)
        box_indices[rows] = np.arange(len(rows))
        for index, row in raw.issue_rows.items():
            if box_indices[row] >= 0:
                box = tuple(boxes[box_indices[row]].tolist())
                raw.issues[index] = replace(raw.issues[index], box=box)


def _get_declared_sizes(headers: dict[ImageRecord, ImageHeader], sizes: list[Size]) -> np.ndarray:
    """Return the (records, 2) sizes that the labels declare, or `sizes` where they declare none."""
    declared_sizes = [
        size
        if min(record.size) <= 0 or record.size in (header.size, header.stored_size)
        else record.size
        for (record, header), size in zip(headers.items(), sizes, strict=True)
    ]
    return np.array(declared_sizes, np.float64)


def _find_resized_boxes(
    boxes: np.ndarray, sizes: np.ndarray, declared_sizes: np.ndarray
) -> np.ndarray:
    """Return an (N,) mask of the boxes whose image appears to have been resized after labeling."""
    is_resized = _any_axis(abs(declared_sizes / sizes - 1) > _SIZE_TOLERANCE)
    high, actual, declared = boxes[is_resized, 2:], sizes[is_resized], declared_sizes[is_resized]
    fits_actual, fits_declared = (
        (high <= s * (1 + _SIZE_TOLERANCE)).all() for s in (actual, declared)
    )
    # If the boxes fit both sizes, they were drawn at the smaller one.
    return is_resized & fits_declared & (not fits_actual or (declared <= actual).all())


def _check_box_convention(
    raw: RawAnnotations, file: File, boxes: np.ndarray, sizes: np.ndarray
) -> bool:
    """Report and return whether (N, 4) `boxes` in (N, 2) `sizes` follow another convention."""
    low, high = boxes[:, :2], boxes[:, 2:]
    sides = high - low
    are_corners = (sides > low).all() and ((high > sizes + 1) & (sides <= sizes)).any()
    are_sizes = (sides <= 0).any(1).mean() > _BAD_BOX_FRACTION_LIMIT
    if raw.is_box_format_assumed and (are_corners if raw.is_xywh else are_sizes):
        raise MultiboxError(
            f"{file}: the boxes do not fit the format {'xywh' if raw.is_xywh else 'xyxy'}. "
            "Pass --box-format xyxy for two corners, or --box-format xywh for a corner and a size."
        )
    if max(low.max(), sides.max()) <= 1 < sizes.min():
        convention = "fractions of the image size"
    elif raw.is_xywh and are_corners:
        convention = "two corners"
    else:
        return False
    expected = "x, y, width and height in pixels" if raw.is_xywh else "pixels"
    raw.report(_WRONG_CONVENTION, file, f"boxes appear to be {convention}; read as {expected}")
    return True


def _check_bad_box_count(
    raw: RawAnnotations, is_bad: np.ndarray, box_issues: list[DatasetIssue]
) -> None:
    count = int(is_bad.sum())
    is_tolerated = count < _BAD_BOX_COUNT_LIMIT or count <= _BAD_BOX_FRACTION_LIMIT * len(is_bad)
    if is_tolerated or raw.reading.allow_bad_boxes:
        return
    causes = [issue for issue in raw.issues if issue.kind in (_WRONG_CONVENTION, WRONG_IMAGE_SIZE)]
    is_resized = any(issue.kind == WRONG_IMAGE_SIZE for issue in causes)
    raise MultiboxError(
        f"{raw.root}: {count:,} of {len(is_bad):,} boxes have swapped corners, have no area or "
        "do not fit their images, so the labels were probably exported incorrectly.\n"
        + "".join(f"{issue.file}: {issue.message}.\n" for issue in causes[:1] + box_issues[:2])
        + "Use --rescale-boxes if the images were resized after labeling. " * is_resized
        + "Use --allow-bad-boxes to repair or skip them and continue."
    )


def _any_axis(mask: np.ndarray) -> np.ndarray:
    """Reduce an (N, 2) `mask` to (N,), several times faster than `mask.any(1)`."""
    return mask[:, 0] | mask[:, 1]


def _denormalize_corners(corners: np.ndarray, sizes: np.ndarray) -> None:
    """Scale to pixels in place, and snap to integers within the six decimals of label files."""
    corners *= sizes[:, None]
    rounded = corners.round()
    np.copyto(corners, rounded, where=abs(corners - rounded) < 1e-6 * sizes[:, None])


def _enclose_rotated_boxes(corners: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    """Return the axis-aligned bounds of (N, 2, 2) `corners` rotated about their centers."""
    centers, half_sides = corners.mean(1), (corners[:, 1] - corners[:, 0]) / 2
    radians = np.radians(degrees)[:, None]
    extents = half_sides * abs(np.cos(radians)) + half_sides[:, ::-1] * abs(np.sin(radians))
    return np.stack([centers - extents, centers + extents], 1)
