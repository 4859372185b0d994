"""Time each command that processes a dataset or a model, through the shell and through Python.

    python benchmarks/commands.py DATA IMAGES --model pico

IMAGES is the dataset's image directory. The shell's times include start-up and imports.
"""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import cyclopts

import multibox


def list_commands(data: Path, images: Path, model: str, output_directory: Path):
    """Return each command's name, function, input and options."""
    calibration = {"model": model, "out": output_directory / "calibrated.safetensors"}
    drafts = {"model": model, "to": "coco", "out": output_directory / "drafts"}
    training = {"arch": "pico", "epochs": 1, "out": output_directory / "run"}
    return [
        ("check", multibox.check, data, {}),
        ("convert", multibox.convert, data, {"to": "yolo", "out": output_directory / "yolo"}),
        (
            "predict",
            multibox.predict,
            images,
            {"model": model, "json": output_directory / "a.jsonl"},
        ),
        ("label", multibox.label, images, drafts),
        ("eval", multibox.evaluate, data, {"model": model}),
        ("calibrate", multibox.calibrate, data, calibration),
        ("audit", multibox.audit, data, {"model": model}),
        ("train", multibox.train, data, training),
        ("export", multibox.export, model, {"out": output_directory / "model.onnx"}),
    ]


def measure_wall_and_cpu(function) -> str:
    """Call `function`, and format its wall time and the CPU time of this process and children."""
    start = os.times()
    function()
    end = os.times()
    return f"{end.elapsed - start.elapsed:6.2f} s wall {sum(end[:4]) - sum(start[:4]):6.2f} s CPU"


def main(data: Path, images: Path, *, model: str = "bundled"):
    with TemporaryDirectory() as shell_directory, TemporaryDirectory() as python_directory:
        for name, _, source, options in list_commands(data, images, model, Path(shell_directory)):
            command = [sys.executable, "-m", "multibox", name, source]
            command += [f"--{option}={value}" for option, value in options.items()]
            run = partial(subprocess.run, command, check=True, capture_output=True)
            print(f"{name:10} shell  {measure_wall_and_cpu(run)}", flush=True)
        commands = list_commands(data, images, model, Path(python_directory))
        for name, function, source, options in commands:
            call = partial(function, source, **options)
            print(f"{name:10} Python {measure_wall_and_cpu(call)}", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
