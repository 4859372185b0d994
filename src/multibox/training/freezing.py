"""Freezing layers, and checking that the unfrozen batch norm layers can train at a batch size."""

from collections.abc import Sequence

import torch
from torch import nn

from multibox.boxes.ops import Size
from multibox.models.network import Network
from multibox.utils.errors import MultiboxError, make_unknown_name_error

_EARLY_STRIDE = 4


def freeze_layers(network: Network, parts: Sequence[str]) -> None:
    """Freeze the weights and statistics of `parts`. Call this after `network.train()`."""
    modules = dict(network.named_modules())
    for part in parts:
        if part == "early":
            layers = _find_early_layers(network)
        elif part == "batch-norm":
            layers = [layer for layer in modules.values() if isinstance(layer, nn.BatchNorm2d)]
        elif part in modules:
            layers = [modules[part]]
        elif part == "none":
            layers = []
        else:
            top_level = [name for name in modules if name and name.count(".") < 2]
            choices = ["early", "batch-norm", "none", *top_level]
            raise make_unknown_name_error("part to freeze", part, choices)
        for layer in layers:
            layer.requires_grad_(False).eval()
    if not any(weight.requires_grad for weight in network.parameters()):
        raise MultiboxError("--freeze leaves nothing to train.")


def check_batch_size(network: Network, batch_size: int, world_size: int) -> None:
    """Raise if `network` cannot train on `batch_size` images across `world_size` processes."""
    if batch_size < world_size:
        raise MultiboxError(f"--batch {batch_size} is smaller than the {world_size} processes.")
    if batch_size >= 2 * world_size:
        return
    # One image's 1 x 1 feature map has no variance. A neck tolerates that, but not a backbone.
    for layer, size in _trace_output_sizes(network).items():
        if isinstance(layer, nn.BatchNorm2d) and layer.training and size == (1, 1):
            width, height = network.card.size
            raise MultiboxError(
                f"At {width} x {height}, batch norm cannot train on one image at a time. "
                f"Use a larger --size, or a --batch of {2 * world_size} or more."
            )


def _find_early_layers(network: Network) -> list[nn.Module]:
    """Return the backbone's layers up to stride 4: the most expensive, and the most generic."""
    min_width = network.card.size[0] // _EARLY_STRIDE - 1
    sizes = _trace_output_sizes(network)
    indices = [index for index, (width, _) in enumerate(sizes.values()) if width >= min_width]
    # The whole prefix is returned, to include squeeze-and-excitation layers with 1 x 1 outputs.
    # Training those would require a backward pass through the frozen layers after them.
    return list(sizes)[: max(indices, default=-1) + 1]


def _trace_output_sizes(network: Network) -> dict[nn.Module, Size]:
    """Return the output size of each backbone convolution and batch norm, in execution order."""
    width, height = network.card.size
    sizes = {}

    def record_size(layer: nn.Module, _: object, output: torch.Tensor) -> None:
        sizes[layer] = (output.shape[-1], output.shape[-2])

    layers = [m for m in network.backbone.modules() if isinstance(m, nn.Conv2d | nn.BatchNorm2d)]
    hooks = [layer.register_forward_hook(record_size) for layer in layers]
    with torch.no_grad():  # an empty batch and cloned buffers leave the statistics unchanged
        torch.func.functional_call(
            network.backbone,
            {name: buffer.clone() for name, buffer in network.backbone.named_buffers()},
            network.mean.new_empty(0, 3, height, width),
        )
    for hook in hooks:
        hook.remove()
    return sizes
