"""Compare the mAP50 of the default engine and of exports with that of float32 PyTorch.

python benchmarks/engine_accuracy.py MODEL DATA [EXPORT.onnx ...]
"""

from pathlib import Path

import cyclopts

import multibox
from multibox.data.loading import load_dataset
from multibox.evaluation.metrics import compute_scores
from multibox.evaluation.predictions import predict_samples
from multibox.inference.engines.torch_engine import TorchEngine
from multibox.loading import resolve_model_path
from multibox.models.storage import read_network


def main(model: Path, data: Path, *exports: Path, split: str = "test", device: str = "auto"):
    dataset = load_dataset(data)
    samples = dataset.split(split)
    torch_engine = TorchEngine(read_network(resolve_model_path(model)), device, "fp32")
    default_detector = multibox.load(model, device=device)
    detectors = {
        "PyTorch, fp32": multibox.Detector(torch_engine),
        f"default engine, {default_detector.engine.precision}": default_detector,
    } | {path.name: multibox.load(path) for path in exports}
    print(f"mAP50 on {len(samples)} images of {split}")
    reference_map = None
    for name, detector in detectors.items():
        detections = predict_samples(detector, samples)
        mean_ap = compute_scores(samples, detections, dataset.classes, "voc").map
        reference_map = mean_ap if reference_map is None else reference_map
        print(f"  {name:24} {mean_ap:.4f} {mean_ap - reference_map:+.4f}")


if __name__ == "__main__":
    cyclopts.run(main)
