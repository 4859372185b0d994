"""The architecture registry. Importing it does not import PyTorch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING

import msgspec

from multibox.models.config import ModelCard, Variant
from multibox.utils.errors import MultiboxError, make_unknown_name_error
from multibox.utils.options import SizeOption, parse_size

if TYPE_CHECKING:
    from importlib.metadata import EntryPoints

    from multibox.models.architectures.base import Member
    from multibox.models.network import Network

VariantOptions = Mapping[str, bool | int | str]  # a `Variant` before validation

# Maps each name to the module in `architectures` that defines it as an upper-case constant.
BUILTIN_ARCHITECTURES = {
    "nano": "nano",
    "pico": "nano",
    "small": "nano",
    "ssd300": "ssd",
    "ssd512": "ssd",
    "ssdlite320": "ssdlite",
    "dssd321": "dssd",
    "fssd300": "fssd",
    "refinedet320": "refinedet",
    "rfbnet300": "rfbnet",
    "m2det320": "m2det",
    "pelee304": "pelee",
}

_registered: dict[str, "Member"] = {}


def register(design: "Member") -> "Member":
    """Register a custom architecture under its name, for this process.

    For the command line, declare it in your package's `multibox.members` entry point group.
    """
    if design.name in BUILTIN_ARCHITECTURES:
        raise MultiboxError(f"{design.name} is a built-in architecture. Choose another name.")
    _registered[design.name] = design
    return design


def list_architectures() -> list[str]:
    """Return the names of the built-in, registered and installed architectures, in that order."""
    plugins = sorted(_find_plugins().names)
    return list(dict.fromkeys([*BUILTIN_ARCHITECTURES, *_registered, *plugins]))


def get_architecture(arch: str) -> "Member":
    if module := BUILTIN_ARCHITECTURES.get(arch):
        return getattr(import_module(f"multibox.models.architectures.{module}"), arch.upper())
    if arch in _registered:
        return _registered[arch]
    if arch in (plugins := _find_plugins()).names:
        return register(replace(plugins[arch].load(), name=arch))
    error = make_unknown_name_error("architecture", arch, list_architectures())
    raise MultiboxError(f"{error} A custom architecture must be installed or registered.")


def create_card(
    arch: str,
    classes: Sequence[str],
    size: SizeOption | None = None,
    variant: VariantOptions | None = None,
) -> ModelCard:
    """Create a card with the defaults of `arch`, overridden by `size` and `variant`."""
    architecture = get_architecture(arch)
    if isinstance(classes, str) or not classes or len(set(classes)) < len(classes):
        raise MultiboxError(f"classes must be a non-empty list of unique names, not {classes!r}.")
    options = architecture.variant | _validate_variant(variant or {}, architecture)
    normalization = architecture.normalisation
    if options.get("backbone") != architecture.variant.get("backbone"):
        from multibox.models.backbones.pretrained import get_timm_normalization

        normalization = get_timm_normalization(str(options["backbone"])) or normalization
    card = ModelCard(
        arch=arch,
        classes=tuple(classes),
        size=(architecture.side, architecture.side),
        priors=architecture.priors,
        normalisation=normalization,
        suppression=architecture.suppression,
        variant=options,
    )
    return card if size is None else resize_card(card, size)


def resize_card(card: ModelCard, size: SizeOption) -> ModelCard:
    """Change the input size. The priors scale with it, unless the architecture has `any_size`."""
    from multibox.models.priors import resize_priors

    new_size = parse_size(size)
    if get_architecture(card.arch).any_size:
        return replace(card, size=new_size)
    return replace(card, size=new_size, priors=resize_priors(card.priors, card.size, new_size))


def build_network(card: ModelCard) -> "Network":
    """Build the network that `card` describes, with random weights."""
    return get_architecture(card.arch).assemble(card)


def build_uninitialized_network(card: ModelCard) -> "Network":
    """Build a network with uninitialized weights, to inspect it or to load a full state dict."""
    from multibox.models.layers import SkipInit

    with SkipInit():
        return build_network(card)


def _find_plugins() -> "EntryPoints":
    from importlib.metadata import entry_points

    return entry_points(group="multibox.members")


def _validate_variant(options: VariantOptions, architecture: "Member") -> Variant:
    """Convert each option to the type of its default. The command line passes strings."""
    variant, subject = {}, f"{architecture.name} variant option"
    for name, value in options.items():
        if name not in architecture.variant:
            choices = [option for option in architecture.variant if option != "backbone"]
            raise make_unknown_name_error(subject, name, choices or ["(none)"])
        try:
            variant[name] = msgspec.convert(value, type(architecture.variant[name]), strict=False)
        except msgspec.ValidationError as error:
            raise MultiboxError(f"{subject} {name}={value!r}: {error}.") from error
        if type(count := variant[name]) is int and count < 1:
            raise MultiboxError(f"{subject} {name} must be at least 1, not {count}.")
    return variant
