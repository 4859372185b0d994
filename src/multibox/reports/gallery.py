"""Gallery items: embedded JPEG thumbnails, with boxes that the templates overlay as SVG."""

from base64 import b64encode
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from multibox.boxes.ops import rank_within_groups
from multibox.evaluation.error_analysis import Errors
from multibox.evaluation.records import Cause, DetectionError
from multibox.evaluation.summary import Evaluation
from multibox.evaluation.tables import BoxTable, DetectionTable
from multibox.images.bit_depth import DeepPixels
from multibox.images.decode import read_header, read_image
from multibox.utils.errors import MultiboxError
from multibox.utils.parallel import map_ordered
from multibox.utils.system import get_cpu_count

GALLERY_SIZE = 12  # items that a gallery shows at first

_MAX_THUMBNAIL_SIDE = 400  # pixels
_ASPECT_RATIO = np.array([4, 3])  # of `.thumbnail` in style.css
_MAX_TABLE_ROWS = 5000  # per kind of error; a browser is slow to lay out more
_CAUSE_TEMPLATES: dict[Cause, str] = {
    "misclassified": "Misclassified as {error.other_label}",
    "localization": "Localization error: IoU {error.iou:.2f}",
    "duplicate": "Duplicate detection",
    "other_class": "Overlaps an object of another class: {error.other_label}",
    "background": "No labeled object",
    "below_threshold": "Below the threshold: score {error.score:.2f}",
    "neighbor": "Detection matched to a neighboring object",
    "not_detected": "Not detected",
}


class BoxOverlay(NamedTuple):
    box: np.ndarray  # in pixels of the full image
    color: str
    tooltip: str
    dashed: bool = False


class Thumbnail(NamedTuple):
    data_url: str
    view_box: list[float]  # x, y, width and height of the region shown


class GalleryItem(NamedTuple):
    thumbnail: Thumbnail | None  # None if the image is unreadable
    overlays: Sequence[BoxOverlay]
    file_name: str
    messages: Sequence[str]  # if there are none, the caption is `legend`
    heading: str = ""

    @property
    def legend(self) -> list[tuple[tuple[str, str], int]]:
        """((color, name), box count) of each class, by descending count."""
        return Counter((overlay.color, overlay.tooltip) for overlay in self.overlays).most_common()


def make_thumbnail(
    path: Path, deep_pixels: DeepPixels, focus_box: np.ndarray | None = None
) -> Thumbnail | None:
    """Encode the whole image, or a window of twice the size of `focus_box` around that box."""
    try:
        size = read_header(path).size
        origin, extent = np.zeros(2), np.array(size)
        if focus_box is not None:
            unit = max((2 * (focus_box[2:] - focus_box[:2]) / _ASPECT_RATIO).max(), 32)
            extent = np.minimum(unit * _ASPECT_RATIO, size)
            origin = ((focus_box[:2] + focus_box[2:] - extent) / 2).clip(0, size - extent)
        scale = min(_MAX_THUMBNAIL_SIDE / extent.max(), 1)
        min_size = ceil(size[0] * scale), ceil(size[1] * scale)
        pixels = read_image(path, min_size, deep_pixels).pixels
    except MultiboxError:
        return None
    decode_scale = np.divide(pixels.shape[1::-1], size)  # below 1 if the decoder downsampled
    start = (origin * decode_scale).astype(int)
    end = np.ceil((origin + extent) * decode_scale).astype(int)
    crop = pixels[start[1] : end[1], start[0] : end[0]]
    output_size = np.ceil(extent * scale).astype(int).tolist()
    resized = cv2.resize(crop, output_size, interpolation=cv2.INTER_AREA)
    jpeg = cv2.imencode(".jpg", resized[..., ::-1], (cv2.IMWRITE_JPEG_QUALITY, 80))[1]  # takes BGR
    view_box = (np.array([start, crop.shape[1::-1]]) / decode_scale).round(1).ravel().tolist()
    return Thumbnail(f"data:image/jpeg;base64,{b64encode(jpeg.tobytes()).decode()}", view_box)


class ErrorSection(NamedTuple):
    """The false negatives or the false positives of a report."""

    error_count: int
    cause_counts: list[tuple[Cause, int]]  # most frequent first
    items: list[GalleryItem]
    rows: list[tuple[str, DetectionError, str]]  # file name, error and description of its cause


@dataclass(frozen=True)
class ErrorGallery:
    """Lists the errors of `evaluation`, with thumbnails of the worst."""

    evaluation: Evaluation
    deep_pixels: DeepPixels
    max_thumbnails: int  # per section

    def render_sections(self) -> dict[str, ErrorSection]:
        scores, analysis, _ = self.evaluation
        truth, detections = analysis.truth, analysis.detections
        fn_count = len(analysis.false_negatives.rows)
        return {
            "false negatives": self._render_section(
                scores.errors[:fn_count], analysis.false_negatives, truth, detections
            ),
            "false positives": self._render_section(
                scores.errors[fn_count:], analysis.false_positives, detections, truth
            ),
        }

    def _render_section(
        self, records: list[DetectionError], errors: Errors, table: BoxTable, other_table: BoxTable
    ) -> ErrorSection:
        def render_item(index: int) -> GalleryItem:
            row, other_row = errors.rows[index], errors.other_rows[index]
            path = self.evaluation.analysis.samples[table.image_indices[row]].path
            overlays = [overlay := self._make_overlay(table, row)]
            if other_row >= 0:
                overlays.insert(0, self._make_overlay(other_table, other_row)._replace(dashed=True))
            thumbnail = make_thumbnail(path, self.deep_pixels, overlay.box)
            cause = _describe_cause(records[index])
            return GalleryItem(thumbnail, overlays, path.name, [cause], heading=overlay.tooltip)

        indices = _order_diversely(table.take(errors.rows))[: self.max_thumbnails]
        return ErrorSection(
            error_count=len(records),
            cause_counts=Counter(error.cause for error in records).most_common(),
            items=list(map_ordered(render_item, indices, get_cpu_count())),
            rows=[
                (Path(error.image).name, error, _describe_cause(error))
                for error in records[:_MAX_TABLE_ROWS]
            ],
        )

    def _make_overlay(self, table: BoxTable, row: int) -> BoxOverlay:
        box, name = table.boxes[row], self.evaluation.analysis.classes[table.labels[row]]
        if isinstance(table, DetectionTable):
            # Without the left-to-right mark, the score joins a name that ends in Arabic or Hebrew.
            separator = " " if name.isascii() else "\N{LEFT-TO-RIGHT MARK} "
            return BoxOverlay(box, "var(--detection)", f"{name}{separator}{table.scores[row]:.2f}")
        return BoxOverlay(box, "var(--ground-truth)", name)


def _describe_cause(error: DetectionError) -> str:
    if (error.kind, error.cause) == ("false_positive", "misclassified"):
        return f"Labeled as {error.other_label}"
    return _CAUSE_TEMPLATES[error.cause].format(error=error)


def _order_diversely(ranked: BoxTable) -> list[int]:
    """Order the rows round-robin over the classes, with the first of each (image, class) first."""
    image_ranks = rank_within_groups(ranked.group_ids)
    class_ranks = rank_within_groups(image_ranks << 20 | ranked.labels)
    return np.lexsort((class_ranks, image_ranks)).tolist()
