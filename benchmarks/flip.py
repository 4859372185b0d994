"""Compare the AP50 of `--flip auto` with that of fixed flips, after the same number of epochs.

python benchmarks/flip.py DATA EPOCHS [MODE...] [--size N]
"""

import logging
from tempfile import TemporaryDirectory

from cyclopts import run

import multibox


def main(data: str, epochs: int, *modes: str, size: int | None = None, split: str = "test"):
    logging.basicConfig(format="%(message)s")
    logging.getLogger("multibox.training.summary").setLevel(logging.INFO)  # shows the decision
    for mode in modes or ("auto", "horizontal", "none"):
        with TemporaryDirectory() as out:
            multibox.train(data, epochs=epochs, size=size, flip=mode, out=out)
            scores = multibox.evaluate(data, out, split=split)
        per_class = ", ".join(f"{name} {ap:.2f}" for name, ap in scores.ap.items())
        print(f"--flip {mode}: mAP50 {scores.map:.3f} ({per_class})")


if __name__ == "__main__":
    run(main)
