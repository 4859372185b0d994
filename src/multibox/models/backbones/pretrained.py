"""The backbone base class, and pretrained ImageNet weights from timm."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from multibox.models.config import Normalisation
from multibox.models.hub import fetch_hub_file
from multibox.models.layers import SkipInit
from multibox.utils.errors import MultiboxError, summarize_error

logger = logging.getLogger(__name__)

_TIMM_BATCH_NORM_EPS = 1e-5


class Backbone(nn.Module):
    """Maps normalized images to a list of feature maps, finest first."""

    channels: Sequence[int]  # the channel count of each feature map
    imagenet: str | None = None  # timm's name for the pretrained weights, if any are public

    def load_pretrained(self) -> None:
        """Load the weights that `imagenet` names."""
        assert self.imagenet is not None
        self.load_imagenet(create_pretrained_model(self.imagenet).state_dict())

    def load_imagenet(self, weights: dict[str, Tensor]) -> None:
        """Load this backbone's layers from the state dict of timm's classifier."""
        raise NotImplementedError


def copy_layers(module: nn.Module, weights: dict[str, Tensor], names: Iterable[str]) -> None:
    """Load the convolutions and batch norms of `module`, in order, from timm's layers `names`.

    A layer that is narrower than timm's takes the leading channels.
    """
    layers = (layer for layer in module.modules() if isinstance(layer, nn.Conv2d | nn.BatchNorm2d))
    for layer, name in zip(layers, names, strict=True):
        state = {
            key: weights[f"{name}.{key}"][tuple(map(slice, tensor.shape))]
            for key, tensor in layer.state_dict().items()
        }
        if isinstance(layer, nn.BatchNorm2d):  # compensate for a different epsilon
            variance = state["running_var"]
            correction = ((variance + layer.eps) / (variance + _TIMM_BATCH_NORM_EPS)).sqrt()
            state["weight"] = state["weight"] * correction
        layer.load_state_dict(state)


def resolve_timm_name(name: str) -> str:
    """Validate a timm model name, and strip a hub prefix such as `hf-hub:timm/`."""
    import timm

    name = re.sub("^(hf[-_]hub:)?timm/", "", name)
    if timm.is_model(name):
        with suppress(RuntimeError):  # the model has no weights with this tag
            timm.get_pretrained_cfg(name)
            return name
    suggestions = get_close_matches(name, {*timm.list_models(), *timm.list_pretrained()}, n=3)
    hint = f" Did you mean {' or '.join(suggestions)}?" if suggestions else ""
    raise MultiboxError(f"timm has no backbone named {name!r}.{hint}")


def find_timm_config(name: str) -> Any:
    """Return timm's `PretrainedCfg` for `name`, or `None`, as for a built-in backbone."""
    import timm

    with suppress(MultiboxError):
        return timm.get_pretrained_cfg(resolve_timm_name(name))
    return None


def get_timm_normalization(name: str) -> Normalisation | None:
    """Return the normalization that the pretrained weights `name` expect, if timm has them."""
    if (config := find_timm_config(name)) is None:
        return None
    mean, std = ((255 * np.resize(values, 3)).round(6) for values in (config.mean, config.std))
    return Normalisation(tuple(mean.tolist()), tuple(std.tolist()))


def get_timm_license(name: str) -> str:
    """Describe the license of the pretrained weights `name`, for `ModelCard.terms`."""
    config = find_timm_config(name)
    text = f"timm's weights for {name} ({config.license or 'license not stated'})"
    is_imagenet = re.search(r"in\d+k", config.tag or "")
    return f"{text}, trained on ImageNet, whose terms are for research" if is_imagenet else text


def create_pretrained_model(name: str, **options: Any) -> nn.Module:
    """Create timm's model `name` with pretrained weights, which are downloaded on first use."""
    import timm

    config = find_timm_config(name)
    try:
        if (repo_id := config.hf_hub_id) and not config.hf_hub_filename:
            message = f"Downloading ImageNet weights from huggingface.co/{repo_id}"
            path = fetch_hub_file(repo_id, "model.safetensors", lambda: logger.info(message))
            options["pretrained_cfg_overlay"] = {"file": str(path), "custom_load": False}
        else:
            logger.info("timm will download the weights of %s, unless they are cached.", name)
        with torch.random.fork_rng(devices=[]), SkipInit(), _suppress_timm_warnings():
            return timm.create_model(name, pretrained=True, **options)
    except Exception as error:  # the hub client, its HTTP library and timm share no base class
        raise MultiboxError(
            f"Could not load the weights of {name} ({summarize_error(error)}). Try again, or pass "
            "a model file as --weights, or train from scratch with --weights none."
        ) from error


@contextmanager
def _suppress_timm_warnings() -> Iterator[None]:
    """Suppress timm's warning that the classifier's weights are unused, which is expected."""
    timm_logger = logging.getLogger("timm")
    level = timm_logger.level
    timm_logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        timm_logger.setLevel(level)
