"""Time the bundled model on a list of images, against another version's code and weights.

    python benchmarks/release.py IMAGES --baseline RELEASE/src

Each version runs in its own process, and they take turns. The first list includes loading the
model, with an empty cache and then with a warm one.
"""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import cyclopts
from helpers.baselines import list_images
from helpers.timing import WARMUP_IMAGE_COUNT, print_timings, time_cases

import multibox
from multibox.inference.engines.compiled_graph import get_cpu_precisions

# It uses only the API that all versions share. For each input line, it predicts every image once.
WORKER_PROGRAM = """
import sys, multibox, psutil
precision, *paths = sys.argv[1:]
detector = multibox.load(device="cpu", precision=precision)
for mode in sys.stdin:
    if mode.strip() == "list":
        detector.predict(paths)
    else:
        for path in paths:
            detector.predict(path)
    print(psutil.Process().memory_info().rss // 10**6, flush=True)
"""


@contextmanager
def start_worker(source: Path, cache_directory: str, arguments: list[str]):
    """Yield a function that runs one pass in a worker process, and returns its memory in MB."""
    environment = os.environ | {"PYTHONPATH": str(source), "MULTIBOX_CACHE": cache_directory}
    command = [sys.executable, "-P", "-c", WORKER_PROGRAM, *arguments]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, text=True) as process:

        def run_pass(mode):
            print(mode, file=process.stdin, flush=True)
            return int(process.stdout.readline())

        yield run_pass


def main(
    images: Path,
    *,
    baseline: Path,
    precisions: tuple[str, ...] = (),
    count: int = 100,
    rounds: int = 7,
    single_images: bool = False,
):
    """Run the comparison. `--single-images` also measures one call per image."""
    paths = list(map(str, list_images(images, count)))
    sources = {"baseline": baseline, "multibox": Path(multibox.__file__).parents[1]}
    for precision in precisions or get_cpu_precisions():
        with TemporaryDirectory() as cache_directory, ExitStack() as stack:
            print(f"\nFirst list, {precision}")
            workers = {}
            for name, source in sources.items():
                for cache_state in ("cold", "warm"):
                    context = start_worker(source, cache_directory, [precision, *paths])
                    workers[name] = stack.enter_context(context)
                    start = perf_counter()
                    memory = workers[name]("list")
                    seconds = perf_counter() - start
                    print(f"  {name}, {cache_state} cache: {seconds:.2f} s, {memory} MB")
            for _ in range(WARMUP_IMAGE_COUNT // count):
                workers["multibox"]("list")
            for mode in ("list", "single")[: 1 + single_images]:
                cases = {name: partial(run_pass, mode) for name, run_pass in workers.items()}
                print_timings(f"Repeated, {mode}, {precision}", time_cases(cases, rounds), count)
            print("  Memory, MB:", {name: run_pass("list") for name, run_pass in workers.items()})


if __name__ == "__main__":
    cyclopts.run(main)
