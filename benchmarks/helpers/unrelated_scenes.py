"""False positives in unrelated photos, and the recall of true objects that are pasted into them."""

from itertools import cycle

import numpy as np
from helpers.scenes import read_scene

import multibox
from multibox.data.loading import load_dataset
from multibox.evaluation.summary import evaluate_detections
from multibox.images.decode import read_image
from multibox.images.transforms import resize_image


def replace_background(sample, photo):
    """Return the pixels of `photo`, with those of `sample` inside its boxes."""
    pixels, canvas = read_scene(sample).pixels, resize_image(read_image(photo).pixels, sample.size)
    canvas = np.array(canvas)
    for x0, y0, x1, y1 in sample.boxes.round().astype(int):
        canvas[y0:y1, x0:x1] = pixels[y0:y1, x0:x1]
    return canvas


def describe_model(model, data, split, photos, classes):
    """Return the scores of `classes` on `split` and on new backgrounds, and their photo counts."""
    dataset, detector = load_dataset(data), multibox.load(model)
    samples, paths = dataset.split(split), sorted(photos.glob("*.jpg"))
    labels = [dataset.classes.index(name) for name in classes]
    truth = [sample.select_objects(np.isin(sample.labels, labels)) for sample in samples]
    cases = {
        split: (sample.path for sample in samples),
        "new backgrounds": map(replace_background, samples, cycle(paths)),
    }
    parts, card = [], detector.card
    for title, images in cases.items():
        score = card.suppression.score_threshold
        results = [detector.predict(image, classes=classes, score=score) for image in images]
        scores = evaluate_detections(truth, results, dataset.classes, "voc", card).scores
        parts.append(f"{title}: mAP50 {scores.map:.3f}, {scores.at_threshold}")
    results = detector.predict(paths, classes=classes)
    counts = (f"{name} in {sum(name in result.names for result in results)}" for name in classes)
    return "; ".join([*parts, f"{', '.join(counts)} of {len(paths)} photos"])
