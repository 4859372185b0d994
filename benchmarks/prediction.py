"""Time SSD300 from JPEG files to boxes, against torchvision's SSD300 with the same weights.

python benchmarks/prediction.py runs/ssd300 IMAGES [--device cuda]
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import cyclopts
import torch
from helpers.baselines import build_torchvision_ssd300, list_images, read_tensor
from helpers.timing import get_peak_memory_gb, print_timings, time_cases

import multibox
from multibox.loading import resolve_model_path
from multibox.models.storage import read_network
from multibox.utils.parallel import batched
from multibox.utils.system import get_cpu_count


def main(model: Path, images: Path, *, device: str = "cpu", score: float = 0.01):
    on_gpu = device != "cpu"
    baseline = build_torchvision_ssd300(read_network(resolve_model_path(model)), score).to(device)
    detector = multibox.load(model, device=device)
    fp32_detector = multibox.load(model, device=device, precision="fp32")
    baseline_name = "torchvision, autocast" if on_gpu else "torchvision"

    @torch.inference_mode()
    def predict_baseline(tensors):
        with torch.autocast(torch.device(device).type, enabled=on_gpu):
            return [output["boxes"].cpu() for output in baseline(tensors)]

    def predict_baseline_directory(paths):
        with ThreadPoolExecutor(get_cpu_count()) as pool:
            tensors = pool.map(partial(read_tensor, device=device), paths)
            return [predict_baseline(batch) for batch in batched(tensors, 32 if on_gpu else 1)]

    paths = list_images(images, 100 if on_gpu else 5)
    baseline_counts = [len(predict_baseline([read_tensor(path, device)])[0]) for path in paths]
    detections = detector.predict(paths, score=score)
    print(f"Detections: torchvision {sum(baseline_counts)}, multibox {sum(map(len, detections))}")
    cases = {
        baseline_name: lambda: [predict_baseline([read_tensor(path, device)]) for path in paths],
        "multibox, fp32": lambda: [fp32_detector.predict(path, score=score) for path in paths],
        "multibox": lambda: [detector.predict(path, score=score) for path in paths],
    }
    print_timings(f"Single images on {device}", time_cases(cases), len(paths))

    directory_paths = list_images(images, 1536 if on_gpu else 8)
    cases = {
        baseline_name: lambda: predict_baseline_directory(directory_paths),
        "multibox": lambda: detector.predict(directory_paths, score=score),
    }
    print_timings(f"Directory on {device}", time_cases(cases, rounds=3), len(directory_paths))
    print(f"\nPeak memory over all cases: {get_peak_memory_gb():.1f} GB")


if __name__ == "__main__":
    cyclopts.run(main)
