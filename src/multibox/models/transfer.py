"""Weight transfer between networks, for fine-tuning and for adding classes."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from multibox.models.box_coder import SIZE_VARIANCE
from multibox.models.config import ModelCard, Suppression
from multibox.models.heads import find_heads, view_per_prior
from multibox.models.network import Network
from multibox.models.registry import build_uninitialized_network
from multibox.utils.class_names import format_names, match_classes
from multibox.utils.errors import MultiboxError


@torch.no_grad()
def transfer_weights(source: Network, target: Network) -> str:
    """Copy tensors of matching name and shape, and class weights by class name. Return a summary.

    Between different architectures, only the backbone is copied.
    """
    same_arch = source.card.arch == target.card.arch
    source_state, target_state = source.state_dict(), target.state_dict()
    matching = {
        name: tensor
        for name, tensor in source_state.items()
        if name in target_state
        and target_state[name].shape == tensor.shape
        and not name.startswith("gates.")
        and (same_arch or name.startswith("backbone."))
    }
    backbone_keys = {name for name in target_state if name.startswith("backbone.")}
    if same_arch and source.card.variant == target.card.variant:
        backbone_keys &= source_state.keys()  # a source with fewer levels has a shorter backbone
    if len(backbone_keys & matching.keys()) < len(backbone_keys) / 2:
        raise MultiboxError(
            f"--weights: this {source.card.arch} does not have the backbone that the new "
            f"{target.card.arch} uses. Use --weights imagenet."
        )
    target.load_state_dict(matching, strict=False)
    if not same_arch:
        return f"{len(matching)} backbone tensors; the neck and head are new"
    _rescale_box_layers(source, target)
    matched_count = _copy_class_weights(source, target)
    summary = f"{matched_count} of {len(target.card.classes)} classes matched by name"
    if dropped_count := len(source.card.classes) - matched_count:
        summary += f", {dropped_count} dropped"
    new_count = sum(
        not name.startswith(("head.", "gates.")) for name in target_state.keys() - matching
    )
    return f"{summary}; {new_count} tensors are new" if new_count else summary


def _rescale_box_layers(source: Network, target: Network) -> None:
    """Adjust the copied box layers so that they decode to the same boxes with the new priors."""
    layers = (find_heads(network.head)[0].get_box_layers() for network in (source, target))
    levels = source.card.priors.levels, target.card.priors.levels
    for old_layer, new_layer, old_level, new_level in zip(*layers, *levels, strict=False):
        if old_layer.weight.shape == new_layer.weight.shape:
            ratio = torch.tensor(old_level.shapes) / torch.tensor(new_level.shapes)  # (priors, 2)
            weight, bias = view_per_prior(new_layer, 4)
            weight[:, :2] *= ratio[..., None, None, None]
            bias[:, :2] *= ratio
            bias[:, 2:] += ratio.log() / SIZE_VARIANCE


def _copy_class_weights(source: Network, target: Network) -> int:
    """Copy the last stage's class weights by name, and return the number of matched classes."""
    matches = match_classes(target.card.classes, source.card.classes)
    source_rows = [0, *(None if match is None else 1 + match for match in matches)]
    old_head, new_head = find_heads(source.head)[-1], find_heads(target.head)[-1]
    for layers in zip(old_head.get_class_layers(), new_head.get_class_layers(), strict=False):
        old_tensors = view_per_prior(layers[0], old_head.logits_per_prior)
        new_tensors = view_per_prior(layers[1], new_head.logits_per_prior)
        for old, new in zip(old_tensors, new_tensors, strict=True):
            if old[:, 0].shape == new[:, 0].shape:
                # A new class starts as the mean of the old ones, a weak class-agnostic detector.
                mean = old[:, 1 : 1 + len(source.card.classes)].mean(1)
                for index, row in enumerate(source_rows):
                    new[:, index] = mean if row is None else old[:, row]
    return len(matches) - matches.count(None)


def add_branch(base: Network, branch: Network) -> Network:
    """Combine `base` with `branch`, which was trained on the frozen backbone of `base`.

    No weights of `base` change, so its detections are preserved exactly. Distillation would
    preserve them only on images that resemble the new training data.
    """
    old, new = base.card, branch.card
    index = 1 + len(old.branches)  # among the detectors
    card = replace(
        new,
        classes=old.classes + new.classes,
        branches=(*old.branches, len(new.classes)),
        scene_gates=old.scene_gates + (index,) * len(new.scene_gates),
        spare_logits=old.spare_logits,
        default_score=old.default_score,
        class_thresholds=old.class_thresholds,
        branch_thresholds=old.branch_thresholds | dict.fromkeys(new.classes, new.default_score),
        suppression=_merge_suppression(old, new),
        notes=new.notes | {"added": f"{format_names(new.classes)}. The mAP covers only these"},
    )
    network = build_uninitialized_network(card)
    branch_state = _get_neck_and_head_state(branch, f"branches.{len(old.branches)}.")
    for gate in branch.gates.values():
        branch_state |= gate.state_dict(prefix=f"gates.{index}.")
    network.load_state_dict(base.state_dict() | branch_state)
    return network.eval()


def _merge_suppression(old: ModelCard, new: ModelCard) -> Suppression:
    """Return the NMS settings of `old`, with the groups of both cards and the higher limits."""
    # No labels show whether an old and a new class can overlap, so they share no NMS group.
    old_groups = old.suppression.get_class_groups(len(old.classes))
    new_groups = [
        1 + max(old_groups) + g for g in new.suppression.get_class_groups(len(new.classes))
    ]
    limits = {}
    for name in ("top_k", "max_per_class", "max_detections"):
        values = getattr(old.suppression, name), getattr(new.suppression, name)
        limits[name] = None if None in values else max(values)  # None is unlimited
    return old.suppression.replace(**limits).with_class_groups([*old_groups, *new_groups])


def extract_closest_branch(network: Network, classes: Sequence[str]) -> Network:
    """Return the base detector or branch that has the most of `classes`, as a separate network."""
    if not network.card.branches:
        return network
    cards = network.card.split_branches()
    unmatched_counts = [match_classes(classes, card.classes).count(None) for card in cards]
    index = unmatched_counts.index(min(unmatched_counts))
    extracted = build_uninitialized_network(cards[index])
    state = _get_neck_and_head_state(network.branches[index - 1] if index else network)
    extracted.load_state_dict(network.backbone.state_dict(prefix="backbone.") | state)
    return extracted.eval()


def _get_neck_and_head_state(detector: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    state = detector.state_dict()
    return {prefix + name: state[name] for name in state if name.startswith(("neck.", "head."))}
