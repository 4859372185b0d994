"""Tiled inference on large images.

Tiles overlap by 50%, so any object up to half the tile size is fully inside one tile. Each further
level doubles the tile size, until one tile covers the image. Boxes that are truncated by a tile
border are discarded, so none needs to be stitched.
"""

from collections.abc import Iterator, Sequence
from math import ceil, inf, prod, sqrt
from typing import NamedTuple

import numpy as np

from multibox.boxes.ops import Size
from multibox.detections import Detections
from multibox.inference.postprocess import Candidates, apply_nms
from multibox.models.config import ModelCard, Suppression
from multibox.utils.errors import MultiboxError

# The default tile is as wide as the training images, within these multiples of the input width.
TILE_SCALE_RANGE = (0.5, 2)
MAX_OVERLAP = 0.5
OBJECT_LENGTH_MARGIN = 1.5  # allows for objects that are closer than those in training
BORDER_MARGIN = 0.02  # a box within this fraction of an inner tile border counts as truncated
MIN_BOX_FRACTION = 0.2  # relative to the tile; smaller boxes are taken from the finer levels


class Tile(NamedTuple):
    x: int
    y: int
    width: int
    height: int
    min_box_fraction: float

    def crop(self, pixels: np.ndarray) -> np.ndarray:
        return pixels[self.y : self.y + self.height, self.x : self.x + self.width]


def get_min_tile_size(card: ModelCard, tile: bool | int) -> Size:
    """Return the finest tile size, with the input's aspect ratio. An int `tile` is its width."""
    width, height = card.size
    scale = tile / width
    if tile is True:
        scale = np.clip((card.picture_width or inf) / width, *TILE_SCALE_RANGE).item()
    if scale < 0.25:
        raise MultiboxError(f"The tile size must be at least {ceil(width / 4)} pixels, not {tile}.")
    return round(width * scale), round(height * scale)


def get_max_object_length(card: ModelCard) -> float:
    """Return the length in input pixels of the longest object that a tile must contain."""
    if card.training_scale and card.training_scale.large_object_length:
        return (
            OBJECT_LENGTH_MARGIN * card.training_scale.large_object_length * sqrt(prod(card.size))
        )
    return inf


def generate_tiles(
    image_size: Size, min_tile_size: Size, max_object_length: float = inf
) -> Iterator[Tile]:
    """Yield the tiles of every level, finest first.

    If no object is longer than `max_object_length`, one level with less overlap may be enough.
    """
    min_side = min(min_tile_size)
    required_overlap = max_object_length / min_side + 2 * BORDER_MARGIN
    scale, overlap = 1, min(required_overlap, MAX_OVERLAP)
    while True:
        width = min(min_tile_size[0] * scale, image_size[0])
        height = min(min_tile_size[1] * scale, image_size[1])
        for y in _compute_offsets(image_size[1], height, overlap):
            for x in _compute_offsets(image_size[0], width, overlap):
                yield Tile(x, y, width, height, MIN_BOX_FRACTION if scale > 1 else 0.0)
        if (width, height) == image_size or required_overlap <= MAX_OVERLAP:
            return
        scale *= 2


def merge_tile_detections(
    tiles: Sequence[Tile], results: Sequence[Detections], image_size: Size, nms_config: Suppression
) -> Detections:
    """Translate the `results` of `tiles` to image coordinates, and merge them with NMS."""
    columns = []
    for tile, result in zip(tiles, results, strict=True):
        valid = result[_compute_keep_mask(tile, result.boxes, image_size)]
        offset = np.array([tile.x, tile.y, tile.x, tile.y], np.float32)
        columns.append((valid.boxes + offset, valid.scores, valid.labels))
    boxes, scores, labels = map(np.concatenate, zip(*columns, strict=True))
    candidates = Candidates(boxes, scores, labels, np.zeros_like(labels))
    merged = apply_nms(candidates.sort_by_score(), nms_config)
    return Detections(merged.boxes, merged.scores, merged.labels, results[0].classes, image_size)


def _compute_offsets(image_length: int, tile_length: int, overlap: float) -> list[int]:
    tile_count = ceil((image_length - tile_length) / ((1 - overlap) * tile_length)) + 1
    return np.linspace(0, image_length - tile_length, tile_count).round().astype(int).tolist()


def _compute_keep_mask(tile: Tile, boxes: np.ndarray, image_size: Size) -> np.ndarray:
    """Return an (N,) mask of the boxes that are neither truncated nor too small for `tile`."""
    origin, extent = np.array([tile.x, tile.y]), np.array([tile.width, tile.height])
    top_left, bottom_right = boxes[:, :2] / extent, boxes[:, 2:] / extent
    is_truncated = (top_left < BORDER_MARGIN) & (origin > 0)
    is_truncated |= (bottom_right > 1 - BORDER_MARGIN) & (origin + extent < image_size)
    return ~is_truncated.any(1) & ((bottom_right - top_left).max(1) >= tile.min_box_fraction)
