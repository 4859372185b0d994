"""Time complete commands, including interpreter startup, against `import torchvision`.

python benchmarks/startup.py IMAGE [--model M]
"""

import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import cyclopts
from helpers.timing import print_timings, time_cases


def main(image: Path, *, model: Path | None = None, rounds: int = 3):
    base_command = [sys.executable, "-m", "multibox"]
    predict_command = [*base_command, "predict", image, *(["--model", model] if model else [])]
    with TemporaryDirectory() as out:
        commands = {
            "import torchvision": [sys.executable, "-c", "import torchvision"],
            "multibox predict IMAGE": predict_command,
            "multibox predict IMAGE --out DIR": [*predict_command, "--out", out],
            "multibox --help": [*base_command, "--help"],
            "multibox predict --help": [*base_command, "predict", "--help"],
        }
        run = partial(subprocess.run, check=True, capture_output=True)
        cases = {name: partial(run, command) for name, command in commands.items()}
        print_timings(
            "Startup with a cached compiled model", time_cases(cases, rounds), unit="runs"
        )


if __name__ == "__main__":
    cyclopts.run(main)
