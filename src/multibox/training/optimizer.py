"""The weight update: loss scaling, gradient clipping, the learning rate schedule and the step.

It calls the functional form of PyTorch's optimizers, because their classes import the compiler,
which takes 2 seconds: much of a short run.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from multibox.models.network import Network
from multibox.training.recipes import Recipe


class Optimizer:
    def __init__(self, network: Network, recipe: Recipe, scale_loss: bool) -> None:
        """Set `scale_loss` for fp16, where small gradients would otherwise underflow."""
        self._recipe = recipe
        self._parameters = [weight for weight in network.parameters() if weight.requires_grad]
        self._scaler = torch.GradScaler(network.priors.device.type, enabled=scale_loss)
        self._update: Any = _FusedUpdate(_build_parameter_groups(network, recipe), recipe.optimiser)

    def step(self, loss: Tensor, progress: float) -> None:
        """Backpropagate `loss` and update the weights, at the learning rate for `progress`."""
        recipe = self._recipe
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self._update)
        if recipe.clip_value is not None:
            nn.utils.clip_grad_value_(self._parameters, recipe.clip_value)
        if recipe.clip_norm is not None:
            nn.utils.clip_grad_norm_(self._parameters, recipe.clip_norm)
        self._scaler.step(self._update, recipe.get_lr_factor(progress))
        self._scaler.update()
        for weight in self._parameters:
            weight.grad = None

    def state_dict(self) -> dict[str, Tensor]:
        state = {f"scaler/{k}": torch.tensor(v) for k, v in self._scaler.state_dict().items()}
        for index, moments in enumerate(self._update.state.values()):
            state |= {f"optimiser/{index}/{name}": value for name, value in moments.items()}
        return state

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for index, moments in enumerate(self._update.state.values()):
            for name, value in extract_prefixed(f"optimiser/{index}/", state).items():
                moments[name].copy_(value)
        if scaler_state := extract_prefixed("scaler/", state):
            self._scaler.load_state_dict({k: value.item() for k, value in scaler_state.items()})


class _FusedUpdate:
    """Fused AdamW or SGD, with the attributes that `GradScaler` requires of an optimizer."""

    # The scaler then sets `found_inf`, with which the kernels skip a step without synchronizing.
    _step_supports_amp_scaling = True

    def __init__(self, param_groups: list[dict[str, Any]], algorithm: str) -> None:
        self.param_groups, self._is_adam = param_groups, algorithm == "adamw"
        weights = (weight for group in param_groups for weight in group["params"])
        self.state = {weight: self._create_state(weight) for weight in weights}

    @torch.no_grad()
    def step(self, lr_factor: float) -> None:
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                self._update_weights(weights, lr_factor * group["peak_lr"], group["weight_decay"])

    def _create_state(self, weight: Tensor) -> dict[str, Tensor]:
        # Fused kernels pair elements by memory offset, and `zeros_like` keeps the layout.
        names = ("exp_avg", "exp_avg_sq") if self._is_adam else ("momentum_buffer",)
        state = {name: torch.zeros_like(weight) for name in names}
        return state | {"step": weight.new_zeros(())} if self._is_adam else state

    def _update_weights(self, weights: list[Any], lr: float, weight_decay: float) -> None:
        grads = [weight.grad for weight in weights]
        state = zip(*(self.state[weight].values() for weight in weights), strict=True)
        options: dict[str, Any] = {"lr": lr, "weight_decay": weight_decay, "maximize": False}
        options |= {"fused": True, "found_inf": getattr(self, "found_inf", None)}
        if self._is_adam:
            means, variances, steps = map(list, state)
            options |= {"beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "amsgrad": False}
            adamw(weights, grads, means, variances, [], steps, **options)
        else:
            (momenta,) = map(list, state)
            sgd(weights, grads, momenta, momentum=0.9, dampening=0, nesterov=False, **options)


def extract_prefixed(prefix: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors whose names start with `prefix`, with the prefix removed."""
    return {name.removeprefix(prefix): state[name] for name in state if name.startswith(prefix)}


def _build_parameter_groups(network: Network, recipe: Recipe) -> list[dict[str, Any]]:
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for name, weight in network.named_parameters():
        if weight.requires_grad:
            peak_lr = recipe.learning_rate
            peak_lr *= recipe.backbone_lr_factor if name.startswith("backbone.") else 1
            peak_lr *= recipe.bias_lr_factor if name.endswith(".bias") else 1
            peak_lr *= recipe.head_lr_factor if name.startswith("head.") else 1
            peak_lr *= recipe.class_lr_factor if name.startswith("head.classes.") else 1
            has_decay = weight.dim() > 1 or recipe.decay_biases
            groups.setdefault((peak_lr, recipe.weight_decay * has_decay), []).append(weight)
    return [
        {"params": weights, "peak_lr": peak_lr, "weight_decay": weight_decay}
        for (peak_lr, weight_decay), weights in groups.items()
    ]
