"""Resolve a `model` argument to a file, a card or a network."""

from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from multibox.boxes.ops import Size
from multibox.importing.torchvision_weights import TORCHVISION_WEIGHTS, fetch_torchvision_model
from multibox.models.config import ModelCard
from multibox.models.hub import get_hub_name
from multibox.models.metadata import BUNDLED_MODEL_PATH, BUNDLED_MODELS, read_card
from multibox.models.migrations import read_v1_image_hashes
from multibox.run_directory import Run
from multibox.utils.dependencies import require_extra
from multibox.utils.errors import MultiboxError
from multibox.utils.options import Model
from multibox.utils.paths import StrPath

if TYPE_CHECKING:
    from multibox.importing.hub_model import HubModel
    from multibox.models.network import Network


def resolve_model(model: Model | None) -> Path | Network:
    """Return the model's file, or the caller's own network, which must not be modified."""
    if model is None or isinstance(model, str | PathLike):
        return resolve_model_path(model)
    from multibox.models.network import unwrap_network

    return unwrap_network(model)


def resolve_model_path(model: StrPath | None) -> Path:
    """Return the file for a path, a run directory or a model name. `None` is the bundled model."""
    if name := get_hub_name(model):
        from multibox.models.hub_repository import Repository

        if hub_path := Repository(name).fetch_multibox_model():
            return hub_path
        raise MultiboxError(
            f"{name}: a transformers model can predict, but cannot be fine-tuned or exported. "
            "Generate labels with it (`multibox label --model ...`), and train on those."
        )
    path = BUNDLED_MODEL_PATH if model is None else Path(model)
    if path.is_dir():
        path = Run(path).model
    if path.is_file():
        return path
    if str(model) in BUNDLED_MODELS:
        return BUNDLED_MODELS[str(model)]
    if str(model) in TORCHVISION_WEIGHTS:
        return fetch_torchvision_model(str(model))
    names = ", ".join([*BUNDLED_MODELS, *TORCHVISION_WEIGHTS])
    hint = "" if path.suffix else f" Named models: {names}."
    raise MultiboxError(f"{path}: no such model file.{hint}")


def is_bundled_name(model: Model | None) -> bool:
    """Return whether `model` names a bundled model. A local run of that name takes precedence."""
    if not isinstance(model, str) or model not in BUNDLED_MODELS:
        return False
    return resolve_model_path(model) == BUNDLED_MODELS[model]


def open_hub_model(model: Model | None, size: Size | None = None) -> HubModel | None:
    """Open the transformers detector `hf:OWNER/NAME`. Return `None` for any other model."""
    if not (name := get_hub_name(model)):
        return None
    from multibox.models.hub_repository import Repository

    if (repository := Repository(name)).fetch_multibox_model():
        return None
    require_extra("hub", name)
    from multibox.importing.hub_model import HubModel

    return HubModel(repository, size)


def load_card(model: Model | None) -> ModelCard:
    if hub_model := open_hub_model(model):
        return hub_model.card
    source = resolve_model(model)
    return read_card(source) if isinstance(source, Path) else source.card


def load_network(model: Model | None) -> Network:
    """Return a network that the caller may modify, on the CPU in float32 and `eval` mode."""
    from multibox.models.storage import read_network

    source = resolve_model(model)
    if not isinstance(source, Path):
        return source.copy_to_cpu()
    network = read_network(source)
    network.card = replace(network.card, seen=network.card.seen or read_v1_image_hashes(source))
    return network
