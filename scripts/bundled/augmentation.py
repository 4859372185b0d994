"""Mosaic, zoom, aspect-ratio and color augmentation of whole batches on the training device."""

from math import log
from typing import NamedTuple

import cv2
import numpy as np
import torch
from image_bank import ImageBank
from shards import IMAGE_SIZE, MAX_BOXES, Source, decode_jpeg
from torch import Tensor
from torch.nn import functional as F

from multibox.images.transforms import PAD_VALUE
from multibox.importing.labels import VOC_CLASSES

VOC_CLASS_COUNT = len(VOC_CLASSES)  # they come first
VOC_FRACTION, BACKGROUND_FRACTION = 0.19, 0.05  # of a batch; the rest is COCO
MIN_VISIBLE_FRACTION = 0.25  # of a box's area, for it to keep its label


class Batch(NamedTuple):
    pixels: Tensor  # (N, S, S, 3) RGB uint8
    boxes: Tensor  # (N, MAX_BOXES, 4) x0, y0, x1, y1 in pixels; padding has zero area
    labels: Tensor  # (N, MAX_BOXES)
    sources: Tensor  # (N,) values of `Source`


class Layout(NamedTuple):
    """Where each of a mosaic's four images lies. A plain image has three empty tiles."""

    center: Tensor  # (N, 2) the point at which the tiles meet
    tiles: Tensor  # (N, 4, 4) x0, y0, x1, y1
    origin: Tensor  # (N, 4, 2) the position of the image's top left corner
    size: Tensor  # (N, 4, 2) its width and height; a negative width mirrors it


def sample_batch(
    bank: ImageBank, batch_size: int, input_size: int, mosaic_probability: float
) -> Batch:
    """Draw and augment a batch. The four tiles of a mosaic have one source."""
    counts = {
        Source.VOC: round(VOC_FRACTION * batch_size),
        Source.BACKGROUND: max(1, round(BACKGROUND_FRACTION * batch_size)),
    }
    counts[Source.COCO] = batch_size - sum(counts.values())
    indices = torch.cat([bank.sample_indices(s, (count, 4)) for s, count in counts.items()])
    layout = sample_layout(bank.aspect_ratios[indices], input_size, mosaic_probability)
    color_transform = sample_color_transform(batch_size, bank.device)
    if bank.is_decoded:
        pixels = render_pixels(bank.get_pixels(indices), layout, color_transform, input_size)
        pixels = sharpen_images(pixels, torch.rand(batch_size, 1, 1, 1, device=bank.device))
    else:
        jpegs = [[bank.jpegs[index] for index in row] for row in indices.tolist()]
        pixels = render_jpegs(jpegs, layout, color_transform, input_size)
    boxes, labels = transform_boxes(bank.boxes[indices], bank.labels[indices], layout)
    return Batch(pixels, boxes, labels, bank.sources[indices[:, 0]])


def sample_log_uniform(like: Tensor, low: float, high: float) -> Tensor:
    return torch.empty_like(like).uniform_(log(low), log(high)).exp()


def sample_layout(aspect_ratios: Tensor, input_size: int, mosaic_probability: float) -> Layout:
    """`aspect_ratios` (N, 4) are those of the original images."""
    ratios, count, device = aspect_ratios[..., None], len(aspect_ratios), aspect_ratios.device
    is_mosaic = torch.rand(count, 1, device=device) < mosaic_probability
    center = ((torch.rand(count, 2, device=device) * 0.5 + 0.25) * input_size).round()
    center = torch.where(is_mosaic, center, input_size)
    tile_index = torch.arange(4, device=device)
    is_past_center = torch.stack([tile_index % 2, tile_index // 2], 1).bool()  # (4, 2)
    low = torch.where(is_past_center, center[:, None], 0)
    high = torch.where(is_past_center, input_size, center[:, None])

    zoom = sample_log_uniform(ratios, 0.75, 1.45)
    zoom = torch.where(torch.rand_like(ratios) < 0.04, sample_log_uniform(ratios, 1.5, 4), zoom)
    zoom = torch.where(is_mosaic[..., None], sample_log_uniform(ratios, 0.45, 1.2), zoom)
    # From stretched to a square to the true shape, and beyond both, to suit any preprocessing.
    ratios = ratios ** torch.rand_like(ratios) * sample_log_uniform(ratios, 1 / 1.5, 1.5)
    is_elongated = torch.rand_like(ratios) < 0.12  # as if seen from above, or from the side
    ratios = torch.where(is_elongated, sample_log_uniform(ratios, 1 / 3, 3), ratios)
    size = input_size * zoom * torch.cat([ratios.sqrt(), ratios.rsqrt()], -1)
    origin = low + torch.rand_like(size) * (high - low - size)
    is_flipped = (torch.rand_like(ratios) < 0.5) & (tile_index[:2] == 0)  # the x axis only
    origin, size = origin + size * is_flipped, torch.where(is_flipped, -size, size)
    return Layout(center, torch.cat([low, high], -1), origin, size)


def sample_color_transform(count: int, device: torch.device) -> Tensor:
    """Return (N, 3, 4) affine maps of RGB: saturation, white balance, contrast and brightness."""
    scalars = torch.empty(count, 1, 1, device=device)
    saturation = sample_log_uniform(scalars, 0.55, 1.6) * (torch.rand_like(scalars) > 0.04)
    matrix = saturation * torch.eye(3, device=device) + (1 - saturation) / 3
    matrix = matrix * sample_log_uniform(scalars.repeat(1, 3, 1), 0.93, 1.07)
    contrast = sample_log_uniform(scalars, 0.7, 1.35)
    offset = (PAD_VALUE * (1 - contrast)).expand(-1, 3, -1)
    return torch.cat([matrix * contrast, offset], -1) * sample_log_uniform(scalars, 0.65, 1.35)


@torch.compile(dynamic=False)
def render_pixels(pixels: Tensor, layout: Layout, color_transform: Tensor, size: int) -> Tensor:
    """Sample (N, 4, H, W, 3) into mosaics (N, size, size, 3), in one compiled GPU kernel."""
    image = torch.arange(len(pixels), device=pixels.device)[:, None, None]
    steps = torch.arange(size, device=pixels.device) + 0.5
    x, y = steps[None, None, :], steps[None, :, None]
    center = layout.center[..., None, None]
    tile = (x >= center[:, 0]).long() + 2 * (y >= center[:, 1]).long()
    u = (x - layout.origin[image, tile, 0]) / layout.size[image, tile, 0]
    v = (y - layout.origin[image, tile, 1]) / layout.size[image, tile, 1]
    is_inside = (u >= 0) & (u <= 1) & (v >= 0) & (v <= 1)
    u, v = ((axis * IMAGE_SIZE - 0.5).clamp(0, IMAGE_SIZE - 1.001) for axis in (u, v))
    column, row = u.long(), v.long()
    du, dv = u - column, v - row
    planes = []
    for channel in range(3):
        top, bottom = (
            pixels[image, tile, row + step, column, channel] * (1 - du)
            + pixels[image, tile, row + step, column + 1, channel] * du
            for step in (0, 1)
        )
        planes.append(torch.where(is_inside, top * (1 - dv) + bottom * dv, PAD_VALUE))
    matrix = color_transform[..., None, None]
    mixed = [sum(matrix[:, i, j] * planes[j] for j in range(3)) + matrix[:, i, 3] for i in range(3)]
    return torch.stack(mixed, -1).clamp(0, 255).round().to(torch.uint8)


@torch.compile(dynamic=False)
def sharpen_images(pixels: Tensor, draws: Tensor) -> Tensor:
    """Apply an unsharp mask to (N, H, W, 3), with a strength from `draws` in [0, 1).

    The stored images are smooth, whereas prediction shrinks an image without antialiasing.
    """
    values = pixels.float()
    blurred = F.avg_pool2d(values.permute(0, 3, 1, 2), 3, 1, 1, count_include_pad=False)
    strength = (2.5 * draws - 0.8).clamp(min=0)  # a third of the images are unchanged
    values = values + strength * (values - blurred.permute(0, 2, 3, 1))
    return values.clamp(0, 255).round().to(torch.uint8)


def render_jpegs(
    jpegs: list[list[np.ndarray]], layout: Layout, color_transform: Tensor, size: int
) -> Tensor:
    """As `render_pixels`, with OpenCV, which is faster on a CPU. Empty tiles are not decoded."""
    mosaics = np.empty((len(jpegs), size, size, 3), np.uint8)
    tiles, origins, sizes = layout.tiles.int().tolist(), layout.origin.numpy(), layout.size.numpy()
    for index, mosaic in enumerate(mosaics):
        for tile_index, (left, top, right, bottom) in enumerate(tiles[index]):
            if left < right and top < bottom:
                pixels = decode_jpeg(jpegs[index][tile_index])
                scale = sizes[index, tile_index] / pixels.shape[1::-1]
                # OpenCV's integer coordinates are pixel centers.
                offset = origins[index, tile_index] - (left, top) + (scale - 1) / 2
                mosaic[top:bottom, left:right] = cv2.warpAffine(
                    pixels,
                    np.column_stack([np.diag(scale), offset]),
                    (right - left, bottom - top),
                    borderValue=(PAD_VALUE,) * 3,
                )
        cv2.transform(mosaic, color_transform[index].numpy(), mosaic)
    return torch.from_numpy(mosaics)


def transform_boxes(boxes: Tensor, labels: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """Map (N, 4, MAX_BOXES) boxes into the mosaic, and keep the `MAX_BOXES` largest."""
    origin, size, tiles = (part[:, :, None] for part in (layout.origin, layout.size, layout.tiles))
    first, second = (origin + corner * size for corner in boxes.split(2, -1))
    low, high = torch.minimum(first, second), torch.maximum(first, second)
    full_area = (high - low).prod(-1)
    low, high = torch.maximum(low, tiles[..., :2]), torch.minimum(high, tiles[..., 2:])
    sides = (high - low).clamp(min=0)
    area = sides.prod(-1)
    is_visible = (area > MIN_VISIBLE_FRACTION * full_area) & (sides.amin(-1) > 2) & (area > 16)
    kept_area, index = (area * is_visible).flatten(1).topk(MAX_BOXES)
    boxes = torch.cat([low, high], -1).flatten(1, 2).gather(1, index[..., None].expand(-1, -1, 4))
    return boxes * (kept_area > 0)[..., None], labels.flatten(1).gather(1, index).clamp(min=0)
