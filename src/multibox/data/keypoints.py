"""Detection of cropped, rotated and mirrored copies of an image, by ORB keypoints.

Images whose binary descriptors (Rublee et al., 2011) collide in a hash table are candidates, which
RANSAC then aligns. This costs several times as much as decoding, so thumbnails are searched first.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod, sqrt
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from multibox.boxes.ops import Size
from multibox.data.dataset import Dataset, Sample
from multibox.images.decode import read_image
from multibox.utils.errors import MultiboxError
from multibox.utils.parallel import map_chunked

_IMAGE_SIDE = 160  # pixels; images are reduced to the area of this square
_KEYPOINT_COUNT, _DESCRIPTOR_BYTES = 160, 32
_HASH_TABLE_COUNT = 12
_MAX_HASHED_DISTANCE, _MAX_MATCH_DISTANCE = 36, 64  # Hamming distances, out of 256 bits
_MIN_VOTE_COUNT, _MAX_CANDIDATE_COUNT = 5, 3  # per pair of images, and per image
_MIN_INLIER_COUNT, _MAX_REPROJECTION_ERROR = 12, 0.02  # the error is a fraction of the image size
_MIN_INLIER_AREA = 0.02  # of the image; a shared logo or timestamp covers less
_MAX_SCALE = 2.5
# Aligned images are compared at this side, in windows. A window with less variance is flat.
_DETAIL_SIDE, _WINDOW_SIDE, _MIN_WINDOW_VARIANCE, _MIN_WINDOW_CORRELATION = 48, 7, 4, 0.75
# The fraction of windows that must correlate: of those that are not flat, and of the smaller image.
_MIN_TEXTURED_FRACTION, _MIN_OVERLAP_FRACTION = 0.6, 0.3
_CACHE_SIZE = 4096  # at 15 kB per image; one command searches the same images several times


@dataclass(frozen=True, eq=False)
class _Keypoints:
    """The keypoints of an image and of its mirror image, because ORB is not mirror-invariant."""

    points: np.ndarray  # (K, 2) float32 x, y from 0 to 1, in the unmirrored image
    descriptors: np.ndarray  # (K, _DESCRIPTOR_BYTES) uint8
    unmirrored_count: int  # these rows come first
    details: np.ndarray  # (_DETAIL_SIDE, _DETAIL_SIDE) uint8, the whole image


class Alignment(NamedTuple):
    """The indices of two overlapping images."""

    first: int
    second: int
    transform: np.ndarray  # (2, 3) affine, from the first to the second, in coordinates of 0 to 1


def find_alignments(dataset: Dataset, samples: Sequence[Sample]) -> Iterator[Alignment]:
    """Yield the pairs of `samples` that show the same pixels, without an all-pairs comparison."""
    keypoints = map_chunked(lambda s: _read_keypoints(s.path, dataset.thumbnails.get(s)), samples)
    for first, second, is_mirrored in _find_candidates(keypoints):
        transform = _estimate_transform(keypoints[first], keypoints[second], is_mirrored)
        if transform is not None:
            yield Alignment(first, second, transform)


@lru_cache(maxsize=_CACHE_SIZE)
def _read_keypoints(path: Path, thumbnail: bytes | None) -> _Keypoints:
    """Detect the keypoints. `thumbnail` is part of the cache key, in case the file changes."""

    def get_resized_size(size: Size) -> Size:
        scale = min(_IMAGE_SIDE / sqrt(prod(size)), 1)
        return max(2, round(scale * size[0])), max(2, round(scale * size[1]))

    points, descriptors = [np.empty((0, 2))], [np.empty((0, _DESCRIPTOR_BYTES), np.uint8)]
    try:
        image = read_image(path, get_resized_size)
    except MultiboxError:  # `verify_images` reports it
        return _Keypoints(points[0], descriptors[0], 0, np.empty((0, 0), np.uint8))
    size = get_resized_size(image.size)
    gray = cv2.cvtColor(image.pixels, cv2.COLOR_RGB2GRAY)
    gray = cv2.resize(gray, size, interpolation=cv2.INTER_AREA)
    orb = cv2.ORB.create(_KEYPOINT_COUNT, nlevels=3, edgeThreshold=12, fastThreshold=8)
    unmirrored_count = 0
    for is_mirrored in (False, True) if min(size) > orb.getPatchSize() else ():
        detected, rows = orb.detectAndCompute(cv2.flip(gray, 1) if is_mirrored else gray, None)
        if detected:
            xy = (np.array(cv2.KeyPoint.convert(detected)) + 0.5) / size
            points.append((1, 0) + (-1, 1) * xy if is_mirrored else xy)
            descriptors.append(np.asarray(rows, np.uint8))
            unmirrored_count += 0 if is_mirrored else len(rows)
    details = cv2.resize(gray, (_DETAIL_SIDE, _DETAIL_SIDE), interpolation=cv2.INTER_AREA)
    all_points = np.concatenate(points, dtype=np.float32)
    return _Keypoints(all_points, np.concatenate(descriptors), unmirrored_count, details)


def _find_candidates(keypoints: Sequence[_Keypoints]) -> list[tuple[int, int, bool]]:
    """Return (first, second, is_mirrored) for the images that share the most descriptors."""
    counts = [len(item.points) for item in keypoints]
    if not sum(counts):
        return []
    owners = np.repeat(np.arange(len(keypoints)), counts)  # (M,) for M descriptors
    is_mirrored = np.concatenate(
        [np.arange(len(k.points)) >= k.unmirrored_count for k in keypoints]
    )
    a, b = _find_similar_descriptors(np.concatenate([item.descriptors for item in keypoints]))
    keys = (owners[a] * len(keypoints) + owners[b]) * 2 + (is_mirrored[a] ^ is_mirrored[b])
    keys, votes = np.unique(keys[owners[a] != owners[b]], return_counts=True)
    keys, votes = keys[votes >= _MIN_VOTE_COUNT], votes[votes >= _MIN_VOTE_COUNT]
    candidates, candidate_counts = [], [0] * len(keypoints)
    for key in keys[np.argsort(-votes, stable=True)].tolist():
        first, second = divmod(key // 2, len(keypoints))
        if min(candidate_counts[first], candidate_counts[second]) < _MAX_CANDIDATE_COUNT:
            candidates.append((first, second, bool(key % 2)))
            candidate_counts[first] += 1
            candidate_counts[second] += 1
    return candidates


def _find_similar_descriptors(descriptors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (P,) lower and higher rows of similar `descriptors`, by bit-sampling LSH."""
    rng, count = np.random.default_rng(0), len(descriptors)
    words, pairs = descriptors.view(np.uint64), []
    for _ in range(_HASH_TABLE_COUNT):
        codes = descriptors.take(rng.choice(_DESCRIPTOR_BYTES, 4, replace=False), axis=1)
        order = codes.view(np.uint32).ravel().argsort()
        sorted_words = words.take(order, axis=0)
        distances = np.bitwise_count(sorted_words[:-1] ^ sorted_words[1:]).T.astype(np.uint16)
        is_similar = sum(distances) <= _MAX_HASHED_DISTANCE
        a, b = order[:-1][is_similar], order[1:][is_similar]
        pairs.append(np.minimum(a, b) * count + np.maximum(a, b))
    return np.divmod(np.unique(np.concatenate(pairs)), count)


@lru_cache(maxsize=_CACHE_SIZE)
def _estimate_transform(a: _Keypoints, b: _Keypoints, is_mirrored: bool) -> np.ndarray | None:
    """Return the (2, 3) transform that maps `a` onto `b`, if enough keypoints agree on one."""
    rows = slice(b.unmirrored_count, None) if is_mirrored else slice(b.unmirrored_count)
    if min(a.unmirrored_count, len(b.points[rows])) < _MIN_INLIER_COUNT:
        return None
    matcher = cv2.BFMatcher(cv2.NORM_HAMMING, crossCheck=True)
    matches = matcher.match(a.descriptors[: a.unmirrored_count], b.descriptors[rows])
    pairs = [(m.queryIdx, m.trainIdx) for m in matches if m.distance <= _MAX_MATCH_DISTANCE]
    if len(pairs) < _MIN_INLIER_COUNT:
        return None
    source_rows, target_rows = np.transpose(pairs)
    source, target = a.points[source_rows], b.points[rows][target_rows]
    transform, inliers = cv2.estimateAffine2D(
        source, target, ransacReprojThreshold=_MAX_REPROJECTION_ERROR, maxIters=200
    )
    if transform is None or inliers.sum() < _MIN_INLIER_COUNT or not np.isfinite(transform).all():
        return None
    scales = np.linalg.svdvals(transform[:, :2])
    area = cv2.contourArea(cv2.convexHull(source[inliers.ravel() > 0]))
    is_plausible = 1 / _MAX_SCALE <= scales.min() <= scales.max() <= _MAX_SCALE
    is_plausible = is_plausible and area >= _MIN_INLIER_AREA
    return (
        transform if is_plausible and _have_same_pixels(a.details, b.details, transform) else None
    )


def _have_same_pixels(a: np.ndarray, b: np.ndarray, transform: np.ndarray) -> bool:
    """Return whether most of the overlap correlates, and not just an object such as a road sign."""
    matrix = transform * (1, 1, _DETAIL_SIDE)
    matrix[:, 2] += (matrix[:, :2].sum(1) - 1) / 2  # OpenCV's origin is the center of a pixel
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    y, coverage = (
        cv2.warpAffine(image.astype(np.float32), matrix, a.shape, flags=flags)
        for image in (b, np.ones_like(b))
    )

    def average(values: np.ndarray) -> np.ndarray:
        return cv2.blur(values, (_WINDOW_SIDE, _WINDOW_SIDE))

    x, is_inside = a.astype(np.float32), average(coverage) > 0.99
    covariance = average(x * y) - average(x) * average(y)
    variances = np.maximum([average(v * v) - average(v) ** 2 for v in (x, y)], 1e-3)
    is_textured = is_inside & (variances.max(0) >= _MIN_WINDOW_VARIANCE)
    is_correlated = covariance >= _MIN_WINDOW_CORRELATION * np.sqrt(variances.prod(0))
    smaller_area = a.size / max(1, abs(np.linalg.det(matrix[:, :2])))  # in pixels of `a`
    limits = _MIN_TEXTURED_FRACTION * is_textured.sum(), _MIN_OVERLAP_FRACTION * smaller_area
    return bool((is_textured & is_correlated).sum() > max(limits))
