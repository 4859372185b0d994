"""All training images and labels, held in the memory of the training device."""

import logging
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path

import cv2
import numpy as np
import torch
from shards import IMAGE_SIZE, MAX_BOXES, Source, decode_jpeg, read_shard
from torch import Tensor

logger = logging.getLogger(__name__)

BACKGROUND_COUNT = 4096  # the first rows are a ring buffer of mined backgrounds


class ImageBank:
    """Reads shards in the background, so that training can start after the first.

    A GPU holds every image decoded, at 300 kB each. A CPU holds the JPEGs and decodes on demand.
    """

    def __init__(self, directory: Path, shard_sizes: dict[str, int], device: torch.device) -> None:
        capacity = BACKGROUND_COUNT + sum(shard_sizes.values())
        self.device, self.is_decoded = device, device.type != "cpu"
        self.jpegs = [np.empty(0, np.uint8)] * BACKGROUND_COUNT
        self._background_rows = cycle(range(BACKGROUND_COUNT))
        shape = capacity * self.is_decoded, IMAGE_SIZE, IMAGE_SIZE, 3
        self._pixels = torch.empty(shape, dtype=torch.uint8, device=device)
        self.boxes = torch.zeros(capacity, MAX_BOXES, 4, device=device)
        self.labels = torch.full((capacity, MAX_BOXES), -1, device=device)
        self.aspect_ratios = torch.ones(capacity, device=device)
        self.weights = torch.zeros(capacity, device=device)
        self.sources = torch.full((capacity,), -1, device=device)
        self._cumulative_weights: dict[Source, Tensor] = {}
        reader = ThreadPoolExecutor(2)
        self._pending = deque(reader.submit(self._read, directory / s) for s in shard_sizes)
        self._append_shard(*self._pending.popleft().result())

    def load_ready_shards(self) -> None:
        while self._pending and self._pending[0].done():
            self._append_shard(*self._pending.popleft().result())

    def add_backgrounds(self, jpegs: list[np.ndarray], pixels: Tensor) -> None:
        """Replace the oldest backgrounds. `pixels` are the decoded `jpegs`."""
        rows = list(islice(self._background_rows, len(jpegs)))
        for row, jpeg in zip(rows, jpegs, strict=True):
            self.jpegs[row] = jpeg
        if self.is_decoded:
            self._pixels[rows] = pixels
        self.sources[rows], self.weights[rows] = Source.BACKGROUND.value, 1
        self._update_weights(Source.BACKGROUND)

    def get_pixels(self, indices: Tensor) -> Tensor:
        """(...) -> (..., IMAGE_SIZE, IMAGE_SIZE, 3) RGB uint8."""
        if self.is_decoded:
            return self._pixels[indices]
        pixels = decode_images([self.jpegs[index] for index in indices.flatten()])
        return torch.from_numpy(pixels).unflatten(0, indices.shape)

    def find_indices(self, source: Source) -> Tensor:
        return (self.sources == source).nonzero()[:, 0]

    def sample_indices(self, source: Source, shape: tuple[int, ...]) -> Tensor:
        """Draw images of `source` by weight. COCO stands in until the source has been loaded."""
        cumulative = self._cumulative_weights.get(source, self._cumulative_weights[Source.COCO])
        draws = torch.rand(shape, dtype=torch.float64, device=self.device) * cumulative[-1]
        return torch.searchsorted(cumulative, draws, right=True)

    def _read(self, path: Path) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
        while not path.exists():  # training may overlap a slow copy of the shards to this machine
            time.sleep(0.2)
        jpegs, arrays = read_shard(path)
        return jpegs, arrays | ({"_pixels": decode_images(jpegs)} if self.is_decoded else {})

    def _append_shard(self, jpegs: list[np.ndarray], arrays: dict[str, np.ndarray]) -> None:
        rows = slice(len(self.jpegs), len(self.jpegs) + len(jpegs))
        self.jpegs += jpegs
        for name, values in arrays.items():
            getattr(self, name)[rows] = torch.from_numpy(values)
        for source in map(Source, np.unique(arrays["sources"])):
            self._update_weights(source)
        logger.debug("Loaded %d of %d images", len(self.jpegs), len(self.sources))

    def _update_weights(self, source: Source) -> None:
        weights = self.weights.double() * (self.sources == source)
        self._cumulative_weights[source] = weights.cumsum(0)


def decode_images(jpegs: list[np.ndarray]) -> np.ndarray:
    """Return (N, IMAGE_SIZE, IMAGE_SIZE, 3) RGB uint8."""
    pixels = np.empty((len(jpegs), IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)

    def decode_into(jpeg: np.ndarray, output: np.ndarray) -> None:
        cv2.resize(decode_jpeg(jpeg), output.shape[:2], output, interpolation=cv2.INTER_CUBIC)

    with ThreadPoolExecutor() as pool:
        list(pool.map(decode_into, jpegs, pixels))
    return pixels
