"""Compare adding one class to the bundled model with training a model for that class alone.

    python benchmarks/added_class.py DATA CLASS PHOTOS [--minutes 2 | --epochs N]

`PHOTOS` is a directory of images without the class. The added class is also measured with its
scene gate disabled and the bundled model's threshold.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from cyclopts import run

import multibox
from multibox.models.onnx_graph import save_with_graph
from multibox.models.storage import read_network
from multibox.utils.system import measure_median_seconds


def save_without_gate(model: Path, out: Path) -> Path:
    network = read_network(model)
    network.gates.clear()
    network.card = replace(network.card, scene_gates=(), branch_thresholds={})
    save_with_graph(network, out)
    return out


def main(
    data: Path,
    class_name: str,
    photos: Path,
    *,
    minutes: float = 2,
    epochs: int | None = None,
    split: str = "test",
    single_class: bool = True,
):
    length = {"epochs": epochs} if epochs else {"minutes": minutes}
    train = partial(multibox.train, data, classes=[class_name], **length)
    paths = sorted(photos.glob("*.jpg"))
    with TemporaryDirectory() as directory:
        added = train(keep_classes=True, out=Path(directory, "added")).model
        ungated = save_without_gate(added, Path(directory, "ungated.safetensors"))
        models = {"added": added, "added, without the gate": ungated}
        if single_class:
            models["single class"] = train(out=Path(directory, "single-class")).model
        for title, model in models.items():
            scores = multibox.evaluate(data, model, split=split, classes=[class_name])
            results = multibox.load(model).predict(paths, classes=[class_name])
            print(
                f"{title}: AP50 {scores.map:.3f}, {scores.at_threshold}; "
                f"{class_name} in {sum(map(bool, results))} of {len(paths)} photos"
            )
        for title, model in (("before", None), ("after", added)):
            predict = partial(multibox.load(model).predict, paths)
            seconds = measure_median_seconds(predict, min_seconds=1)
            print(f"Images/s {title}: {len(paths) / seconds:.0f}")


if __name__ == "__main__":
    run(main)
