"""One training step: the forward pass, the loss, the weight update and the EMA."""

from copy import deepcopy
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from multibox.boxes.ops import Size
from multibox.inference.engines.torch_engine import DTYPES
from multibox.models.network import Network
from multibox.models.registry import build_uninitialized_network
from multibox.training.acceleration import Forward, accelerate_network, optimize_for_cpu
from multibox.training.data.augmentation import AUGMENTATIONS
from multibox.training.data.batches import Batch
from multibox.training.distributed import Distributed
from multibox.training.loss import compute_loss
from multibox.training.optimizer import Optimizer, extract_prefixed
from multibox.training.probe import Predict
from multibox.training.recipes import Recipe

_EMA_WINDOW = 0.05  # fraction of the steps so far, so that the average suits any run length


class EMA:
    """An exponential moving average of a network's weights and batch norm statistics."""

    def __init__(self, source: Network) -> None:
        self.network = deepcopy(source).eval()
        self._averages, self._sources = _get_float_tensors(self.network), _get_float_tensors(source)

    def update(self, step_count: int) -> None:
        weight = min(1.0, 1 / (_EMA_WINDOW * step_count))
        torch._foreach_lerp_(self._averages, self._sources, weight)


class TrainStep:
    def __init__(
        self,
        network: Network,
        recipe: Recipe,
        distributed: Distributed,
        precision: str,
        use_compile: bool = False,
    ) -> None:
        self.network = network.to(distributed.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.recipe, self.step_count = recipe, 0
        self.transform_state: dict[str, Tensor] = {}  # of the flip and the refit, for checkpoints
        self._ema = EMA(network) if recipe.ema else None
        self._optimizer = Optimizer(network, recipe, scale_loss=precision == "fp16")
        self._distributed, self._use_compile = distributed, use_compile
        self._dtype = DTYPES[precision]
        self._forward: Forward | None = None
        self._priors_by_size = {network.card.size: network.priors}

    @property
    def has_dynamic_shapes(self) -> bool:
        """Whether the input size may vary. Compiled code and CUDA graphs need static shapes."""
        return self._distributed.device.type == "cpu" and not self._use_compile

    @property
    def output_network(self) -> Network:
        """The network to validate and save: the EMA, if the recipe has one."""
        return self._ema.network if self._ema else self.network

    @cached_property
    def optimized_network(self) -> Network:
        """The layers that a step runs. Frozen weights must not change after the first access."""
        is_cpu = self._distributed.device.type == "cpu"
        return optimize_for_cpu(self.network, self._dtype) if is_cpu else self.network

    def step(self, batch: Batch, progress: float) -> Tensor:
        """Train on `batch`. Return the (2,) class and box loss, without synchronizing."""
        device, world_size = self._distributed.device, self._distributed.world_size
        # An asynchronous copy is safe only from pinned memory, which only CUDA batches use.
        is_pinned = device.type == "cuda"
        pixels = batch.pixels.to(device, non_blocking=is_pinned)
        color_params = batch.color_params.to(device, non_blocking=is_pinned)
        targets = batch.targets.to(device, non_blocking=is_pinned)
        if distort_color := AUGMENTATIONS[self.recipe.augmentation].distort_color:
            pixels = distort_color(pixels, color_params)
        images = normalize_rows(self.network, pixels).to(self._dtype)
        with self.autocast():
            if self._forward is None:
                network = self.optimized_network
                self._forward = accelerate_network(network, images, world_size, self._use_compile)
            stages = self._forward(images)
        priors = self.get_priors((images.shape[3], images.shape[2]))
        loss = compute_loss(stages, priors, targets, self.recipe)
        self._optimizer.step(loss.total, progress)
        self.step_count += 1
        if self._ema:
            self._ema.update(self.step_count)
        return torch.stack(loss).detach()

    def create_predictor(self) -> Predict:
        """Return a function that runs a snapshot of `output_network` on canvases of any size."""
        network = deepcopy(self.output_network).eval()

        @torch.no_grad()
        def predict(pixels: Tensor) -> tuple[Tensor, Tensor]:
            priors = self.get_priors((pixels.shape[2], pixels.shape[1]))
            with self.autocast():
                stages = network(normalize_rows(network, pixels.to(self._distributed.device)))
            boxes, scores = network.decode(stages, priors)
            return boxes.cpu(), scores.cpu()

        return predict

    def has_finite_weights(self) -> bool:
        return bool(nn.utils.get_total_norm(_get_float_tensors(self.network), torch.inf).isfinite())

    def state_dict(self) -> dict[str, Tensor]:
        state = {"steps": torch.tensor(self.step_count), "random": torch.get_rng_state()}
        for prefix, network in self._get_networks_by_prefix().items():
            state |= network.state_dict(prefix=prefix)
        state |= {f"transforms/{name}": value for name, value in self.transform_state.items()}
        return state | self._optimizer.state_dict()

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for prefix, network in self._get_networks_by_prefix().items():
            network.load_state_dict(extract_prefixed(prefix, state))
        self._optimizer.load_state_dict(state)
        self.transform_state = extract_prefixed("transforms/", state)
        self.step_count = int(state["steps"])
        torch.set_rng_state(state["random"])

    def autocast(self) -> torch.autocast:
        dtype = None if self._dtype == torch.float32 else self._dtype
        device_type = self._distributed.device.type
        return torch.autocast(device_type, dtype, dtype is not None, cache_enabled=False)

    def get_priors(self, size: Size) -> Tensor:
        """Return the priors for an input of `size`, which crops and progressive resizing change."""
        if size not in self._priors_by_size and self.network.card.resize_mode == "dynamic":
            self._priors_by_size[size] = self.network.make_priors(size)
        elif size not in self._priors_by_size:
            with torch.random.fork_rng(devices=[]):
                network = build_uninitialized_network(replace(self.network.card, size=size))
            self._priors_by_size[size] = network.priors.to(self._distributed.device)
        return self._priors_by_size[size]

    def _get_networks_by_prefix(self) -> dict[str, Network]:
        return {"network/": self.network} | ({"average/": self._ema.network} if self._ema else {})


def normalize_rows(network: Network, pixels: Tensor) -> Tensor:
    """Compute `network.normalise(pixels)` a row at a time, which is ten times as fast on a CPU.

    PyTorch vectorizes only along the last axis, which would have just the 3 channels.
    """
    if network.card.normalisation.order == "bgr":
        pixels = pixels.flip(3)
    mean, std = (values.flatten().repeat(pixels.shape[2]) for values in (network.mean, network.std))
    return (pixels.flatten(2) - mean).div_(std).view(pixels.shape).permute(0, 3, 1, 2)


def _get_float_tensors(network: Network) -> list[Tensor]:
    return [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]
