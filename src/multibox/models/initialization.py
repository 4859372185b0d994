"""Weight initialization for a new network: random, from ImageNet, or from another detector."""

from collections.abc import Sequence
from dataclasses import replace
from math import log
from typing import Literal, NamedTuple

import torch

from multibox.models.backbones.pretrained import get_timm_license
from multibox.models.config import ModelCard
from multibox.models.heads import find_heads, view_per_prior
from multibox.models.network import Network
from multibox.models.registry import VariantOptions, build_network, create_card, get_architecture
from multibox.models.transfer import extract_closest_branch, transfer_weights
from multibox.utils.errors import MultiboxError

PRIOR_PROBABILITY = 0.01


class InitializedModel(NamedTuple):
    network: Network
    pretrained: bool
    description: str  # the source of the weights, for display


def create_initial_card(
    arch: str,
    classes: Sequence[str],
    source: ModelCard | None = None,
    *,
    backbone: str | None = None,
    variant: VariantOptions | None = None,
) -> ModelCard:
    """Create the card of a network that will be initialized from `source`, if one is given.

    It inherits the normalization of `source` and, if the architectures match, also the variant,
    input size, priors and activation. `backbone` and `variant` take precedence.
    """
    options = dict(variant or {})
    if "backbone" in options:
        raise MultiboxError(
            f"backbone is not a variant option. Use --backbone {options['backbone']}, "
            "or the backbone argument in Python."
        )
    if backbone is not None:
        if "backbone" not in get_architecture(arch).variant:
            raise MultiboxError(f"{arch} has a fixed backbone: omit --backbone.")
        options["backbone"] = backbone  # the card stores it in `variant`
    if source and source.arch == arch:
        card = create_card(arch, classes, variant=source.variant | options)
        card = replace(card, size=source.size, priors=source.priors, activation=source.activation)
    else:
        card = create_card(arch, classes, variant=options)
    return replace(card, normalisation=source.normalisation) if source else card


def initialize_network(
    card: ModelCard, weights: Network | Literal["imagenet", "none"], name: str | None = None
) -> InitializedModel:
    """Build and initialize a network. Its card inherits `terms` and `seen` from `weights`.

    `name` identifies a source network in the returned description.
    """
    network = build_network(card)
    if card.activation == "sigmoid":
        init_prior_bias(network)
    if isinstance(weights, Network):
        summary = transfer_weights(extract_closest_branch(weights, card.classes), network)
        network.card = replace(card, terms=weights.card.terms, seen=weights.card.seen)
        name = name or f"a trained {weights.card.arch}"
        return InitializedModel(network, True, f"{name} ({summary})")
    if weights == "none":
        return InitializedModel(network, False, "scratch")
    if (timm_name := network.backbone.imagenet) is None:
        description = "scratch: this backbone has no public ImageNet weights"
        return InitializedModel(network, False, description)
    network.backbone.load_pretrained()
    network.card = replace(card, terms=(get_timm_license(timm_name),))
    return InitializedModel(network, True, f"ImageNet ({timm_name})")


@torch.no_grad()
def init_prior_bias(network: Network) -> None:
    """Initialize the heads to small offsets and low scores, for focal loss (Lin et al., 2017)."""
    for head in find_heads(network.head):
        for layer in head.get_box_layers() + head.get_class_layers():
            layer.weight.mul_(0.1)
        for layer in head.get_class_layers():
            _, bias = view_per_prior(layer, head.logits_per_prior)
            bias[:, 0] = -log(PRIOR_PROBABILITY)  # the background logit


@torch.no_grad()
def reset_class_margins(network: Network) -> None:
    """Give every class a constant low score, instead of the mean of a source's classes.

    An added class would otherwise keep firing on those classes, which its dataset rarely shows.
    """
    head = find_heads(network.head)[-1]
    for layer in head.get_class_layers():
        weight, bias = view_per_prior(layer, head.logits_per_prior)
        weight[:, 1:] = weight[:, :1]
        bias[:, 1:] = bias[:, :1] + log(PRIOR_PROBABILITY)
