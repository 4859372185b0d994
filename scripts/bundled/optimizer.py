"""Muon (Jordan et al., 2024) for hidden dense weights, and AdamW for the other parameters."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from multibox.models.heads import find_heads

WEIGHT_DECAY = 0.05
MOMENTUM = 0.95
MAX_GRADIENT_NORM = 5.0
ADAMW_UPDATE_RMS = 0.2  # Muon's update is scaled to it, so that one learning rate suits both


class MuonAdamW:
    """`torch.optim.Muon` takes no convolution kernels, and does not batch weights of one shape.

    The schedule is the tensor `lr_factor`, so that a CUDA graph can replay `step`.
    """

    def __init__(self, model: nn.Module, get_peak_lr: Callable[[str], float]) -> None:
        named = {name: p for name, p in model.named_parameters() if p.requires_grad}
        heads = find_heads(model)
        outputs = {
            layer.weight for h in heads for layer in h.get_box_layers() + h.get_class_layers()
        }
        self._parameters = list(named.values())
        device = self._parameters[0].device
        self.lr_factor = torch.zeros((), device=device)
        self._muon_groups, adamw_groups = defaultdict(list), defaultdict(list)
        for name, parameter in named.items():
            is_dense = parameter.dim() > 1 and parameter.shape[1] > 3  # not depthwise, or the stem
            # DINOv2 was trained with AdamW, and is fine-tuned best with it.
            if is_dense and parameter not in outputs and not name.startswith("tuned_blocks"):
                self._muon_groups[get_peak_lr(name), parameter.shape].append(parameter)
            else:
                weight_decay = WEIGHT_DECAY * (parameter.dim() > 1)
                adamw_groups[get_peak_lr(name), weight_decay].append(parameter)
        groups = [
            {"params": group, "peak_lr": lr, "lr": self.lr_factor.clone(), "weight_decay": decay}
            for (lr, decay), group in adamw_groups.items()
        ]
        self._adamw = torch.optim.AdamW(
            groups, betas=(0.9, 0.99), fused=True, capturable=device.type == "cuda"
        )
        self._momenta = [
            torch.zeros(len(group), shape[0], shape[1:].numel(), device=device)
            for (_, shape), group in self._muon_groups.items()
        ]

    @torch.no_grad()
    def step(self) -> None:
        """Update the parameters from their gradients, and clear those."""
        nn.utils.clip_grad_norm_(self._parameters, MAX_GRADIENT_NORM)
        for group in self._adamw.param_groups:
            group["lr"].copy_(group["peak_lr"] * self.lr_factor)
        self._adamw.step()
        for (key, group), momentum in zip(self._muon_groups.items(), self._momenta, strict=True):
            lr, shape = key[0] * self.lr_factor, key[1]
            gradients = torch.stack([parameter.grad for parameter in group]).flatten(2)
            updates = orthogonalize(
                gradients.lerp(momentum.lerp_(gradients, 1 - MOMENTUM), MOMENTUM)
            )
            updates = updates.float() * (ADAMW_UPDATE_RMS * max(gradients.shape[1:]) ** 0.5)
            for parameter, update in zip(group, updates, strict=True):
                parameter -= lr * update.reshape(shape).add(parameter, alpha=WEIGHT_DECAY)
        for parameter in self._parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        return {"adamw": self._adamw.state_dict(), "momenta": self._momenta}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._adamw.load_state_dict(state["adamw"])
        self._momenta = state["momenta"]


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of (N, rows, columns) near 1, by Newton-Schulz iteration."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = F.normalize(matrices.mT if is_tall else matrices, dim=(1, 2)).bfloat16()
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x.mT if is_tall else x
