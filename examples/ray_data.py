"""Run a detector over a directory of images on a Ray cluster.

pip install "ray[data]"
python examples/ray_data.py IMAGES detections.jsonl [--model M] [--workers N]

The output has the records of `multibox predict --json`, in arbitrary order. The script joins the
cluster at RAY_ADDRESS, or starts a local one. Every node must be able to read IMAGES.
"""

import json
import os
import sys
from pathlib import Path

import cyclopts

import multibox

IMAGE_EXTENSIONS = ["jpg", "jpeg", "png", "bmp", "tif", "tiff", "webp"]


class Detect:
    """Ray actor that maps encoded images to JSON lines. The pickled detector contains its model."""

    def __init__(self, detector: multibox.Detector) -> None:
        self.detector = detector

    def __call__(self, batch: dict) -> dict:
        lines = []
        results = self.detector.stream(list(batch["bytes"]))
        for path, result in zip(batch["path"], results, strict=True):
            if isinstance(result, multibox.MultiboxError):  # one bad file must not abort the job
                print(f"Skipped {path}. {result}", file=sys.stderr)
                continue
            width, height = result.size
            detections = [{"label": row.name, "score": row.score, "box": row.box} for row in result]
            record = {"image": path, "width": width, "height": height, "detections": detections}
            lines.append(json.dumps(record))
        return {"line": lines}


def main(images: str, out: Path, *, model: str | None = None, workers: int | None = None) -> None:
    """Write detections to `out`. `workers` defaults to one per node; a detector uses all cores."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    with out.open("x") as output_file, ray.init(include_dashboard=False):
        dataset = ray.data.read_binary_files(
            images, include_paths=True, file_extensions=IMAGE_EXTENSIONS
        )
        records = dataset.map_batches(
            Detect,
            fn_constructor_args=[multibox.load(model, device="cpu")],
            batch_size=64,
            compute=ray.data.ActorPoolStrategy(size=workers or len(ray.nodes())),
            num_cpus=0.5,  # leaves CPU capacity for the file-reading tasks
            scheduling_strategy="SPREAD",
        )
        output_file.writelines(row["line"] + "\n" for row in records.iter_rows())


if __name__ == "__main__":
    cyclopts.run(main)
