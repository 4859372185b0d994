"""Train once, and compare the model before and after the refit of its class layers.

    python benchmarks/class_refit.py DATA PHOTOS [--minutes 2 | --epochs N] [--split val]

`PHOTOS` is a directory of unrelated images. Both models use the trained model's threshold.
"""

from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time
from unittest.mock import patch

from cyclopts import run
from helpers.unrelated_scenes import describe_model

import multibox
from multibox.models.metadata import read_card
from multibox.models.onnx_graph import save_with_graph
from multibox.training import class_refit


def main(
    data: Path, photos: Path, *, minutes: float = 2, epochs: int | None = None, split: str = "val"
):
    snapshots, refit = [], class_refit.refit_class_layers

    def record_and_refit(network, *arguments):
        snapshot, start = deepcopy(network), process_time()
        refit(network, *arguments)
        snapshots.append((snapshot, process_time() - start))

    length = {"epochs": epochs} if epochs else {"minutes": minutes}
    with TemporaryDirectory() as directory:
        start = process_time()
        with patch.object(class_refit, "refit_class_layers", record_and_refit):
            after = multibox.train(data, out=Path(directory, "run"), **length).model
        ((network, seconds),) = snapshots
        print(f"The refit took {seconds:.1f} of {process_time() - start:.1f} CPU seconds")
        network.card, before = read_card(after), Path(directory, "before.safetensors")
        save_with_graph(network, before)
        for title, model in (("before", before), ("after", after)):
            print(f"{title}: {describe_model(model, data, split, photos, network.card.classes)}")


if __name__ == "__main__":
    run(main)
