"""Time each architecture from JPEG file to boxes, against eager float32 PyTorch.

    python benchmarks/architectures.py IMAGES [ARCH...]

Only the engine differs: both cases use multibox's decoding, resizing and NMS.
"""

from functools import partial
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory

import cyclopts
import torch
from helpers.baselines import list_images, predict_sequentially
from helpers.timing import print_timings, time_cases

import multibox
from multibox.images.decode import read_image
from multibox.images.transforms import resize_image
from multibox.importing.labels import VOC_CLASSES
from multibox.models.heads import Head
from multibox.models.network import compute_model_stats
from multibox.models.registry import BUILTIN_ARCHITECTURES
from multibox.models.storage import save_network
from multibox.utils.options import DEFAULT_SCORE

CANDIDATE_COUNT = 100  # scores above the default threshold, typical of a crowded image


class EagerEngine:
    """An engine that runs the unoptimized network in PyTorch's default memory format."""

    device, precision, batch, workers = "cpu", "fp32", 1, 1

    def __init__(self, network):
        self.network, self.card = network, network.card

    @torch.inference_mode()
    def run(self, pixels):
        images = self.network.normalise(torch.from_numpy(pixels)).contiguous()
        return [output.numpy() for output in self.network.decode(self.network(images))]


@torch.no_grad()
def build_calibrated_network(arch: str, image_path: Path):
    """Build a random network with the activation scale and score sparsity of a trained one."""
    torch.manual_seed(0)
    network = multibox.build(arch, VOC_CLASSES).eval()
    pixels = resize_image(read_image(image_path).pixels, network.card.size)

    def normalize_output(layer, _, output):
        layer.weight /= output.std()
        return output / output.std()

    convolutions = [layer for layer in network.modules() if isinstance(layer, torch.nn.Conv2d)]
    hooks = [layer.register_forward_hook(normalize_output) for layer in convolutions]
    logits = network(network.normalise(torch.from_numpy(pixels)[None]))[-1].logits[0]
    for hook in hooks:
        hook.remove()

    # The increase in each prior's background logit that puts its best class at the threshold.
    odds = (logits[:, 1:] - logits[:, :1]).exp()
    background_margins = (odds.amax(1) / DEFAULT_SCORE - odds.sum(1)).clamp(min=1e-3).log()
    head = [module for module in network.head.modules() if isinstance(module, Head)][-1]
    for layer in head.get_class_layers():
        layer.bias[:: head.logits_per_prior] += background_margins.topk(CANDIDATE_COUNT).values[-1]
    return network


def time_architecture(arch: str, images: Path, rounds: int):
    network = build_calibrated_network(arch, *list_images(images, 1))
    with TemporaryDirectory() as directory:
        save_network(network, Path(directory, "model.safetensors"))
        detector = multibox.load(directory, device="cpu")
    eager_detector = multibox.Detector(EagerEngine(network))
    multiply_adds = compute_model_stats(network).multiply_adds
    paths = list_images(images, ceil(1e10 / multiply_adds))
    engine_name = f"multibox, {detector.engine.precision}"
    cases = {
        "eager float32": partial(predict_sequentially, eager_detector.predict, paths),
        engine_name: partial(predict_sequentially, detector.predict, paths),
    }
    durations = time_cases(cases, rounds)
    box_count = len(detector.predict(paths[0]))
    print_timings(f"{arch}: {box_count} boxes in the first image", durations, len(paths))
    gigaflops = 2e-9 * multiply_adds * len(paths) / min(durations.values())
    print(f"  {gigaflops:.0f} GFLOP/s in the faster case")


def main(images: Path, *archs: str, rounds: int = 3):
    for arch in archs or BUILTIN_ARCHITECTURES:
        time_architecture(arch, images, rounds)


if __name__ == "__main__":
    cyclopts.run(main)
