"""Conversion of another project's checkpoint to a `Network`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from multibox.importing.checkpoint import Checkpoint, read_checkpoint
from multibox.importing.labels import UNUSED, Classes, guess_dataset, resolve_class_names
from multibox.importing.layer_names import translate_key
from multibox.importing.projects import PROJECTS, PriorPreset, Project, recover_tutorial_priors
from multibox.models.heads import find_heads, view_per_prior
from multibox.models.network import Network
from multibox.models.registry import build_uninitialized_network, create_card
from multibox.utils.class_names import format_names
from multibox.utils.errors import MultiboxError

_SUPPORTED = f"Supported: {', '.join(project.name for project in PROJECTS)}."


class _MismatchError(Exception):
    """The checkpoint differs from the project that it resembles most."""


def convert_checkpoint(
    path: Path, classes: Classes | None = None, size: int | None = None, priors: str | None = None
) -> Network:
    """Convert a checkpoint. The card's notes `origin` and `assumed` describe the conversion."""
    checkpoint = read_checkpoint(path)
    project = _identify_project(checkpoint, path)
    try:
        tensors = _rename_tensors(checkpoint.tensors, project)
        class_count = _count_classes(tensors)
        dataset = guess_dataset(class_count)
        names = resolve_class_names(dataset if classes is None else classes, class_count)
        preset, assumptions = _select_preset(project, path, size, priors, dataset)
        if classes is None:
            assumptions.append(f"{dataset.upper() if dataset else 'numbered'} classes (--classes)")
        if checkpoint.priors is not None:
            if stored_priors := recover_tutorial_priors(checkpoint.priors):
                preset = preset._replace(priors=stored_priors)
            else:
                assumptions.append("the tutorial's priors, as the stored ones are not on its grid")
        notes = {"origin": f"Imported from {path.name}: {project.name}"}
        if assumptions:
            notes["assumed"] = ", ".join(assumptions)
        used_names = [name for name in names if name != UNUSED]
        card = replace(
            create_card(project.arch, used_names, preset.size, project.infer_variant(tensors)),
            priors=preset.priors,
            normalisation=project.normalization,
            suppression=project.suppression,
            spare_logits=class_count - len(used_names),
            notes=notes,
        )
        network = build_uninitialized_network(card)
        _load_tensors(network, tensors)
    except _MismatchError as error:
        message = f"{path}: resembles {project.name}, but {error}. {_SUPPORTED}"
        raise MultiboxError(message) from error
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise MultiboxError(f"{path}: some weights are NaN or infinite, so training diverged.")
    _move_unused_logits_last(network, names)
    return network.eval()


def _identify_project(checkpoint: Checkpoint, path: Path) -> Project:
    """Return the project that matches the most keys. It must match more than half of them."""
    keys = checkpoint.tensors

    def score_project(project: Project) -> tuple[int, bool]:
        match_count = sum(translate_key(key, project.layers) is not None for key in keys)
        return match_count, project.from_numpy == checkpoint.from_numpy

    project = max(PROJECTS, key=score_project)
    if 2 * score_project(project)[0] <= len(keys):
        content = f"{len(keys)} tensors ({format_names(keys)})" if keys else "no tensors"
        raise MultiboxError(f"{path}: unknown detector with {content}. {_SUPPORTED}")
    return project


def _rename_tensors(tensors: Mapping[str, Tensor], project: Project) -> dict[str, Tensor]:
    if unexpected := [key for key in tensors if translate_key(key, project.layers) is None]:
        raise _MismatchError(f"it has unexpected keys: {format_names(unexpected)}")
    renamed: dict[str, Tensor] = {}
    for key, tensor in tensors.items():
        first = renamed.setdefault(str(translate_key(key, project.layers)), tensor)
        if first is not tensor and not torch.equal(first, tensor):
            raise _MismatchError(f"{key!r} differs from another copy of the same shared layer")
    return renamed


def _count_classes(tensors: Mapping[str, Tensor]) -> int:
    """Infer the class count, without background, from the last stage's output channels."""
    for key in ("head.{}.0.1.bias", "head.{}.0.bias", "head.detect.{}.0.bias"):
        boxes, classes = tensors.get(key.format("boxes")), tensors.get(key.format("classes"))
        if boxes is not None and classes is not None and 2 * classes.numel() >= boxes.numel() > 0:
            return 4 * classes.numel() // boxes.numel() - 1
    raise _MismatchError("it has no box and class heads")


def _select_preset(
    project: Project, path: Path, size: int | None, priors: str | None, dataset: str | None
) -> tuple[PriorPreset, list[str]]:
    """Return the preset that the options, file name and class count imply, and those inferences.

    Raises if several of one size remain, because the wrong priors give wrong boxes.
    """
    candidates = [
        preset
        for preset in project.presets
        if size in (None, preset.size) and priors in (None, preset.dataset)
    ]
    if not candidates:
        choices = _format_presets(project.presets)
        raise MultiboxError(f"{path}: {project.name} supports only {choices}.")
    numbers = re.findall(r"\d+", path.name)  # the projects put the input size in the file name
    matches = [preset for preset in candidates if str(preset.size) in numbers] or candidates
    matches = [preset for preset in matches if preset.dataset == dataset] or matches
    best = matches[0]
    if any(preset.size == best.size and preset.priors != best.priors for preset in matches):
        raise MultiboxError(
            f"{path}: the checkpoint does not record which priors of {project.name} it was trained "
            f"with. Pass {_format_presets(matches)}, as in its training configuration."
        )
    assumptions = []
    if any(preset.size != best.size for preset in candidates):
        assumptions.append(f"an input of {best.size} pixels (--size)")
    if any(preset.dataset != best.dataset for preset in candidates):
        assumptions.append(f"{str(best.dataset).upper()}'s prior sizes (--priors)")
    return best, assumptions


def _format_presets(presets: Sequence[PriorPreset]) -> str:
    return ", or ".join(
        f"--size {preset.size}" + (f" --priors {preset.dataset}" if preset.dataset else "")
        for preset in presets
    )


def _load_tensors(network: Network, tensors: Mapping[str, Tensor]) -> None:
    """Load `tensors` strictly, except that shapes may differ in dimensions of size 1."""
    state = network.state_dict()
    targets = {key: state[key] for key in state if not key.endswith("num_batches_tracked")}
    if missing := [key for key in targets if key not in tensors]:
        raise _MismatchError(f"it has no weights for {format_names(missing)}")
    if unexpected := [key for key in tensors if key not in targets]:
        raise _MismatchError(f"it has unexpected weights for {format_names(unexpected)}")
    for key, target in targets.items():
        if (source := tensors[key]).squeeze().shape != target.squeeze().shape:
            raise _MismatchError(f"{key!r} has shape {[*source.shape]}, not {[*target.shape]}")
        target.copy_(source.reshape(target.shape))


@torch.no_grad()
def _move_unused_logits_last(network: Network, names: Sequence[str]) -> None:
    """Reorder the class layers, because `Head` expects spare logits after the class logits."""
    order = [0, *sorted(range(1, len(names) + 1), key=lambda row: names[row - 1] == UNUSED)]
    for layer in find_heads(network.head)[-1].get_class_layers():
        for tensor in view_per_prior(layer, len(order)):
            tensor.copy_(tensor[:, order])
