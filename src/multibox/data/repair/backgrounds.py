"""Classification of images with no labels as background or as not yet labeled.

Training on an image with objects as background harms the model, while skipping a true background
costs little. Uncertain images are therefore skipped.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace

from multibox.data.annotations import MISSING_IMAGE, SKIPPED_UNLABELED, ImageRecord, RawAnnotations
from multibox.data.dataset import Dataset, DatasetIssue, Sample
from multibox.data.file_index import File, group_by_directory
from multibox.data.repair.unfinished import find_unfinished_evidence
from multibox.data.similarity import ThumbnailIndex, assign_content_ids
from multibox.utils.errors import MultiboxError
from multibox.utils.files import has_output_marker
from multibox.utils.names import casefold_name

ASSUMED_BACKGROUND = "pictures with no label file"  # a value of `DatasetIssue.kind`
_MIN_DUPLICATE_CORRELATION = 0.98


def add_backgrounds(raw: RawAnnotations, other_label_files: Iterable[File]) -> None:
    """Add an empty record for each image with no label file, unless it may contain objects.

    `other_label_files` are the label files of the formats that are not being read.
    """
    labeled = {record.image for record in raw.records} | raw.skipped_images
    labeled_stems = {(image.directory, image.stem) for image in labeled}
    other_labels = {casefold_name(file.stem): file for file in other_label_files}
    orphans = [issue for issue in raw.issues if issue.kind == MISSING_IMAGE]
    is_forced = raw.reading.unlabelled_as_background

    skip_reasons: dict[File, str | None] = {}
    for group in (*group_by_directory(raw.image_index.files).values(), *raw.split_lists.values()):
        unlabeled = [image for image in group if image not in labeled]
        if len(unlabeled) in (0, len(group)):
            continue
        outputs = {i: "is an output of `predict`" for i in unlabeled if has_output_marker(i.path)}
        # `a.png` next to a labeled `a.jpg` is a copy of that image, or its mask.
        unlabeled = [
            i for i in unlabeled if i not in outputs and (i.directory, i.stem) not in labeled_stems
        ]
        unlabeled_set = set(unlabeled)
        listing = [image for image in group if image in labeled or image in unlabeled_set]
        reason = None if is_forced else _find_skip_reason(listing, unlabeled_set, orphans)
        # An image is kept if either its directory or its split list gives no reason to skip it.
        skip_reasons |= {image: skip_reasons.get(image, reason) and reason for image in unlabeled}
        skip_reasons |= outputs

    if not is_forced and min(len(orphans), len(skip_reasons)) > len(labeled):
        raise MultiboxError(
            f"{raw.root}: {len(orphans):,} label files have no image ({orphans[0].file.name}), and "
            f"{len(skip_reasons):,} images have no label file ({next(iter(skip_reasons)).name}). "
            "Name each label file after its image."
        )
    for image, reason in skip_reasons.items():
        if other_label := other_labels.get(casefold_name(image.stem)):
            reason = f"{other_label.name} labels it in another format"
        if reason:
            raw.skip_image(image, f"has no label file, and {reason}")
        else:
            splits = raw.infer_splits(image.directory)
            raw.records.append(ImageRecord(image, image, range(0), splits))
            raw.report(ASSUMED_BACKGROUND, image, "has no label file; used as background", image)


def drop_unfinished_records(raw: RawAnnotations) -> None:
    """Drop the empty records of an unfinished task, by the rule for missing label files."""
    if raw.reading.unlabelled_as_background:
        return
    groups, skipped = defaultdict(list), set()
    for record in raw.records:
        source = record.file.directory if raw.has_sidecars else record.file
        groups[source, record.splits].append(record)
    for records in groups.values():
        unlabeled = [r.image for r in records if r.may_be_unlabeled and not r.rows]
        listing = [record.image for record in records]
        if unlabeled and (reason := _find_skip_reason(listing, set(unlabeled), [])):
            skipped.update(unlabeled)
            for image in unlabeled:
                raw.skip_image(image, f"has no objects, and {reason}")
    raw.records = [record for record in raw.records if record.image not in skipped]


def drop_images_with_only_skipped_shapes(raw: RawAnnotations) -> None:
    """Drop images annotated only with points, lines or brush masks, which are not background."""
    records, raw.records = raw.records, []
    for record in records:
        if record.rows or raw.files_with_skipped_shapes.isdisjoint((record.file, record.image)):
            raw.records.append(record)
        else:
            raw.skip_image(record.image, "has only shapes with no bounding box")


def drop_unlabeled_duplicates(dataset: Dataset) -> Dataset:
    """Drop the assumed backgrounds that are byte-identical to an image with objects."""
    samples = dataset.samples
    if not (backgrounds := _find_assumed_backgrounds(dataset, samples)):
        return dataset
    ids = dict(zip(samples, assign_content_ids(samples, backgrounds), strict=True))
    labeled = {ids[sample]: sample for sample in samples if len(sample.boxes)}
    return _drop_duplicates(dataset, {s: labeled[ids[s]] for s in backgrounds if ids[s] in labeled})


def drop_unlabeled_near_duplicates(dataset: Dataset, samples: Collection[Sample]) -> Dataset:
    """Drop the assumed backgrounds in `samples` that are re-encodings of an image with objects."""
    if not (backgrounds := _find_assumed_backgrounds(dataset, samples)):
        return dataset
    candidates = [sample for sample in samples if len(sample.boxes) or sample in backgrounds]
    originals = {}
    for pair in ThumbnailIndex(dataset, candidates).find_similar_pairs(_MIN_DUPLICATE_CORRELATION):
        duplicate, original = sorted((candidates[i] for i in pair), key=lambda s: len(s.boxes))
        if duplicate in backgrounds and len(original.boxes):
            originals[duplicate] = original
    return _drop_duplicates(dataset, originals)


def _find_skip_reason(
    images: list[File], unlabeled: set[File], orphans: list[DatasetIssue]
) -> str | None:
    """Return evidence that the `unlabeled` ones among a listing's `images` contain objects."""
    if orphans:
        reason: str | None = f"{orphans[0].file.name} has no image, so labels may be mismatched"
    else:
        reason = find_unfinished_evidence(images, unlabeled)
    return reason and f"{reason} (use --unlabelled-as-background to keep it)"


def _find_assumed_backgrounds(dataset: Dataset, samples: Iterable[Sample]) -> set[Sample]:
    """Return the `samples` that are background only because they have no label file."""
    paths = {issue.file for issue in dataset.problems if issue.kind == ASSUMED_BACKGROUND}
    return {s for s in samples if not len(s.boxes) and s.path in paths} if paths else set()


def _drop_duplicates(dataset: Dataset, originals: dict[Sample, Sample]) -> Dataset:
    """Drop the keys of `originals`, which maps duplicate to original, and update their issues."""
    messages = {
        duplicate.path: f"has no label file, and is a duplicate of {original.path.name}; skipped"
        for duplicate, original in originals.items()
    }
    issues = [
        replace(issue, kind=SKIPPED_UNLABELED, message=messages[issue.file])
        if issue.kind == ASSUMED_BACKGROUND and issue.file in messages
        else issue
        for issue in dataset.problems
    ]
    return replace(dataset.drop_samples(originals), problems=issues)
