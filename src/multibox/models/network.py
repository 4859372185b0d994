"""`Network`: the detector class that combines a backbone, a neck, a head and priors."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from math import log2
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from multibox.boxes.ops import Size
from multibox.models.backbones.pretrained import Backbone
from multibox.models.box_coder import cxcywh_to_xyxy, decode_boxes
from multibox.models.config import Activation, ModelCard
from multibox.models.heads import Head, Predictions
from multibox.models.priors import generate_priors
from multibox.models.scene_gate import SceneGate
from multibox.utils.errors import MultiboxError

MIN_OBJECTNESS = 0.01  # a prior is discarded if an earlier stage scores it below this
_MASKED_LOGIT = -1e4  # gives a score of exactly 0, and fits in float16


class Network(nn.Module):
    """A detector that maps normalized images to predictions for every prior.

    The head may have several stages, as in RefineDet. Each stage before the last classifies
    object versus background, and its boxes are the priors of the next stage.

    Classes added by `keep_classes` have a branch: a separate neck and head on the same backbone.
    """

    priors: Tensor  # the anchors: (P, 4) cx, cy, w, h in input pixels
    mean: Tensor  # (3, 1, 1), subtracted by `normalise`
    std: Tensor  # (3, 1, 1), the divisor in `normalise`

    def __init__(
        self,
        card: ModelCard,
        backbone: Backbone,
        neck: nn.Module,
        head: Callable[[Sequence[int], ModelCard], nn.Module] = Head,
    ) -> None:
        """`head` is called with the channel counts of the neck's feature maps, and the card."""
        super().__init__()
        self.card, self.backbone, self.neck = card, backbone, neck
        maps = self._probe_feature_maps()
        channels = [features.shape[1] for features in maps]
        base_card, *branch_cards = card.split_branches()
        self.head = head(channels, base_card)
        self.branches = nn.ModuleList(
            nn.Sequential(OrderedDict(neck=deepcopy(neck), head=head(channels, branch_card)))
            for branch_card in branch_cards
        )
        self.gates = nn.ModuleDict(
            {str(index): SceneGate(backbone.channels[-1]) for index in card.scene_gates}
        )
        grid_sizes = [(m.shape[3], m.shape[2]) for m in maps[: len(card.priors.levels)]]
        self.strides = [2 ** round(log2(max(card.size) / max(grid))) for grid in grid_sizes]
        self.grid_sizes = grid_sizes  # of the feature maps, for an input of `card.size`
        buffers = {
            "priors": self._generate_priors(grid_sizes, card.size),
            "mean": torch.tensor(card.normalisation.mean)[:, None, None],
            "std": torch.tensor(card.normalisation.std)[:, None, None],
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer.float(), persistent=False)

    def forward(self, images: Tensor) -> tuple[Predictions, ...]:
        """Return the predictions of each stage for (N, 3, H, W) `images` from `normalise`."""
        maps = self.backbone(images)
        stages = self._apply_gate(0, maps, self.head(self.neck(maps)))
        for index, branch in enumerate(self.branches, 1):
            stages = _concat_predictions(stages, self._apply_gate(index, maps, branch(maps)))
        return stages

    def normalise(self, pixels: Tensor) -> Tensor:
        """Convert (N, H, W, 3) RGB `pixels` from 0 to 255 to channels-last (N, 3, H, W) input."""
        images = pixels.float().permute(0, 3, 1, 2)
        if self.card.normalisation.order == "bgr":
            images = images.flip(1)
        return (images - self.mean) / self.std

    def decode(
        self, stages: Sequence[Predictions], priors: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return float32 corner boxes (N, P, 4) in input pixels, and scores (N, P, classes).

        For an input whose size is not `card.size`, pass the `priors` from `make_priors`.
        """
        *earlier, last = stages
        priors = self.priors if priors is None else priors
        scores = compute_probabilities(last.logits, self.card.activation)
        for stage in earlier:
            priors = decode_boxes(stage.offsets, priors)
            objectness = compute_probabilities(stage.logits, self.card.activation)
            scores = scores * (objectness >= MIN_OBJECTNESS)
        return cxcywh_to_xyxy(decode_boxes(last.offsets, priors)), scores

    def make_priors(self, size: Size) -> Tensor:
        """Return the priors of a fully convolutional network for an input of `size`."""
        return self._generate_priors(self.compute_grid_sizes(size), size).to(self.priors.device)

    def compute_grid_sizes(self, size: Size) -> list[Size]:
        """Return the feature map sizes for an input of `size`, if every layer pads its input."""
        width, height = size
        return [((width + s - 1) // s, (height + s - 1) // s) for s in self.strides]

    def copy_to_cpu(self) -> Self:
        """Return a float32 copy on the CPU, in `eval` mode."""
        return deepcopy(self).to("cpu", torch.float32).eval()

    def _apply_gate(
        self, index: int, maps: Sequence[Tensor], stages: tuple[Predictions, ...]
    ) -> tuple[Predictions, ...]:
        """Apply the scene gate of detector `index`, if it has one, to its last stage."""
        if str(index) not in self.gates:
            return stages
        logits = self.gates[str(index)](maps[-1], stages[-1].logits)
        return *stages[:-1], stages[-1]._replace(logits=logits)

    def _generate_priors(self, grid_sizes: Sequence[Size], size: Size) -> Tensor:
        """Return the priors of the base detector, repeated for each branch."""
        priors = self.card.priors
        # The default step, size / cells, changes with the input shape unless the stride divides it.
        if self.card.resize_mode != "stretch":
            priors = priors.with_default_steps(self.strides)
        return torch.cat([generate_priors(priors, grid_sizes, size)] * (1 + len(self.branches)))

    def _probe_feature_maps(self) -> list[Tensor]:
        """Run the backbone and neck on an empty batch, which yields shapes without computation."""
        width, height = self.card.size
        convolutions = (layer for layer in self.modules() if isinstance(layer, nn.Conv2d))
        hooks = [layer.register_forward_pre_hook(_pad_to_fit_kernel) for layer in convolutions]
        try:
            with torch.no_grad():
                extractor = nn.Sequential(self.backbone, self.neck).eval()
                with suppress(RuntimeError, ValueError):  # some layers reject an empty batch
                    return extractor(torch.empty(0, 3, height, width))
                return extractor(torch.zeros(1, 3, height, width))
        except (RuntimeError, AssertionError) as error:
            raise MultiboxError(
                f"{self.card.arch} does not support an input size of {width} x {height} ({error}). "
                "Try a larger size, or a multiple of 32."
            ) from error
        finally:
            self.train()
            for hook in hooks:
                hook.remove()


def _pad_to_fit_kernel(layer: nn.Conv2d, inputs: tuple[Tensor]) -> None:
    """Increase the padding if the feature map is smaller than the kernel, as at small inputs."""
    if isinstance(layer.padding, str):  # "same" or "valid"
        return
    pad_y, pad_x = (
        max(int(layer.padding[axis]), (layer.kernel_size[axis] - size + 1) // 2)
        for axis, size in enumerate(inputs[0].shape[2:])
    )
    layer.padding = (pad_y, pad_x)


def _concat_predictions(
    base: Sequence[Predictions], branch: Sequence[Predictions]
) -> tuple[Predictions, ...]:
    """Concatenate along the prior axis, masking each detector's logits for the other's classes."""
    old, new = base[-1].logits, branch[-1].logits
    old_count, new_count = int(old.shape[-1]) - 1, int(new.shape[-1]) - 1
    old = F.pad(old, (0, new_count), value=_MASKED_LOGIT)
    new = torch.cat([new[..., :1], F.pad(new[..., 1:], (old_count, 0), value=_MASKED_LOGIT)], -1)
    base = *base[:-1], base[-1]._replace(logits=old)
    branch = *branch[:-1], branch[-1]._replace(logits=new)
    return tuple(
        Predictions(torch.cat([a.offsets, b.offsets], 1), torch.cat([a.logits, b.logits], 1))
        for a, b in zip(base, branch, strict=True)
    )


def unwrap_network(module: object) -> Network:
    """Return the `Network` that `module` is or wraps, as DDP and `torch.compile` do."""
    for child in module.modules() if isinstance(module, nn.Module) else ():
        if isinstance(child, Network):
            return child
    raise MultiboxError(
        f"A model must be a path or a network from `multibox.build`, not {type(module).__name__}."
    )


def compute_class_margins(logits: Tensor) -> Tensor:
    """Convert (..., 1 + classes) logits to (..., classes) log-odds against background.

    Sigmoid scores are computed from these margins, so one head supports both activations: a model
    can be fine-tuned with the other one, and the background logit carries over to new classes.
    """
    logits = logits.float()
    return logits[..., 1:] - logits[..., :1]


def compute_probabilities(logits: Tensor, activation: Activation) -> Tensor:
    """Convert (..., 1 + classes) logits to (..., classes) scores."""
    if activation == "softmax":
        return logits.float().softmax(-1)[..., 1:]
    return compute_class_margins(logits).sigmoid()


class ModelStats(NamedTuple):
    parameters: int
    multiply_adds: int  # per image, in convolutions and matrix products
    priors: int


def compute_model_stats(network: Network) -> ModelStats:
    """Count on meta tensors, without computation. Leaves `network` in `eval` mode."""
    from torch.utils.flop_counter import FlopCounterMode

    width, height = network.card.size
    tensors = dict(network.named_parameters()) | dict(network.named_buffers())
    meta_tensors = {name: tensor.detach().to("meta") for name, tensor in tensors.items()}
    images = torch.empty(1, 3, height, width, device="meta")
    with FlopCounterMode(display=False) as counter:
        torch.func.functional_call(network.eval(), meta_tensors, images)
    parameter_count = sum(parameter.numel() for parameter in network.parameters())
    return ModelStats(parameter_count, counter.get_total_flops() // 2, len(network.priors))
