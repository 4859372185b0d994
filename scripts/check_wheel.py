"""Check that the wheel is under 8 MB, installs without PyTorch, and detects objects.

    python scripts/check_wheel.py

Only the standard library is required. The wheel is built and tested in a temporary environment.
"""

import json
import subprocess
import sys
import venv
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[1]
MAX_WHEEL_MEGABYTES = 8
TEST_IMAGE = ROOT / "docs" / "found.jpg"
EXPECTED_LABEL = "person"


def create_environment(directory: Path) -> str:
    """Create a virtual environment in `directory`, and return the path of its interpreter."""
    builder = venv.EnvBuilder(with_pip=True, symlinks=sys.platform != "win32")
    builder.create(directory)
    return builder.ensure_directories(directory).env_exe


def check_wheel(work_directory: Path) -> None:
    """Build, install and run the wheel in `work_directory`. Exit with a message on failure."""
    python = create_environment(work_directory / "venv")

    def run_module(*arguments: str | Path) -> bytes:
        # Isolated mode ignores PYTHONPATH, so only the installed package can be imported.
        return subprocess.check_output([python, "-I", "-m", *arguments], cwd=work_directory)

    run_module("pip", "wheel", "--no-deps", ROOT)
    [wheel] = work_directory.glob("*.whl")
    megabytes = wheel.stat().st_size / 1e6
    if megabytes >= MAX_WHEEL_MEGABYTES:
        sys.exit(f"{wheel.name} is {megabytes:.2f} MB; the limit is {MAX_WHEEL_MEGABYTES} MB.")

    run_module("pip", "install", wheel)
    packages = json.loads(run_module("pip", "list", "--format=json"))
    if any(package["name"] == "torch" for package in packages):
        sys.exit(f"Installing {wheel.name} without extras also installed PyTorch.")

    record_path = work_directory / "detections.jsonl"
    run_module("multibox", "predict", TEST_IMAGE, "--json", record_path)
    labels = [item["label"] for item in json.loads(record_path.read_bytes())["detections"]]
    if EXPECTED_LABEL not in labels:
        sys.exit(f"Expected a {EXPECTED_LABEL} in {TEST_IMAGE.name}, but detected {labels}.")
    print(f"{wheel.name} is {megabytes:.2f} MB and predicts without PyTorch.")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        check_wheel(Path(temporary_directory))
