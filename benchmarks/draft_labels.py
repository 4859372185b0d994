"""Compare `nano` trained on a teacher's draft labels with `nano` trained on ground truth.

    python benchmarks/draft_labels.py VOCdevkit WORK_DIRECTORY [--teacher hf:OWNER/NAME]

Both runs start from ImageNet weights, because the bundled model was trained on the ground truth.
The teacher must predict COCO classes. Results already in WORK_DIRECTORY are reused.
"""

from dataclasses import replace
from pathlib import Path

from cyclopts import run

import multibox
from multibox.data.formats import write_dataset
from multibox.data.loading import load_dataset

COCO_TO_VOC_NAMES = {
    "airplane": "aeroplane",
    "motorcycle": "motorbike",
    "couch": "sofa",
    "tv": "tvmonitor",
}


def main(
    voc: Path,
    work_directory: Path,
    *,
    teacher: str = "hf:facebook/detr-resnet-50",
    images: int = 500,
    epochs: int = 6,
    size: int = 256,
):
    dataset = load_dataset(voc)
    samples = dataset.split("trainval")[:images]
    if not (work_directory / "ground-truth").exists():
        write_dataset(
            replace(dataset, splits={"all": samples}), "coco", work_directory / "ground-truth"
        )
    paths = [sample.path for sample in samples]
    multibox.label(paths, to="coco", out=work_directory / "drafts", model=teacher)

    options = {"weights": "imagenet", "split": "all", "classes": dataset.classes}
    for label_source, rename in (("ground-truth", None), ("drafts", COCO_TO_VOC_NAMES)):
        training_run = multibox.Run(work_directory / f"run-{label_source}")
        if not training_run.finished:
            multibox.train(
                work_directory / label_source,
                rename=rename,
                epochs=epochs,
                size=size,
                out=training_run,
                **options,
            )
        scores = multibox.evaluate(voc, training_run, metric="voc07")
        print(f"{label_source}: mAP50 {scores.map:.3f}")


if __name__ == "__main__":
    run(main)
