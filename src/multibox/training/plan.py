"""Preparation of a run: its data split, device, resolved configuration and initial network."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median_low
from typing import Literal

import torch
from torch import nn

from multibox.data.dataset import Dataset
from multibox.data.merge import drop_known_classes, get_data_name
from multibox.data.repair.images import verify_images
from multibox.data.splits.holdout import split_train_val
from multibox.data.statistics import DatasetStatistics
from multibox.images.decode import fit_intensity_range
from multibox.loading import is_bundled_name, load_network
from multibox.models.architectures.ssd import TUTORIAL_PRIORS
from multibox.models.backbones.timm_backbone import has_fixed_input
from multibox.models.config import ModelCard
from multibox.models.initialization import (
    create_initial_card,
    initialize_network,
    reset_class_margins,
)
from multibox.models.metadata import BUNDLED_MODELS
from multibox.models.network import Network
from multibox.models.registry import build_network, build_uninitialized_network, get_architecture
from multibox.models.storage import read_network
from multibox.models.training_hashes import TrainingImageHashes
from multibox.models.transfer import extract_closest_branch, transfer_weights
from multibox.run_directory import Run, restore_split
from multibox.training.checkpoint import Checkpoint
from multibox.training.class_overlap import fit_nms_groups
from multibox.training.device import get_device_info, probe_device, should_probe
from multibox.training.distributed import Distributed
from multibox.training.input_policy import (
    extend_training_scale,
    fit_detection_limit,
    measure_training_scale,
)
from multibox.training.options import TrainOptions
from multibox.training.policy import (
    ArchitectureInfo,
    NetworkInfo,
    TrainingConfig,
    resolve_runtime_config,
    resolve_training_config,
    should_fit_priors,
)
from multibox.training.scene_statistics import fit_scene_gate
from multibox.utils.class_names import match_classes
from multibox.utils.errors import MultiboxError

DEFAULT_ARCH, TUTORIAL_ARCH = "nano", "ssd300"

Weights = Network | Literal["imagenet", "none"]


@dataclass(frozen=True)
class Plan:
    options: TrainOptions  # with the resolved values filled in, as saved in settings.json
    config: TrainingConfig
    dataset: Dataset  # with the splits `train` and `val`
    network: Network
    distributed: Distributed
    base_model: Network | None  # with `keep_classes`: the model that gets `network` as a branch
    checkpoint: Checkpoint | None = None
    dropped_classes: tuple[str, ...] = ()  # those of a `--weights` model that the dataset lacks
    new_labels: tuple[int, ...] = ()  # of the classes that the initial detector lacks


def plan_new_run(options: TrainOptions, dataset: Dataset, distributed: Distributed) -> Plan:
    """Load the initial weights, split the data, select the device and apply the policy."""
    # The weights precede the policy: they determine the architecture, and their training images
    # are excluded from validation.
    weights_name = str(options.weights or _get_default_weights(options))
    weights = _load_weights(weights_name)
    source = weights if isinstance(weights, Network) else None
    hashes = TrainingImageHashes.from_card(source.card) if source else TrainingImageHashes()
    base_model = _require_base_model(options, source) if options.keep_classes else None
    if base_model:
        dataset = drop_known_classes(dataset, base_model.card.classes)
    dataset = split_train_val(
        dataset, options.split, options.seed, hashes.__contains__, options.reading
    )
    samples = dataset.splits["train"]
    statistics = DatasetStatistics.from_samples(samples)
    architecture = describe_architecture(_create_base_card(options, dataset, source), weights)

    def resolve(target: Distributed) -> tuple[ModelCard, TrainingConfig]:
        config = resolve_training_config(options, statistics, architecture, get_device_info(target))
        card = replace(architecture.card, size=config.size, priors=config.priors)
        card = replace(card, suppression=fit_detection_limit(card.suppression, statistics))
        if base_model:
            card = replace(card, training_scale=extend_training_scale(card, statistics))
        elif config.resize_mode != "stretch":
            scale = measure_training_scale(statistics, card.classes, bool(config.recipe.crop))
            card = replace(card, resize_mode=config.resize_mode, training_scale=scale)
        return replace(card, activation=config.recipe.activation), config

    if should_probe(options.device, distributed):
        distributed = probe_device(distributed, *resolve(distributed))
    card, config = resolve(distributed)

    is_bundled = is_bundled_name(weights_name) or Path(weights_name) in BUNDLED_MODELS.values()
    source_name = "the bundled model" if is_bundled else None
    initialized = initialize_network(card, weights, source_name)
    network, origin = initialized.network, initialized.description
    if source:
        _restore_coarse_levels(network, source)
    if base_model:
        reset_class_margins(network)
        fit_scene_gate(network, samples + dataset.splits.get("val", []), config.recipe.minutes)
    suppression = fit_nms_groups(card.suppression, samples, len(card.classes))
    network.card = replace(network.card, suppression=suppression)
    notes = {
        "start": (source_name or f"a trained {card.arch}") if base_model else origin,
        "recipe": options.recipe_description,
        "trained on": f"{get_data_name(options.data)}, {len(samples):,} images",
    }
    network.card = replace(network.card, seen=hashes.serialize(samples), notes=notes)

    dropped: tuple[str, ...] = ()
    if source and options.weights and not base_model:
        dropped = _find_missing_classes(source.card.classes, dataset.classes)
    new_classes = _find_missing_classes(card.classes, source.card.classes) if source else ()
    return Plan(
        _fill_in_options(options, weights_name, card, config),
        config,
        dataset,
        network,
        distributed,
        base_model,
        dropped_classes=dropped,
        new_labels=tuple(map(card.classes.index, new_classes)),
    )


def plan_resumed_run(
    options: TrainOptions, dataset: Dataset, distributed: Distributed, run: Run
) -> Plan:
    """Restore the model, recipe and split of `run`. Only the runtime settings are resolved."""
    checkpoint = Checkpoint.load(run.checkpoint)
    card, recipe = checkpoint.card, checkpoint.recipe
    base_model = read_network(run.kept) if options.keep_classes else None
    if base_model:
        dataset = drop_known_classes(dataset, base_model.card.classes)
    if card.classes != dataset.classes:
        raise MultiboxError(
            f"{run.folder} was started with the classes {', '.join(card.classes)}, "
            f"but {dataset.root} now has {', '.join(dataset.classes)}."
        )
    dataset = verify_images(restore_split(run, dataset), reading=options.reading)
    samples = dataset.split("train")

    def resolve(target: Distributed) -> TrainingConfig:
        device = get_device_info(target)
        runtime = resolve_runtime_config(options, recipe, card.size, len(samples), device)
        return TrainingConfig(card.size, card.priors, recipe, runtime, card.resize_mode)

    if should_probe(options.device, distributed):
        distributed = probe_device(distributed, card, resolve(distributed))
    # Images may have been edited since the checkpoint, so they are hashed again.
    hashes = TrainingImageHashes.from_card(card, run).serialize(samples)
    network = build_network(replace(card, seen=hashes))
    config = resolve(distributed)
    return Plan(options, config, dataset, network, distributed, base_model, checkpoint)


def describe_architecture(card: ModelCard, weights: Weights) -> ArchitectureInfo:
    """Collect the policy's input about the model of `card`."""
    definition, backbone = get_architecture(card.arch), card.variant.get("backbone")
    return ArchitectureInfo(
        definition=definition,
        card=card,
        weights="detector" if isinstance(weights, Network) else weights,
        has_dynamic_input=definition.any_size and not (backbone and has_fixed_input(str(backbone))),
        inspect_network=_inspect_network,
    )


def _inspect_network(card: ModelCard) -> NetworkInfo:
    with torch.random.fork_rng(devices=[]):
        network = build_uninitialized_network(card)
    return NetworkInfo(
        has_batch_norm=any(isinstance(m, nn.BatchNorm2d) for m in network.backbone.modules()),
        has_imagenet_weights=network.backbone.imagenet is not None,
        head_fan_in=max(weight[0].numel() for weight in network.head.parameters()),
        is_convolutional=network.grid_sizes == network.compute_grid_sizes(card.size)
        and not any(isinstance(layer, nn.Linear) for layer in network.modules()),
    )


def _get_default_weights(options: TrainOptions) -> str:
    """Return the architecture's trained detector if the options are compatible with it."""
    if options.activation != "sigmoid" or options.variant or options.backbone:
        return "imagenet"
    path = get_architecture(options.arch or DEFAULT_ARCH).weights
    names = (name for name, bundled_path in BUNDLED_MODELS.items() if bundled_path == path)
    return next(filter(is_bundled_name, names), str(path or "imagenet"))


def _load_weights(name: str) -> Weights:
    if name in ("imagenet", "none"):
        return "imagenet" if name == "imagenet" else "none"
    return load_network(name)


def _require_base_model(options: TrainOptions, source: Network | None) -> Network:
    """Return the base model for `--keep-classes`, whose structure the options must not change."""
    if source is None:
        raise MultiboxError("--keep-classes requires a trained detector as --weights.")
    card = source.card
    arch, backbone = options.arch or card.arch, options.backbone
    new = create_initial_card(arch, card.classes, card, backbone=backbone, variant=options.variant)
    variant = get_architecture(card.arch).variant | card.variant  # older cards lack newer options
    if (new.arch, new.variant) != (card.arch, variant) or should_fit_priors(options):
        raise MultiboxError(
            f"--keep-classes reuses the {card.arch} of --weights, "
            "so --arch, --backbone, --variant and --priors cannot change it."
        )
    return source


def _create_base_card(options: TrainOptions, dataset: Dataset, source: Network | None) -> ModelCard:
    """Create the new model's card, before the policy sets its size, priors and activation."""
    classes, samples = dataset.classes, dataset.splits["train"]
    if source and options.keep_classes:  # preprocessing and thresholds must stay the base model's
        return replace(
            source.card.split_branches()[0],
            classes=classes,
            scene_gates=(0,),
            spare_logits=0,
            score=None,
        )

    source_card, is_tutorial = source.card if source else None, options.base_recipe == "tutorial"
    default_arch = TUTORIAL_ARCH if is_tutorial else DEFAULT_ARCH
    arch = options.arch or (source_card.arch if source_card else default_arch)
    card = create_initial_card(
        arch, classes, source_card, backbone=options.backbone, variant=options.variant
    )
    if is_tutorial and not (source_card and source_card.arch == arch):
        if arch != TUTORIAL_ARCH:
            raise MultiboxError(f"--recipe tutorial is for --arch {TUTORIAL_ARCH}, not {arch}.")
        card = replace(card, priors=TUTORIAL_PRIORS)
    # Images deeper than 8 bits share one intensity range, which prediction reuses.
    intensity_range = fit_intensity_range(samples)
    return replace(
        card,
        normalisation=replace(card.normalisation, deep_pixels=intensity_range),
        picture_width=median_low(sample.size[0] for sample in samples),
    )


def _restore_coarse_levels(network: Network, source: Network) -> None:
    """Initialize the levels that `source` lacks from the architecture's own trained detector."""
    card, definition = network.card, get_architecture(network.card.arch)
    lacks_levels = len(source.card.priors.levels) < len(card.priors.levels)
    is_default_variant = source.card.arch == card.arch and card.variant == definition.variant
    if lacks_levels and is_default_variant and definition.weights:
        transfer_weights(load_network(definition.weights), network)
        transfer_weights(extract_closest_branch(source, card.classes), network)


def _find_missing_classes(classes: Sequence[str], available: Sequence[str]) -> tuple[str, ...]:
    matches = match_classes(classes, available)
    return tuple(name for name, match in zip(classes, matches, strict=True) if match is None)


def _fill_in_options(
    options: TrainOptions, weights_name: str, card: ModelCard, config: TrainingConfig
) -> TrainOptions:
    """Replace automatic defaults with their resolved values, so that the options repeat the run."""
    variant, recipe = dict(card.variant), config.recipe
    backbone = variant.pop("backbone", None)
    return replace(
        options,
        arch=card.arch,
        backbone=None if backbone is None else str(backbone),
        variant=variant,
        weights=weights_name,
        size="{}x{}".format(*config.size),
        priors="fitted" if should_fit_priors(options) else "fixed",
        minutes=recipe.minutes,
        epochs=recipe.epochs,
        batch=recipe.batch,
        rate=recipe.learning_rate,
        freeze=recipe.frozen,
        mosaic=recipe.mosaic,
        flip=options.flip_mode,
    )
