"""Synthetic ground truth and detections, and reference implementations of the metrics."""

import contextlib
import io
from collections import defaultdict
from functools import cache
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np
from PIL import Image

from multibox.data.dataset import Sample
from multibox.detections import Detections
from multibox.inference.records import format_record
from multibox.models.config import ModelCard, Priors

IMAGE_SIZE = (640, 480)
BOX, DISJOINT_BOX = [10, 10, 50, 50], [200, 200, 240, 240]


class ConstantEngine:
    """An engine that predicts the same boxes, for every image, by default of class 0."""

    device, precision, batch_size, workers = "cpu", "fp32", 1, 1

    def __init__(self, boxes, score, classes, labels=0):
        self.card = ModelCard("constant", classes, IMAGE_SIZE, Priors(()))
        self.boxes = np.array(boxes, np.float32)[None]
        self.scores = np.zeros((1, len(boxes), len(classes)), np.float32)
        self.scores[0, np.arange(len(boxes)), labels] = score

    def run(self, pixels):
        return self.boxes.repeat(len(pixels), 0), self.scores.repeat(len(pixels), 0)

    def optimize_for_throughput(self):
        return self


def make_sample(boxes, labels=0, difficult=False, crowd=False, path="a.jpg", size=IMAGE_SIZE):
    boxes = np.array(boxes, float).reshape(-1, 4)
    columns = (np.full(len(boxes), column) for column in (labels, difficult, crowd))
    return Sample(Path(path), size, boxes, *columns)


def make_detections(boxes, scores=0.9, labels=0, classes=("cat",), size=IMAGE_SIZE):
    boxes = np.array(boxes, float).reshape(-1, 4)
    scores, labels = np.full(len(boxes), scores, float), np.full(len(boxes), labels, int)
    order = np.argsort(-scores, kind="stable")
    return Detections(boxes[order], scores[order], labels[order], tuple(classes), size)


def make_box_grid(count):
    """Return `count` non-overlapping boxes, in rows of 40."""
    corners = np.stack(np.divmod(np.arange(count), 40)[::-1], 1) * 16.0
    return np.hstack([corners, corners + 12])


def generate_scenes(
    seed, images, objects, detections, classes, *, difficult=0.0, crowd=0.0, step=0.01, side=160
):
    """Return random (samples, detections, class names). Half the detections are near an object.

    `objects` (a mean) and `detections` are counts per image. Coordinates are multiples of `step`:
    a large `step` produces tied scores, tied IoUs, and IoUs exactly at a threshold.
    """
    rng = np.random.default_rng(seed)
    names = tuple(f"class {label}" for label in range(classes))

    def sample_boxes(count):
        corners = rng.uniform(0, np.subtract(IMAGE_SIZE, side + 2 * step), (count, 2))
        return np.hstack([corners, corners + rng.uniform(side / 10, side, (count, 2))])

    def quantize_boxes(boxes):
        boxes = (boxes / step).round() * step
        return np.hstack([boxes[:, :2], np.maximum(boxes[:, 2:], boxes[:, :2] + step)])

    samples, results = [], []
    for index in range(images):
        count = rng.poisson(objects)
        truth, true_labels = quantize_boxes(sample_boxes(count)), rng.integers(classes, size=count)
        flags = rng.random((2, count)) < [[difficult], [crowd]]
        samples.append(make_sample(truth, true_labels, *flags, path=f"{index}.jpg"))
        boxes, labels = sample_boxes(detections), rng.integers(classes, size=detections)
        scores = rng.beta(1, 4, detections)
        if count:
            targets = rng.integers(count, size=(half := detections // 2))
            extents = np.tile(truth[targets, 2:] - truth[targets, :2], 2)
            boxes[:half] = truth[targets] + rng.normal(0, 0.1, (half, 4)) * extents
            labels[:half] = np.where(rng.random(half) < 0.9, true_labels[targets], labels[:half])
            scores[:half] = rng.random(half)
        scores = scores.round(1 if step > 1 else 6)
        results.append(make_detections(quantize_boxes(boxes), scores, labels, names))
    return samples, results, names


def compute_reference_voc_ap(samples, detections, classes, metric):
    """Return the AP per class by the sequential VOC algorithm, extended to crowd regions."""
    predictions = defaultdict(list)
    for image_index, result in enumerate(detections):
        for box, score, label in zip(result.boxes, result.scores, result.labels, strict=True):
            predictions[label].append((score, image_index, box))
    truth = defaultdict(dict)
    for image_index, sample in enumerate(samples):
        for label in np.unique(sample.labels):
            is_object = (sample.labels == label) & ~sample.crowd
            crowds = sample.boxes[(sample.labels == label) & sample.crowd]
            truth[label][image_index] = sample.boxes[is_object], sample.difficult[is_object], crowds

    ap = {}
    for label, name in enumerate(classes):
        is_true_positive, matched = [], set()
        for _, image_index, box in sorted(predictions[label], key=lambda row: -row[0]):
            boxes, difficult, crowds = truth[label].get(image_index, ((), (), ()))
            if len(boxes):
                intersections = _compute_intersections(box, boxes)
                ious = intersections / (_compute_area(box) + _compute_area(boxes.T) - intersections)
                if ious[best := ious.argmax()] > 0.5:
                    if difficult[best]:
                        continue
                    if (image_index, best) not in matched:
                        matched.add((image_index, best))
                        is_true_positive.append(True)
                        continue
            in_crowd = len(crowds) and (
                (_compute_intersections(box, crowds) / _compute_area(box)).max() > 0.5
            )
            if not in_crowd:
                is_true_positive.append(False)
        object_count = sum(np.sum(~difficult) for _, difficult, _ in truth[label].values())
        ap[name] = _compute_ap(is_true_positive, object_count, metric) if object_count else None
    return ap


def _compute_area(box):
    return (box[2] - box[0]) * (box[3] - box[1])


def _compute_intersections(box, boxes):
    extents = np.maximum(np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2]), 0)
    return extents[:, 0] * extents[:, 1]


def _compute_ap(is_true_positive, object_count, metric):
    tp_counts = np.cumsum(is_true_positive)
    recall, precision = tp_counts / object_count, tp_counts / np.arange(1, len(tp_counts) + 1)
    if metric == "voc07":
        return np.mean([precision[recall >= tenths / 10].max(initial=0) for tenths in range(11)])
    return np.sum(np.diff(recall, prepend=0) * np.maximum.accumulate(precision[::-1])[::-1])


def convert_to_coco(samples, detections, classes):
    """Return the ground-truth document and the result list in the format of pycocotools."""

    def make_entry(image_id, label, box, **fields):
        x0, y0, x1, y1 = box.tolist()
        bbox = [x0, y0, x1 - x0, y1 - y0]
        return {"image_id": image_id, "category_id": int(label), "bbox": bbox, **fields}

    annotations = [
        make_entry(image_id, label, box, area=float(_compute_area(box)), iscrowd=int(crowd))
        for image_id, sample in enumerate(samples)
        for box, label, crowd in zip(sample.boxes, sample.labels, sample.crowd, strict=True)
    ]
    document = {
        "info": {},
        "images": [{"id": image_id} for image_id in range(len(samples))],
        "annotations": [{"id": index, **entry} for index, entry in enumerate(annotations, 1)],
        "categories": [{"id": label, "name": name} for label, name in enumerate(classes)],
    }
    results = [
        make_entry(image_id, label, box, score=float(score))
        for image_id, result in enumerate(detections)
        for box, score, label in zip(result.boxes, result.scores, result.labels, strict=True)
    ]
    return document, results


def compute_reference_coco_metrics(document, results, coco_class, evaluator_class):
    """Return the twelve COCO metrics from pycocotools, or from a library with the same API."""
    with contextlib.redirect_stdout(io.StringIO()):
        coco = coco_class()
        coco.dataset = document
        coco.createIndex()
        evaluator = evaluator_class(coco, coco.loadRes(results), "bbox")
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return [None if value == -1 else value for value in evaluator.stats[:12]]


def write_voc(root, samples, classes):
    """Write a VOC dataset of blank images. The paths of `samples` are relative to `root`."""
    for index, sample in enumerate(samples):
        path = root / sample.path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_encode_blank_jpeg(sample.size) + str(index).encode())  # unique hashes
        objects = "".join(
            f"<object><name>{escape(classes[label])}</name><difficult>{difficult:d}</difficult>"
            f"<bndbox><xmin>{x0 + 1}</xmin><ymin>{y0 + 1}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax>"
            "</bndbox></object>"
            for (x0, y0, x1, y1), label, difficult in zip(
                sample.boxes.tolist(), sample.labels, sample.difficult.tolist(), strict=True
            )
        )
        path.with_suffix(".xml").write_text(f"<annotation>{objects}</annotation>", "utf-8")
    return root


@cache
def _encode_blank_jpeg(size):
    Image.new("RGB", size, "gray").save(jpeg := io.BytesIO(), "JPEG", optimize=True)
    return jpeg.getvalue()


def write_records(path, images, detections):
    path.write_bytes(b"".join(map(format_record, images, detections, strict=True)))
    return path
