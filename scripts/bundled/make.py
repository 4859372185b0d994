"""Make the bundled models from COCO train2017 and VOC07+12.

    python scripts/bundled/make.py VOCdevkit coco --out runs/bundled

Run the same command again to resume. docs/bundled-model.md describes the method.
"""

import json
import logging
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import torch
from cyclopts import run
from image_bank import ImageBank
from networks import Student, Teacher, create_dinov2
from shards import IMAGE_SIZE, pack_datasets
from torch.nn import BatchNorm2d, Conv2d
from trainer import Stage, continue_training, train_students, train_teacher

import multibox
from multibox.loading import load_card
from multibox.models.config import Score
from multibox.models.initialization import init_prior_bias
from multibox.models.metadata import encode_graph_metadata
from multibox.models.network import Network
from multibox.models.onnx_graph import export_weightless_graph
from multibox.models.registry import build_uninitialized_network
from multibox.models.storage import save_tensors
from multibox.utils.system import configure_allocator

logger = logging.getLogger(__name__)

TEACHER_FRACTION = 0.2  # of the minutes
BACKBONE_KERNEL_RMS = 0.04  # the scale that the `fast` recipe's learning rates suit
DEFAULT_SCORE = 0.35  # the best mean F1 on the two holdouts
TRAINED_ON = "COCO train2017, VOC07+12 trainval and synthetic backgrounds"
LICENSES = (
    "PASCAL VOC2007 and VOC2012; the images are from Flickr, under their owners' terms",
    "COCO; the labels are CC BY 4.0, and the images are from Flickr, under their owners' terms",
)


def main(
    voc: Path,
    coco: Path,
    *,
    out: Path,
    minutes: float = 25,
    archs: tuple[str, ...] = ("nano", "pico"),
    weights: str | None = None,
    exclude: tuple[Path, ...] = (),
) -> None:
    """Train detectors for COCO's 80 classes, and write each as OUT/ARCH.safetensors.

    Args:
        voc: VOCdevkit, with VOC2007 and VOC2012.
        coco: COCO 2017, with splits `train` and `val`.
        out: The directory for the shards, the checkpoints and the models.
        minutes: The training time, summed over resumed runs.
        archs: Any of `nano`, `pico` and `small`. The teacher copies the first one's backbone.
        weights: A model to train further on the labels alone, which suits a CPU. By default a
            DINOv2 teacher is trained and distilled into `archs`, which needs a GPU with 80 GB.
        exclude: Other datasets, whose near-duplicates must not be trained on.
    """
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%X")
    configure_allocator()
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    classes, shard_sizes = prepare_shards(voc, coco, exclude, out / "shards")
    bank = ImageBank(out / "shards", shard_sizes, device)
    if weights:
        network = multibox.build(load_card(weights).arch, classes, weights=weights)
        networks = [network.to(device, memory_format=torch.channels_last)]
        stage = Stage(out / "network.pt", minutes, batch_size=32, initial_size=256)
        continue_training(network, bank, stage)
    else:
        networks = [multibox.build(arch, classes, weights="imagenet") for arch in archs]
        distill(networks, bank, out, minutes)
    for network in networks:
        save_model(network, voc, out / f"{network.card.arch}.safetensors")


def prepare_shards(
    voc: Path, coco: Path, excluded_paths: tuple[Path, ...], directory: Path
) -> tuple[list[str], dict[str, int]]:
    """Write the shards unless they exist. Return the classes, and the image count by file name."""
    manifest_path = directory / "manifest.json"
    if not manifest_path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        classes, shard_sizes = pack_datasets(voc, coco, excluded_paths, directory)
        manifest_path.write_text(json.dumps({"classes": classes, "shard_sizes": shard_sizes}))
    manifest = json.loads(manifest_path.read_text())
    return manifest["classes"], manifest["shard_sizes"]


def distill(networks: list[Network], bank: ImageBank, directory: Path, minutes: float) -> None:
    """Train a teacher, then train `networks` on its predictions and on DINOv2's features."""
    for network in networks:
        network.card = replace(network.card, activation="sigmoid", resize_mode="dynamic")
        init_prior_bias(network)
    teacher = Teacher(create_dinov2(pretrained=True), networks[0])
    students = torch.nn.ModuleList(map(Student, networks))
    for model in (teacher, students):
        model.to(bank.device, memory_format=torch.channels_last)
    stage = Stage(directory / "teacher.pt", TEACHER_FRACTION * minutes, batch_size=128)
    train_teacher(teacher, networks[0], bank, stage)
    stage = Stage(directory / "students.pt", minutes - stage.minutes, batch_size=256)
    train_students(students, teacher, bank, stage)


@torch.no_grad()
def rescale_kernels(backbone: torch.nn.Module) -> None:
    """Scale the kernels to `BACKBONE_KERNEL_RMS`, without changing the backbone's output.

    Before batch norm, a kernel's scale only sets its effective learning rate.
    """
    layers = [m for m in backbone.modules() if isinstance(m, Conv2d | BatchNorm2d)]
    for convolution, norm in pairwise(layers):
        if isinstance(norm, BatchNorm2d):
            scale = BACKBONE_KERNEL_RMS / convolution.weight.square().mean().sqrt()
            old_std = (norm.running_var + norm.eps).sqrt()
            convolution.weight *= scale
            norm.running_mean *= scale
            norm.running_var *= scale**2
            norm.weight *= (norm.running_var + norm.eps).sqrt() / (scale * old_std)


def save_model(trained: Network, voc: Path, path: Path) -> None:
    """Write float16 kernels, the graph, the licenses and the score on VOC2007 test."""
    rescale_kernels(trained.backbone)
    state = trained.state_dict()
    tensors = {name: value.half() if value.dim() == 4 else value for name, value in state.items()}
    network = build_uninitialized_network(trained.card).eval()
    network.load_state_dict(tensors)  # so that it is scored as it is stored
    scores = multibox.evaluate(voc, network, split="test", metric="voc07", precision="fp32")
    logger.info("VOC2007 test: mAP50 %.3f", scores.map)
    card = replace(
        network.card,
        score=Score(scores.metric, scores.map, "test", scores.images),
        notes={"trained on": TRAINED_ON},
        default_score=DEFAULT_SCORE,
        picture_width=IMAGE_SIZE,
        terms=tuple(dict.fromkeys([*LICENSES, *network.card.terms])),
    )
    metadata = card.to_metadata() | encode_graph_metadata(export_weightless_graph(network))
    save_tensors(tensors, metadata, path, overwrite=True)


if __name__ == "__main__":
    run(main)
