"""`multibox.build` and `multibox.save`: networks for a custom training loop."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from torch import nn

from multibox.loading import load_network
from multibox.models.initialization import create_initial_card, initialize_network
from multibox.models.metadata import check_model_suffix, read_card
from multibox.models.network import Network, unwrap_network
from multibox.models.onnx_graph import save_with_graph
from multibox.models.registry import VariantOptions, resize_card
from multibox.models.training_hashes import TrainingImageHashes
from multibox.training.data.dataset import DetectionDataset
from multibox.utils.errors import MultiboxError
from multibox.utils.files import check_output_file
from multibox.utils.options import Model, SizeOption
from multibox.utils.paths import StrPath


def build(
    arch: str,
    classes: Sequence[str],
    *,
    weights: Model | None = None,
    backbone: str | None = None,
    size: SizeOption | None = None,
    variant: VariantOptions | None = None,
) -> Network:
    """Build a detector as a plain `nn.Module`, for a custom training loop.

    Args:
        arch: An architecture name from `multibox models`.
        classes: The class names, without background.
        weights: The model to initialize from, `bundled` for the bundled model, or `imagenet` for
            a pretrained backbone only. By default, or with `none`, the weights are random.
        backbone: The timm name of a backbone that replaces the architecture's default.
        size: The input size: one number, or width and height. Defaults to the size of `weights`,
            or else of the architecture.
        variant: Architecture-specific options, such as `{"sfam": False}`.
    """
    source: Network | Literal["imagenet", "none"] = "imagenet" if weights == "imagenet" else "none"
    if weights not in (None, "none", "imagenet"):
        source = load_network(weights)
    source_card = source.card if isinstance(source, Network) else None
    card = create_initial_card(arch, classes, source_card, backbone=backbone, variant=variant)
    if size is not None:
        card = resize_card(card, size)
    # The new card stretches images, as `DetectionDataset` does, which changes the default step.
    if (
        isinstance(source, Network)
        and source.card.arch == arch
        and source.card.resize_mode != "stretch"
    ):
        card = replace(card, priors=card.priors.with_default_steps(source.strides))
    return initialize_network(card, source).network


def save(network: nn.Module, path: StrPath, *, trained_on: DetectionDataset | None = None) -> Path:
    """Save a network as a model file, which every command accepts.

    Args:
        network: A network from `build`, on any device. Its weights are not modified.
        path: The `.safetensors` file to write. An existing file is overwritten only if it is a
            model with the same architecture and classes.
        trained_on: The training dataset. Hashes of its images are recorded in the file and in
            `network.card`, so that `evaluate` can exclude those images.
    """
    network, path = unwrap_network(network), Path(path)
    card = network.card

    def is_same_model(existing_path: Path) -> bool:
        try:
            existing = read_card(existing_path)
        except MultiboxError:
            return False
        return (existing.arch, existing.classes) == (card.arch, card.classes)

    check_model_suffix(path)
    check_output_file(path, is_same_model)
    if trained_on is not None:
        hashes = TrainingImageHashes.from_card(card).serialize(trained_on.samples)
        network.card = replace(card, seen=hashes)
    save_with_graph(network, path, is_same_model)
    return path
