"""Detection of duplicate images by file content, and of similar images by thumbnail."""

import os
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from multibox.data.dataset import Dataset, Sample
from multibox.data.thumbnails import THUMBNAIL_SIDE, cache_thumbnails, downscale_to_gray
from multibox.images.decode import read_image
from multibox.utils.errors import MultiboxError
from multibox.utils.files import compute_sha256

_PIXEL_COUNT = THUMBNAIL_SIDE**2
_HASH_TABLE_COUNT, _MIRROR_HASH_TABLE_COUNT, _HASH_BITS = 8, 4, 32
_HASH_FREQUENCY_COUNT = 8  # per axis: the lowest DCT frequencies, for the mirror-invariant hash
# Allowed difference in mean color: an exposure factor, then a residual in levels out of 255.
_MAX_GAIN, _MAX_COLOR_SHIFT = 1.25, 3
_MIN_COPY_CORRELATION = 0.98
# Copies are confirmed at this side, where no pixel may differ by more levels than the limit.
_DETAIL_SIDE, _MAX_DETAIL_DIFFERENCE = 48, 20

Flip = tuple[bool, bool]  # whether x and y are mirrored
NO_FLIP: Flip = (False, False)
_FLIPS = (NO_FLIP, (True, False), (False, True), (True, True))


class Match(NamedTuple):
    """The indices of two images that are similar once the second is mirrored by `flip`."""

    first: int
    second: int
    flip: Flip


def assign_content_ids(
    samples: Sequence[Sample], queries: Container[Sample] | None = None
) -> list[int]:
    """Return an id for each sample. Equal ids mean byte-identical files.

    With `queries`, only duplicates of those samples are detected, which reads far less data.
    """
    groups = [list(range(len(samples)))]
    # In order of increasing cost. Each key is computed only for files that match so far.
    key_functions: list[Callable[[Sample], Hashable]] = [
        lambda sample: sample.size,
        lambda sample: sample.path.stat().st_size,
        _hash_middle_block,
        lambda sample: compute_sha256(sample.path),
    ]
    for compute_key in key_functions:
        buckets = defaultdict(list)
        for group_index, group in enumerate(groups):
            for index in group:
                buckets[group_index, compute_key(samples[index])].append(index)
        groups = [
            group
            for group in buckets.values()
            if len(group) > 1 and (queries is None or any(samples[i] in queries for i in group))
        ]
    content_ids = {index: group[0] for group in groups for index in group}
    return [content_ids.get(index, index) for index in range(len(samples))]


class ThumbnailIndex:
    """Similarity search over the thumbnails of `samples`, which are computed if not cached."""

    def __init__(self, dataset: Dataset, samples: Sequence[Sample]) -> None:
        cache_thumbnails(dataset, samples)
        placeholder = bytes(_PIXEL_COUNT + 3)  # for unreadable images
        data = b"".join(dataset.thumbnails.get(sample, placeholder) for sample in samples)
        values = np.frombuffer(data, np.uint8).reshape(-1, len(placeholder))
        self._samples, self._details = samples, dict[int, np.ndarray | None]()
        self._colors = values[:, _PIXEL_COUNT:].astype(np.float32) + 1  # (N, 3), nonzero
        # (N, pixels), normalized so that dot products are correlations; zero for uniform images.
        self._vectors = vectors = values[:, :_PIXEL_COUNT].astype(np.float32)
        vectors -= vectors.mean(1, keepdims=True)
        vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors)).clip(min=1e-6)[:, None]

    def find_similar_pairs(self, min_correlation: float) -> set[tuple[int, int]]:
        """Return index pairs of similar images, without an all-pairs comparison."""
        orders = _sort_by_hash(self._vectors, _HASH_TABLE_COUNT)
        return {pair for o in orders for pair in self.find_adjacent_pairs(o, min_correlation)}

    def find_adjacent_pairs(
        self, order: np.ndarray, min_correlation: float
    ) -> Iterator[tuple[int, int]]:
        """Yield the consecutive indices in `order` that match in mean color and correlation."""
        return self._filter_pairs(self._pair_by_color(order), min_correlation, NO_FLIP)

    def find_possible_copies(self) -> set[Match]:
        """Return the images whose thumbnails are nearly equal, mirrored or not."""
        # Mirroring changes only the signs of DCT coefficients, so their magnitudes are hashed.
        basis = cv2.dct(np.eye(THUMBNAIL_SIDE, dtype=np.float32), flags=cv2.DCT_ROWS)
        basis = basis[:, :_HASH_FREQUENCY_COUNT]  # (pixels along one axis, frequencies)
        magnitudes = abs(self._vectors @ np.kron(basis, basis))
        matches = set[Match]()
        for order in _sort_by_hash(magnitudes, _MIRROR_HASH_TABLE_COUNT):
            pairs = self._pair_by_color(order)
            for flip in _FLIPS:
                similar = self._filter_pairs(pairs, _MIN_COPY_CORRELATION, flip)
                matches.update(Match(min(pair), max(pair), flip) for pair in similar)
        return matches

    def is_copy(self, match: Match) -> bool:
        """Return whether `match` is one image that was re-encoded, resized or mirrored.

        This decodes both again, to separate images that differ only in a small object.
        """
        first, second = self._read_details(match.first), self._read_details(match.second)
        if first is None or second is None:
            return False
        return bool(abs(first - _flip_images(second, match.flip)).max() <= _MAX_DETAIL_DIFFERENCE)

    def _pair_by_color(self, order: np.ndarray) -> np.ndarray:
        """Return the (M, 2) consecutive indices in `order` that have the same mean color."""
        colors = self._colors[order]
        brightness = colors.sum(1)
        gain = (brightness[:-1] / brightness[1:]).clip(1 / _MAX_GAIN, _MAX_GAIN)
        is_same = (abs(colors[:-1] - gain[:, None] * colors[1:]) <= _MAX_COLOR_SHIFT).all(1)
        return np.stack([order[:-1][is_same], order[1:][is_same]], 1)

    def _filter_pairs(
        self, pairs: np.ndarray, min_correlation: float, flip: Flip
    ) -> Iterator[tuple[int, int]]:
        images = self._vectors.reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE)
        for start in range(0, len(pairs), 1024):  # in chunks, to bound memory
            a, b = pairs[start : start + 1024].T
            correlations = np.einsum("nij,nij->n", images[a], _flip_images(images[b], flip))
            is_similar = correlations >= min_correlation
            yield from zip(a[is_similar].tolist(), b[is_similar].tolist(), strict=True)

    def _read_details(self, index: int) -> np.ndarray | None:
        """Return a larger thumbnail as int16, or None if the image is unreadable."""
        if index not in self._details:
            try:
                image = read_image(self._samples[index].path, (4 * _DETAIL_SIDE, 4 * _DETAIL_SIDE))
                self._details[index] = downscale_to_gray(image, _DETAIL_SIDE).astype(np.int16)
            except MultiboxError:
                self._details[index] = None
        return self._details[index]


class DisjointSets:
    """Union-find over indices. The root of each set is its lowest index."""

    def __init__(self, count: int) -> None:
        self._parents = list(range(count))

    def find(self, index: int) -> int:
        parents = self._parents
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    def union(self, a: int, b: int) -> None:
        low, high = sorted((self.find(a), self.find(b)))
        self._parents[high] = low

    def union_by_key(self, items: Iterable[tuple[int, Hashable]]) -> None:
        """Merge the indices that have equal keys, given (index, key) `items`."""
        first_indices: dict[Hashable, int] = {}
        for index, key in items:
            self.union(index, first_indices.setdefault(key, index))

    def list_roots(self) -> list[int]:
        return list(map(self.find, range(len(self._parents))))


def _sort_by_hash(features: np.ndarray, table_count: int) -> Iterator[np.ndarray]:
    """Yield orders of the (N, D) `features` in which similar rows tend to be adjacent.

    Each sorts by the signs of random projections: locality-sensitive hashing (Charikar, 2002).
    """
    rng = np.random.default_rng(0)
    for _ in range(table_count if len(features) else 0):
        projected = features @ rng.standard_normal((features.shape[1], _HASH_BITS), np.float32)
        # Threshold at the mean, so that images of one scene do not all get the same code.
        codes = np.packbits(projected > projected.mean(0), axis=1).view(">u4").ravel()
        yield codes.argsort(kind="stable")


def _flip_images(images: np.ndarray, flip: Flip) -> np.ndarray:
    """Mirror (..., height, width) `images`."""
    return images[..., :: -1 if flip[1] else 1, :: -1 if flip[0] else 1]


def _hash_middle_block(sample: Sample) -> int:
    with sample.path.open("rb", buffering=0) as file:
        file.seek(file.seek(0, os.SEEK_END) // 2)
        return hash(file.read(1024))
