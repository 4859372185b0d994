"""Compare training throughput from JPEG files with torchvision's reference training setup.

    python benchmarks/training.py VOCdevkit --arch ssd300 [--device cuda]

Each case runs in a separate process with the same batch size and loader workers, random initial
weights and no frozen layers. multibox uses the `paper` recipe with its image cache disabled.
"""

import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from tempfile import TemporaryDirectory

from cyclopts import run
from helpers.timing import get_peak_memory_gb

import multibox
from multibox.data.loading import load_dataset

SSD300_FLOPS = 3 * 2 * 31.374e9  # per image; the backward pass costs twice the forward pass


@dataclass(frozen=True)
class BenchmarkConfig:
    data: str
    arch: str
    device: str
    batch: int
    workers: int
    seconds: float


def train_multibox(config, compiled):
    with TemporaryDirectory() as out:
        training_run = multibox.train(
            config.data,
            arch=config.arch,
            recipe="paper",
            weights="none",
            rate=1e-4,
            split="trainval",
            minutes=(config.seconds + 15 + 60 * compiled) / 60,
            batch=config.batch,
            workers=config.workers,
            device=config.device,
            cache=0,
            compile=compiled,
            out=out,
        )
        history = training_run.read_history()
    return summarize_run([(row["step"], 60 * row["minutes"]) for row in history], config.batch)


def train_torchvision(config, autocast):
    from helpers.reference_training import iter_training_steps

    dataset = load_dataset(config.data)
    steps = iter_training_steps(
        dataset, config.arch, config.device, config.batch, config.workers, autocast
    )
    timestamps = []
    while len(timestamps) < 3 or timestamps[-1][1] - timestamps[0][1] < config.seconds:
        next(steps)
        timestamps.append((len(timestamps), time.monotonic()))
    return summarize_run(timestamps, config.batch)


def summarize_run(timestamps, batch):
    """Return images/s, and the peak host and GPU memory in GB.

    `timestamps` holds (step, seconds) pairs, of which the first third is discarded as warm-up.
    """
    import torch

    (first_step, start), (last_step, end) = timestamps[len(timestamps) // 3], timestamps[-1]
    gpu_memory = torch.cuda.max_memory_reserved() / 1e9
    return batch * (last_step - first_step) / (end - start), get_peak_memory_gb(), gpu_memory


def measure_peak_flops(config):
    """Return the FLOP/s of a large bf16 matrix multiplication."""
    import torch

    side = 2048 if config.device == "cpu" else 8192
    matrix = torch.randn(side, side, dtype=torch.bfloat16, device=config.device)
    best = 0
    for _ in range(5):
        start = time.perf_counter()
        [matrix @ matrix for _ in range(10)][-1][0, 0].item()
        best = max(best, 20 * side**3 / (time.perf_counter() - start))
    return best


def run_in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main(
    data: str, arch: str = "ssd300", device: str = "cpu", seconds: float = 20, compile: bool = False
):
    batch = 32 if device != "cpu" else 8 if arch == "ssd300" else 16
    config = BenchmarkConfig(data, arch, device, batch, 0 if device == "cpu" else 14, seconds)
    results = {
        "torchvision, float32": run_in_new_process(train_torchvision, config, False),
        "torchvision, autocast": run_in_new_process(train_torchvision, config, True),
        "multibox": run_in_new_process(train_multibox, config, compile),
    }
    print(f"\n{arch} on {device}, batch {batch}")
    multibox_speed = results["multibox"][0]
    for name, (case_speed, memory, gpu_memory) in results.items():
        memory_text = f"{memory:.1f} GB" + f" + {gpu_memory:.1f} on the GPU" * (gpu_memory > 0)
        print(
            f"  {name:22} {case_speed:8.2f} images/s  "
            f"multibox speedup {multibox_speed / case_speed:5.2f}x  peak {memory_text}"
        )
    if arch == "ssd300":
        peak = run_in_new_process(measure_peak_flops, config)
        utilization = multibox_speed * SSD300_FLOPS / peak
        print(f"  {utilization:.0%} of the bf16 peak of {peak / 1e9:,.0f} GFLOP/s")


if __name__ == "__main__":
    run(main)
