"""Validation of image files: size and EXIF orientation from headers, then full decoding."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from multibox.data.annotations import ImageRecord, RawAnnotations
from multibox.data.dataset import UNREADABLE_IMAGE, Dataset, DatasetIssue
from multibox.data.reading import Reading
from multibox.data.repair.backgrounds import drop_unlabeled_near_duplicates
from multibox.data.repair.duplicates import resolve_copied_images
from multibox.data.thumbnails import cache_thumbnails
from multibox.images.decode import ImageHeader, read_header
from multibox.utils.errors import MultiboxError
from multibox.utils.parallel import prefetch_files

WRONG_IMAGE_SIZE = "wrong picture sizes"  # a value of `DatasetIssue.kind`

_MAX_LISTED_FILES = 5
# Exceeding both limits, or half of the images, indicates a failed download or disk.
_MAX_UNREADABLE_COUNT, _MAX_UNREADABLE_FRACTION = 3, 0.05


def read_headers(raw: RawAnnotations) -> dict[ImageRecord, ImageHeader]:
    """Return each readable image's header, with the `orientation` to apply to its boxes."""
    headers = {}
    for record in prefetch_files(raw.records, attrgetter("image")):
        try:
            header = read_header(record.image)
        except MultiboxError as error:
            raw.issues.append(_make_unreadable_issue(record.image.path, error))
            continue
        if header.orientation != 1 and not _is_annotated_unrotated(raw, record, header):
            header = header._replace(orientation=1)
        _check_declared_size(raw, record, header)
        headers[record] = header
    _check_unreadable_count(raw.issues, len(headers), raw.reading)
    return headers


def verify_images(
    dataset: Dataset, splits: Iterable[str] | None = None, reading: Reading | None = None
) -> Dataset:
    """Decode the images of `splits` (default: all), and return `dataset` without corrupt ones.

    Raises if too many are corrupt. Redundant copies are dropped too. The thumbnails of the others
    are cached in the dataset.
    """
    if all(sample.crowd.all() for sample in dataset.samples):
        raise MultiboxError(
            f"{dataset.root}: every object has iscrowd set, so none can be trained on. "
            "CVAT sets it on masks: use --crowd-as-objects to clear it."
        )
    names = dataset.splits if splits is None else splits
    samples = list(dict.fromkeys(sample for name in names for sample in dataset.split(name)))
    if errors := cache_thumbnails(dataset, samples):
        issues = dataset.problems + [_make_unreadable_issue(s.path, e) for s, e in errors.items()]
        _check_unreadable_count(issues, len(samples) - len(errors), reading or Reading())
        dataset = replace(dataset.drop_samples(errors), problems=issues)
    dataset = drop_unlabeled_near_duplicates(dataset, [s for s in samples if s not in errors])
    verified = set(samples)
    return resolve_copied_images(dataset, [s for s in dataset.samples if s in verified])


def _make_unreadable_issue(path: Path, error: MultiboxError) -> DatasetIssue:
    cause = str(error).removeprefix(f"{path}: ").removesuffix(".")
    return DatasetIssue(path, f"{cause}; skipped", UNREADABLE_IMAGE, path)


def _check_unreadable_count(
    issues: Sequence[DatasetIssue], readable_count: int, reading: Reading
) -> None:
    unreadable = [issue for issue in issues if issue.kind == UNREADABLE_IMAGE]
    total = readable_count + len(unreadable)
    limit = min(max(_MAX_UNREADABLE_COUNT, _MAX_UNREADABLE_FRACTION * total), readable_count)
    if len(unreadable) <= limit or (reading.skip_unreadable and readable_count):
        return
    lines = [f"{issue.file}: {issue.message.removesuffix('; skipped')}." for issue in unreadable]
    if len(lines) > _MAX_LISTED_FILES:
        lines[_MAX_LISTED_FILES:] = [f"{len(lines) - _MAX_LISTED_FILES:,} more are unreadable."]
    hint = "Use --skip-unreadable to skip them." if readable_count else "No image is readable."
    raise MultiboxError("\n".join([*lines, hint]))


def _check_declared_size(raw: RawAnnotations, record: ImageRecord, header: ImageHeader) -> None:
    """Report a declared image size that is neither the upright nor the stored size."""
    if record.size not in (header.size, header.stored_size) and any(
        side not in (0, actual) for side, actual in zip(record.size, header.size, strict=True)
    ):
        message = (
            f"declares {record.image.name} as {record.size[0]:g} x {record.size[1]:g}, but it is "
            f"{header.size[0]} x {header.size[1]}; the boxes are "
            f"{'rescaled' if raw.reading.rescale_boxes else 'not rescaled'}"
        )
        raw.report(WRONG_IMAGE_SIZE, record.file, message, record.image)


def _is_annotated_unrotated(raw: RawAnnotations, record: ImageRecord, header: ImageHeader) -> bool:
    """Return whether the boxes of an image with an EXIF rotation refer to its stored pixels."""
    is_transposed = header.size != header.stored_size
    if not record.rows or (is_transposed and record.size == header.size):
        return False
    if raw.reading.exif is not None:
        return raw.reading.exif == "stored"
    if record.file in raw.browser_label_files:  # Chromium applies the rotation, except for WebP
        return record.image.suffix == ".webp"
    if is_transposed and record.size == header.stored_size:
        raise MultiboxError(
            f"{record.file}: {record.image.name} has an EXIF rotation, and the labels declare its "
            "unrotated size, so the orientation of the boxes is ambiguous. Pass --exif stored if "
            "the tool displayed it unrotated (labelImg before late 2020), or --exif upright if it "
            "displayed it upright (Label Studio)."
        )
    message = "has an EXIF rotation; assuming upright boxes (override with --exif stored)"
    raw.report("rotated pictures", record.image, message, record.image)
    return False
