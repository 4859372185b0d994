"""A cache of decoded training images, downscaled to the largest size that augmentation needs."""

import mmap
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np

from multibox.boxes.ops import Size
from multibox.data.dataset import Sample
from multibox.images.bit_depth import DeepPixels
from multibox.images.decode import fit_intensity_range, read_image
from multibox.images.transforms import resize_image
from multibox.training.data.augmentation import Augmentation, LabeledImage
from multibox.training.data.targets import CROWD

_MAX_FREE_DISK_FRACTION = 0.5
_WARM_FRACTION = 0.8


class ImageCache:
    """Stores images at up to `max_scale` times their resized size, in memory shared with workers.

    If they exceed `max_bytes`, they go to a temporary file in `overflow_directory`. Without one,
    nothing is cached, because a partial cache of shuffled images would rarely be hit.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        size: Size,
        max_bytes: float,
        intensity_range: DeepPixels | None = None,
        *,
        max_scale: float = Augmentation.cache_scale,
        overflow_directory: Path | None = None,
        resized_sizes: Sequence[Size] | None = None,
    ) -> None:
        """`resized_sizes` is the size of each image in prediction. By default, it fills `size`."""
        resized_sizes = resized_sizes or [size] * len(samples)
        self._extents = np.divide(resized_sizes, size)
        self.samples = samples
        self._intensity_range = intensity_range or fit_intensity_range(samples)
        max_size = np.rint(np.multiply(resized_sizes, max_scale)).astype(np.int64)
        self._sizes = np.minimum([sample.size for sample in samples], max_size)
        self._end_offsets = np.cumsum(3 * self._sizes.prod(1))
        length = len(samples) + int(self._end_offsets[-1])  # a flag byte per image, then pixels
        fits_in_memory = length <= max_bytes
        buffer = mmap.mmap(-1, length) if fits_in_memory else _map_file(length, overflow_directory)
        self._is_enabled = buffer is not None
        if buffer is not None:
            self._filled, self._pixels = np.split(np.frombuffer(buffer, np.uint8), [len(samples)])

    def __getitem__(self, index: int) -> LabeledImage:
        sample = self.samples[index]
        pixels = self._get_cached_image(index) if self._is_enabled else self._decode_image(index)
        regions = sample.get_unannotated_boxes()
        labels = np.concatenate([sample.labels[~sample.crowd], np.full(len(regions), CROWD)])
        boxes = np.concatenate([sample.boxes[~sample.crowd], regions]) / (sample.size * 2)
        return LabeledImage(pixels, boxes, labels, tuple(self._extents[index]))

    def is_warm(self) -> bool:
        """Return whether most images are already cached."""
        return self._is_enabled and float(self._filled.mean()) >= _WARM_FRACTION

    def _get_cached_image(self, index: int) -> np.ndarray:
        (width, height), end = self._sizes[index], self._end_offsets[index]
        slot = self._pixels[end - 3 * width * height : end].reshape(height, width, 3)
        if not self._filled[index]:
            slot[:] = self._decode_image(index)
            self._filled[index] = True
        return slot

    def _decode_image(self, index: int) -> np.ndarray:
        width, height = self._sizes[index].tolist()
        pixels = read_image(self.samples[index].path, (width, height), self._intensity_range).pixels
        if pixels.shape[:2] == (height, width):
            return pixels
        return resize_image(pixels, (width, height))


def _map_file(length: int, directory: Path | None) -> mmap.mmap | None:
    """Map a zero-filled temporary file in `directory`, or return `None` if there is no space."""
    if directory is None or length > _MAX_FREE_DISK_FRACTION * shutil.disk_usage(directory).free:
        return None
    try:
        with TemporaryFile(dir=directory) as file:
            file.truncate(length)
            if hasattr(os, "posix_fallocate"):  # otherwise a full disk would later raise SIGBUS
                os.posix_fallocate(file.fileno(), 0, length)
            return mmap.mmap(file.fileno(), length)
    except OSError:
        return None
