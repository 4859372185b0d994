"""Pack COCO and VOC07+12 into shards of JPEGs and labels, without near-duplicates of test data."""

import logging
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum
from math import isqrt
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from multibox.boxes.ops import box_area
from multibox.data.dataset import Dataset, Sample
from multibox.data.loading import load_dataset
from multibox.data.thumbnails import cache_thumbnails
from multibox.images.decode import read_image
from multibox.importing.labels import VOC_CLASSES
from multibox.utils.class_names import find_classes, match_classes
from multibox.utils.files import open_output_file

logger = logging.getLogger(__name__)

IMAGE_SIZE = 320
MAX_BOXES = 64  # per image; the largest are kept
HOLDOUT_COUNT = 400  # full-size images of each dataset
MAX_CORRELATION = 0.95  # of grayscale thumbnails; above it, two images are near-duplicates
SHARD_BYTES = 52_000_000
REPEAT_THRESHOLD, MAX_REPEAT_FACTOR = 0.04, 4.0


class Source(IntEnum):
    COCO = 0
    VOC = 1
    BACKGROUND = 2
    COCO_HOLDOUT = 3
    VOC_HOLDOUT = 4


class Record(NamedTuple):
    jpeg: bytes
    source: Source
    aspect_ratio: float  # the original image's width / height
    boxes: np.ndarray  # (N, 4) x0, y0, x1, y1 as fractions of the image
    labels: np.ndarray  # (N,)
    weight: float = 1.0  # relative sampling probability within its source


def write_shard(path: Path, records: Sequence[Record]) -> None:
    """Write the records atomically, as arrays that are padded to `MAX_BOXES` with label -1."""
    boxes = np.zeros((len(records), MAX_BOXES, 4), np.float32)
    labels = np.full((len(records), MAX_BOXES), -1, np.int16)
    for index, record in enumerate(records):
        largest = np.argsort(-box_area(record.boxes))[:MAX_BOXES]
        boxes[index, : len(largest)] = record.boxes[largest]
        labels[index, : len(largest)] = record.labels[largest]
    with open_output_file(path, overwrite=True) as file:
        np.savez_compressed(
            file,
            jpegs=np.frombuffer(b"".join(record.jpeg for record in records), np.uint8),
            jpeg_ends=np.cumsum([len(record.jpeg) for record in records]),
            sources=np.array([record.source for record in records]),
            aspect_ratios=np.array([record.aspect_ratio for record in records], np.float32),
            weights=np.array([record.weight for record in records], np.float32),
            boxes=boxes,
            labels=labels,
        )


def read_shard(path: Path) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
    """Return a shard's JPEG buffers, and its other arrays by name."""
    with np.load(path) as file:
        arrays = dict(file)
    return np.split(arrays.pop("jpegs"), arrays.pop("jpeg_ends")[:-1]), arrays


def decode_jpeg(buffer: np.ndarray) -> np.ndarray:
    return cv2.imdecode(buffer, cv2.IMREAD_COLOR_RGB)


def encode_jpeg(pixels: np.ndarray) -> bytes:
    options = [cv2.IMWRITE_JPEG_QUALITY, 80, cv2.IMWRITE_JPEG_OPTIMIZE, 1]
    return cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), options)[1].tobytes()


def pack_datasets(
    voc_path: Path, coco_path: Path, excluded_paths: Iterable[Path], directory: Path
) -> tuple[list[str], dict[str, int]]:
    """Write shuffled shards to `directory`. Return the classes, and image counts by file name."""
    voc, coco = load_dataset(voc_path), load_dataset(coco_path)
    matches = zip(coco.classes, match_classes(coco.classes, VOC_CLASSES), strict=True)
    classes = [*VOC_CLASSES, *(name for name, match in matches if match is None)]
    references = [compute_descriptors(voc, voc.split("test"))]
    references.append(compute_descriptors(coco, coco.split("val")))
    references += [compute_descriptors(d, d.samples) for d in map(load_dataset, excluded_paths)]

    rng = np.random.default_rng(0)
    holdout, training = [], []
    parts = (
        (voc, "trainval", Source.VOC, Source.VOC_HOLDOUT),
        (coco, "train", Source.COCO, Source.COCO_HOLDOUT),
    )
    for dataset, split, source, holdout_source in parts:
        samples = drop_near_duplicates(dataset, dataset.split(split), references)
        full_size = [sample for sample in samples if max(sample.size) > IMAGE_SIZE]
        held_out = [full_size[index] for index in rng.permutation(len(full_size))[:HOLDOUT_COUNT]]
        references.append(compute_descriptors(dataset, held_out))
        samples = drop_near_duplicates(dataset, samples, references[-1:])
        label_map = np.array(find_classes(dataset.classes, classes))
        holdout += make_records(held_out, holdout_source, label_map)
        records = make_records(samples, source, label_map)
        training += apply_repeat_factors(records) if source is Source.COCO else records
        paths = "".join(f"{sample.path}\n" for sample in held_out)
        (directory / f"{holdout_source.name.lower()}.txt").write_text(paths)
        logger.info("%s: %d of %d images", source.name, len(samples), len(dataset.split(split)))

    records = holdout + [training[index] for index in rng.permutation(len(training))]
    shard_indices = np.cumsum([len(record.jpeg) for record in records]) // SHARD_BYTES
    counts = np.bincount(shard_indices)
    shard_sizes = {f"{index:02}.npz": int(count) for index, count in enumerate(counts)}
    for (name, count), end in zip(shard_sizes.items(), counts.cumsum(), strict=True):
        write_shard(directory / name, records[end - count : end])
    return classes, shard_sizes


def compute_descriptors(dataset: Dataset, samples: Sequence[Sample]) -> np.ndarray:
    """Return (N, side, side) thumbnails, normalized so that a dot product is a correlation."""
    for error in cache_thumbnails(dataset, samples).values():
        raise error
    thumbnails = [dataset.thumbnails[sample][:-3] for sample in samples]  # without the mean RGB
    vectors = np.frombuffer(b"".join(thumbnails), np.uint8).reshape(len(samples), -1)
    vectors = vectors - vectors.mean(1, np.float32, keepdims=True)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-6)
    return vectors.reshape(len(samples), isqrt(vectors.shape[1]), -1)


def drop_near_duplicates(
    dataset: Dataset, samples: Sequence[Sample], references: Sequence[np.ndarray]
) -> list[Sample]:
    """Return the samples that resemble no reference descriptor, as it is or mirrored."""
    reference = np.concatenate(references)
    reference = np.concatenate([reference, reference[..., ::-1]]).reshape(2 * len(reference), -1)
    vectors = compute_descriptors(dataset, samples).reshape(len(samples), -1)
    chunks = np.array_split(vectors, 1 + len(vectors) // 2000)
    correlations = np.concatenate([(chunk @ reference.T).max(1) for chunk in chunks])
    return [samples[index] for index in np.flatnonzero(correlations <= MAX_CORRELATION)]


def make_records(samples: Sequence[Sample], source: Source, label_map: np.ndarray) -> list[Record]:
    """`label_map` takes the dataset's class indices to the model's."""

    def make_record(sample: Sample) -> Record:
        width, height = sample.size
        aspect_ratio = width / height
        if max(sample.size) > IMAGE_SIZE:
            pixels = read_image(sample.path).pixels
            size = IMAGE_SIZE, IMAGE_SIZE
            jpeg = encode_jpeg(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA))
        else:
            jpeg = sample.path.read_bytes()
            if width == height:  # a copy that was squashed; most of COCO is 4:3
                aspect_ratio = 4 / 3
        boxes = sample.boxes[~sample.crowd] / (sample.size * 2)
        return Record(jpeg, source, aspect_ratio, boxes, label_map[sample.labels[~sample.crowd]])

    with ThreadPoolExecutor() as pool:
        return list(pool.map(make_record, samples))


def apply_repeat_factors(records: Sequence[Record]) -> list[Record]:
    """Weight each image by the rarity of its rarest class (Gupta et al., 2019)."""
    image_counts = np.bincount(np.concatenate([np.unique(record.labels) for record in records]))
    factors = np.sqrt(REPEAT_THRESHOLD * len(records) / image_counts.clip(min=1))
    factors = factors.clip(max=MAX_REPEAT_FACTOR)
    return [record._replace(weight=factors[record.labels].max(initial=1)) for record in records]
