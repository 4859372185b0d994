"""Measure memory while training nano on ten symlinked copies of VOC2007 trainval. Linux only.

python benchmarks/training_memory.py VOCdevkit/VOC2007
"""

import re
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from cyclopts import run


def replicate_dataset(voc: Path, out: Path, times: int):
    names = (voc / "ImageSets/Main/trainval.txt").read_text().split()
    for directory, suffix in (("Annotations", "xml"), ("JPEGImages", "jpg")):
        (out / directory).mkdir(parents=True)
        for name in names:
            for copy_index in range(times):
                original = voc.resolve() / directory / f"{name}.{suffix}"
                (out / directory / f"{name}_{copy_index}.{suffix}").symlink_to(original)


def main(voc: Path, times: int = 10, minutes: float = 2):
    with TemporaryDirectory() as work_directory:
        data, out = Path(work_directory, "data"), Path(work_directory, "run")
        replicate_dataset(voc, data, times)
        options = ["--split=all", "--weights=imagenet", f"--minutes={minutes}", f"--out={out}"]
        process = subprocess.Popen([sys.executable, "-m", "multibox", "train", data, *options])
        resident_gb, peak = [], 0
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            if sizes := re.findall(r"Vm(?:HWM|RSS):\s+(\d+)", status):
                peak = int(sizes[0]) / 1e6
                if (out / "history.jsonl").exists():
                    resident_gb.append(int(sizes[1]) / 1e6)
            time.sleep(0.5)
    medians = " ".join(f"{np.median(part):.2f}" for part in np.array_split(resident_gb, 5))
    print(f"Resident GB in each 20% of the run: {medians}; peak {peak:.2f}")


if __name__ == "__main__":
    run(main)
