"""False positives on inputs that contain none of the model's classes.

    python benchmarks/false_positives.py ROAD.mp4 BCCD DEEPPCB [--model M]

The video shows only cars. For the datasets, VOC's 20 classes are also counted separately.
"""

from collections import Counter
from pathlib import Path

from cyclopts import run

import multibox
from multibox.data.loading import load_dataset
from multibox.importing.labels import VOC_CLASSES


def main(video: Path, *datasets: Path, model: Path | None = None, split="test", score: float = 0.3):
    detector = multibox.load(model)
    other_counts, car_ids = Counter(), set()
    for frame in detector.video(video, score=score, track=True):
        car_ids.update(car.id for car in frame.detections.only("car") if car.id is not None)
    # Without tracking, which would relabel a misclassified car.
    for frame in detector.video(video, score=score):
        other_counts.update(name for name in frame.detections.names if name != "car")
    print(
        f"{video.name}: {len(car_ids)} cars, {other_counts.total()} other detections", other_counts
    )
    for data in datasets:
        paths = [sample.path for sample in load_dataset(data).split(split)]
        results = detector.predict(paths, score=score)
        voc_count = sum(bool(detections.only(*VOC_CLASSES)) for detections in results)
        print(
            f"{data.name}: of {len(paths)} images, {sum(map(bool, results))} have a detection, "
            f"and {voc_count} one of a VOC class"
        )


if __name__ == "__main__":
    run(main)
