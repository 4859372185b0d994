"""The dataset report, written by `check --out`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain, islice, pairwise, zip_longest
from math import ceil, log2
from pathlib import Path

import numpy as np

from multibox.data.dataset import Dataset, DatasetIssue, Sample, format_issue_kind
from multibox.data.statistics import MIN_BOX_SIDE, SmallBoxes
from multibox.evaluation.tables import GroundTruth
from multibox.images.bit_depth import DeepPixels
from multibox.images.decode import fit_intensity_range
from multibox.reports.charts import BLUE, ORANGE, Axis, Chart
from multibox.reports.gallery import GALLERY_SIZE, BoxOverlay, GalleryItem, make_thumbnail
from multibox.reports.page import get_css_color, write_page

_HEATMAP_BINS = 24  # per axis
_MIN_MARKER_FRACTION = 0.03  # of the image's longer side, so that a box with no area is visible


def write_dataset_report(
    path: Path, dataset: Dataset, small_boxes: SmallBoxes, warnings: Sequence[str] = ()
) -> None:
    """Write the split statistics, issues, box distributions and sample images of `dataset`."""
    samples, class_counts = dataset.samples, dataset.count_objects()
    truth = GroundTruth.from_samples(samples)
    image_sizes = np.array([sample.size for sample in samples]).reshape(-1, 2)
    boxes = (truth.boxes / np.tile(image_sizes[truth.image_indices], 2))[~truth.crowd]  # in [0, 1]
    box_sizes = boxes[:, 2:] - boxes[:, :2]
    centers = (boxes[:, :2] + box_sizes / 2) * (1, -1) + (0, 1)  # the chart's y axis points up
    samples_by_path = {sample.path: sample for sample in samples}
    deep_pixels = fit_intensity_range(samples)

    def make_item(image: Path, issues: Sequence[DatasetIssue] = ()) -> GalleryItem:
        sample = samples_by_path.get(image)  # None if an issue caused the image to be skipped
        overlays = _make_overlays(sample, dataset.classes) if sample else []
        return _make_item(dataset.root, deep_pixels, image, issues, overlays)

    sample_paths = [samples[index].path for index in _select_images(truth, class_counts)]
    issues_by_kind = _group_issues(dataset.problems)
    issue_images = _select_issue_images(issues_by_kind.values())
    write_page(
        path,
        "dataset",
        title=dataset.root.resolve().name,
        error=None,
        dataset=dataset,
        image_count=len(samples),
        image_sizes=Counter(sample.size for sample in samples).most_common(),
        splits={name: _summarize_split(split) for name, split in dataset.splits.items()},
        class_counts=class_counts.tolist(),
        split_class_counts={name: dataset.count_objects(name) for name in dataset.splits},
        class_order=np.argsort(-class_counts, kind="stable").tolist(),
        small_boxes=small_boxes,
        warnings=warnings,
        charts=[
            _plot_box_sizes(np.sqrt((box_sizes * small_boxes.size).prod(1)), small_boxes),
            _plot_objects_per_image(np.bincount(truth.image_indices, minlength=len(samples))),
            _plot_heatmap("Box shapes", "Width / image width", "Height / image height", box_sizes),
            _plot_heatmap("Box centers", "Relative x", "Relative y, from the bottom", centers),
        ],
        sample_items=[make_item(image) for image in sample_paths],
        issues_by_kind=issues_by_kind,
        issue_items=[make_item(image, issues) for image, issues in issue_images.items()],
        format_file_name=partial(_format_file_name, dataset.root),
    )


def write_failure_report(
    path: Path, title: str, root: Path, error: str, issues: Sequence[DatasetIssue]
) -> None:
    """Write the `error` and `issues` of the dataset at `root`, which could not be loaded."""
    issues_by_kind = _group_issues(issues)
    issue_images = _select_issue_images(issues_by_kind.values())
    deep_pixels = fit_intensity_range(list(issue_images))
    write_page(
        path,
        "dataset",
        title=title,
        error=error,
        issues_by_kind=issues_by_kind,
        issue_items=[_make_item(root, deep_pixels, *item) for item in issue_images.items()],
        format_file_name=partial(_format_file_name, root),
    )


def _make_item(
    root: Path,
    deep_pixels: DeepPixels,
    image: Path,
    issues: Sequence[DatasetIssue],
    overlays: Sequence[BoxOverlay] = (),
) -> GalleryItem:
    """Return the thumbnail of `image`. The boxes of `issues` are marked over the `overlays`."""
    thumbnail, markers = make_thumbnail(image, deep_pixels), []
    for issue in issues:
        if thumbnail and issue.box:
            size, (low, high) = np.array(thumbnail.view_box[2:]), np.reshape(issue.box, (2, 2))
            sides = np.maximum(high - low, _MIN_MARKER_FRACTION * size.max())
            start = np.minimum((low + high - sides) / 2, size - sides).clip(0)
            markers.append(
                BoxOverlay(np.r_[start, start + sides], "var(--detection)", issue.message)
            )
    if markers:  # class colors could be mistaken for the marker's
        overlays = [overlay._replace(color="var(--ground-truth)") for overlay in overlays]
    messages = [issue.message for issue in issues]
    return GalleryItem(thumbnail, [*overlays, *markers], _format_file_name(root, image), messages)


def _group_issues(issues: Iterable[DatasetIssue]) -> dict[str, list[DatasetIssue]]:
    issues_by_kind = defaultdict(list)
    for issue in issues:
        issues_by_kind[format_issue_kind(issue.kind)].append(issue)
    return issues_by_kind


def _summarize_split(samples: Sequence[Sample]) -> dict[str, int]:
    """Return one row of the table of splits, by column heading."""
    truth = GroundTruth.from_samples(samples)
    return {
        "Images": len(samples),
        "Background images": sum(not len(sample.labels) for sample in samples),
        "Objects": len(truth),
        "Difficult": int(truth.difficult.sum()),
        "Crowd regions": int(truth.crowd.sum()),
    }


def _plot_box_sizes(sides: np.ndarray, small_boxes: SmallBoxes) -> Chart:
    """Plot a histogram of `sides` in input pixels, with four bins per octave."""
    octaves = ceil(log2(max(*small_boxes.size, 2)))
    edges = 2 ** (np.arange(4 * octaves + 1) / 4)
    counts = np.histogram(sides.clip(1, edges[-1]), edges)[0].tolist()
    x_axis = Axis("Square root of area, in input pixels", edges[::4].tolist(), logarithmic=True)
    title = "Box sizes at input size {} \N{MULTIPLICATION SIGN} {}".format(*small_boxes.size)
    chart = Chart(title, x_axis, Axis.from_max("Boxes", max(counts), integer=True))
    for (low, high), count in zip(pairwise(edges), counts, strict=True):
        color = ORANGE if high <= MIN_BOX_SIDE else BLUE
        tooltip = f"{low:.0f} to {high:.0f} pixels: {count:,}"
        chart.add_rectangle((low, high), (0, count), tooltip, color)
    chart.add_vertical_line(MIN_BOX_SIDE, "minimum size")
    return chart


def _plot_objects_per_image(object_counts: np.ndarray) -> Chart:
    bin_width = object_counts.max(initial=0) // 40 + 1
    counts = np.bincount(object_counts // bin_width, minlength=1).tolist()
    x_axis = Axis.from_max("Objects", len(counts) * bin_width, integer=True)
    chart = Chart("Objects per image", x_axis, Axis.from_max("Images", max(counts), integer=True))
    for index, count in enumerate(counts):
        low, high = index * bin_width, (index + 1) * bin_width
        bin_name = f"{low} to {high - 1}" if bin_width > 1 else low
        chart.add_rectangle((low, high), (0, count), f"{bin_name} objects: {count:,}")
    return chart


def _plot_heatmap(title: str, x_title: str, y_title: str, points: np.ndarray) -> Chart:
    """Plot a 2D histogram of (N, 2) `points` in [0, 1]."""
    edges = np.linspace(0, 1, _HEATMAP_BINS + 1)
    bins = (points * _HEATMAP_BINS).astype(int).clip(0, _HEATMAP_BINS - 1)
    flat_bins, counts = np.unique(bins @ (_HEATMAP_BINS, 1), return_counts=True)
    chart = Chart(title, Axis.from_max(x_title, 1), Axis.from_max(y_title, 1))
    for x, y, count in zip(*np.divmod(flat_bins, _HEATMAP_BINS), counts, strict=True):
        opacity = 0.1 + 0.9 * (count / counts.max()) ** 0.5
        chart.add_rectangle(edges[x : x + 2], edges[y : y + 2], f"{count:,}", opacity=opacity)
    return chart


def _select_images(truth: GroundTruth, class_counts: np.ndarray) -> list[int]:
    """Return image indices: one per class, rarest class first, then random ones."""
    shuffled = truth.take(np.random.default_rng(0).permutation(len(truth)))
    labels, rows = np.unique(shuffled.labels, return_index=True)
    stride = ceil(len(labels) / GALLERY_SIZE) or 1
    rows = rows[class_counts[labels].argsort(kind="stable")][::stride]
    indices = shuffled.image_indices[rows].tolist() + shuffled.image_indices[:10_000].tolist()
    return list(dict.fromkeys(indices))[:GALLERY_SIZE]


def _select_issue_images(
    issue_groups: Iterable[list[DatasetIssue]],
) -> dict[Path, list[DatasetIssue]]:
    """Return the issues of the images to show, round-robin over `issue_groups`."""
    issues_by_image = defaultdict(list)
    for issue in chain.from_iterable(zip_longest(*issue_groups)):
        if issue and issue.image:
            issues_by_image[issue.image].append(issue)
    return dict(islice(issues_by_image.items(), GALLERY_SIZE))


def _make_overlays(sample: Sample, classes: Sequence[str]) -> list[BoxOverlay]:
    rows = zip(sample.boxes, sample.labels.tolist(), sample.difficult | sample.crowd, strict=True)
    return [
        BoxOverlay(box, get_css_color(label), classes[label], dashed) for box, label, dashed in rows
    ]


def _format_file_name(root: Path, path: Path) -> str:
    return str(path.relative_to(root) if root in path.parents else path.name)
