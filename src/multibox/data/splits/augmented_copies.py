"""Detection of the cropped and rotated copies that offline augmentation adds to a dataset."""

import logging
from collections.abc import Mapping, Sequence
from zlib import crc32

import cv2
import numpy as np

from multibox.data.dataset import Dataset, Sample
from multibox.data.keypoints import Alignment, find_alignments

logger = logging.getLogger(__name__)

# The probe has runs of consecutive file names, because copies are usually named after the original.
_PROBE_SIZE, _RUN_LENGTH = 256, 4
_MIN_PROBE_PAIR_COUNT, _MIN_COPY_FRACTION = 4, 0.1  # both are required to search all images
# A transform this far from a translation indicates augmentation rather than a moving camera.
_MIN_DISTORTION = 0.08
# Box centers may shift by the larger of these fractions of the box size and of the image size.
_MAX_BOX_SHIFT, _MAX_IMAGE_SHIFT = 0.25, 0.015
_MIN_MATCHED_FRACTION = 0.7  # of the objects in the region that both images show


def find_augmented_copies(
    dataset: Dataset, samples: Sequence[Sample], group_ids: Sequence[int], name_order: Sequence[int]
) -> list[Alignment]:
    """Return the pairs of `samples` that are copies, but have different `group_ids`.

    Augmentation copies many images, so all are searched only if a probe of fixed size finds copies.
    `name_order` has the indices of `samples` in order of file name.
    """

    def search(indices: Sequence[int]) -> list[Alignment]:
        alignments = find_alignments(dataset, [samples[index] for index in indices])
        return [
            Alignment(a, b, transform)
            for first, second, transform in alignments
            if group_ids[a := indices[first]] != group_ids[b := indices[second]]
            and _have_aligned_objects(samples[a], samples[b], transform)
        ]

    if len(samples) <= _PROBE_SIZE:
        return search(range(len(samples)))
    roots = [index for index in name_order if group_ids[index] == index]  # one image per group
    # Sampling by content selects the same images in every call, whose keypoints are then cached.
    hashes = [crc32(dataset.thumbnails.get(samples[index], b"")) for index in roots]
    run_ids: dict[int, int] = {}
    for start in np.argsort(hashes, stable=True).tolist():
        if len(run_ids) >= _PROBE_SIZE:
            break
        run_ids |= dict.fromkeys(roots[start : start + _RUN_LENGTH], start)
    pairs = search(list(run_ids))
    if not _is_augmented(pairs, run_ids, len(roots)):
        return pairs
    logger.debug("Searching %s images for cropped and rotated copies.", f"{len(samples):,}")
    return pairs + search(range(len(samples)))


def _is_augmented(pairs: Sequence[Alignment], run_ids: Mapping[int, int], image_count: int) -> bool:
    """Extrapolate from the `pairs` among the probed images, which are the keys of `run_ids`."""
    weights = [
        # A pair from different runs stands for many whose second image was not probed.
        1 if run_ids[first] == run_ids[second] else image_count / len(run_ids)
        for first, second, transform in pairs
        if abs(transform[:, :2] - np.eye(2)).max() >= _MIN_DISTORTION
    ]
    copy_fraction = 2 * sum(weights) / len(run_ids)
    return len(weights) >= _MIN_PROBE_PAIR_COUNT and copy_fraction >= _MIN_COPY_FRACTION


def _have_aligned_objects(a: Sample, b: Sample, transform: np.ndarray) -> bool:
    """Return whether `transform` maps the objects of `a` onto those of `b`.

    Images of one scene align too, but their objects differ. Only centers are compared, because a
    rotation enlarges boxes.
    """
    forward = _match_centers(a, b, transform)
    backward = _match_centers(b, a, cv2.invertAffineTransform(transform))
    is_matched = np.concatenate([forward, backward])
    if not len(is_matched):
        return not (len(a.boxes) or len(b.boxes))
    return bool(is_matched.mean() >= _MIN_MATCHED_FRACTION)


def _match_centers(source: Sample, target: Sample, transform: np.ndarray) -> np.ndarray:
    """Return whether each object of `source` that maps into `target` has a counterpart there."""
    centers = (source.boxes[:, :2] + source.boxes[:, 2:]) / 2 / source.size
    centers = centers @ transform[:, :2].T + transform[:, 2]
    is_visible = ((centers > 0) & (centers < 1)).all(1)
    low, high = target.boxes[:, :2] / target.size, target.boxes[:, 2:] / target.size
    tolerances = np.maximum(_MAX_BOX_SHIFT * (high - low), _MAX_IMAGE_SHIFT)
    is_near = (abs(centers[is_visible, None] - (low + high) / 2) <= tolerances).all(2)
    return np.asarray((is_near & (source.labels[is_visible, None] == target.labels)).any(1))
