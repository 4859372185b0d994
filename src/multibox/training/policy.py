"""The training policy: input size, priors, recipe and runtime settings for a run.

`resolve_training_config` is a pure function: it reads no files, hardware, clock or random state.
Each field is decided once. A `train` option takes precedence over a recipe override, and a recipe
override over the rules here.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import ceil, inf, prod, sqrt
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from multibox.boxes.ops import Size
from multibox.data.statistics import DatasetStatistics
from multibox.models.config import ModelCard, Priors, ResizeMode
from multibox.models.registry import resize_card
from multibox.training.input_policy import (
    REFERENCE_MINUTES,
    check_levels_cover_objects,
    choose_crop_side,
    choose_input_size,
    fit_priors,
    select_levels,
)
from multibox.training.options import TrainOptions
from multibox.training.recipes import (
    LENGTH_FIELDS,
    TUTORIAL_RECIPE,
    Recipe,
    build_paper_recipe,
    limit_batch_size,
)
from multibox.utils.errors import MultiboxError
from multibox.utils.options import DEFAULT_MINUTES, Precision, select_precision

if TYPE_CHECKING:
    from multibox.models.architectures.base import Member

# Run length. A long run has time to train every layer, and amortizes `torch.compile`.
LONG_RUN_IMAGES = 250_000
LONG_RUN_MINUTES = 180  # the time of nano for that many images, on two slow cores
# Converts epochs and steps to minutes. A constant (two fast cores), so that runs are reproducible.
IMAGES_PER_MINUTE = LONG_RUN_IMAGES / 60

# The fast recipe. On a CPU, larger batches add little throughput, and short runs need the steps.
CPU_BATCH, GPU_BATCH, MIN_BATCH_PER_PROCESS = 8, 32, 4
LEARNING_RATE, LEARNING_RATE_WITHOUT_BATCH_NORM = 2e-3, 3e-4
LR_SCALING_BATCH = 16  # above this batch size, the learning rate scales with its square root
# Limit on learning rate x head fan-in, which bounds the change of a logit in one Adam step because
# ReLU outputs are non-negative. SSD300 is stable just below it.
MAX_LOGIT_STEP = 4.0
MAX_CLASS_INIT_IMAGES, MAX_CLASS_INIT_FRACTION = 192, 0.1  # the fraction is of the run's images
ZOOM_PRESETS = "fast", "gentle", "steady"  # the augmentations that can keep the aspect ratio
GENTLE_ZOOM_MAX_MINUTES = 10  # a shorter fine-tuning run concentrates on scales near its data's
OUTER_ZOOM_PROBABILITY = 0.16  # enough for other distances; more costs box precision
STEADY_CROP_OUTER_ZOOM_PROBABILITY = 0.24  # small objects of one size generalize the least
IDENTITY_ZOOM, STEADY_IDENTITY_ZOOM = 0.2, 0.75  # probabilities
CROP_LOW_RESOLUTION_PROBABILITY = 0.1  # a small-object model upscales coarser images
STEADY_ZOOM_MAX_SPREAD = 0.3  # a lower size spread implies a fixed camera distance
# At a fixed distance, object size predicts box size. Exact boxes at other zooms would remove that.
STEADY_OUTER_ZOOM_IOU = 0.7

# Validation images per minute of a timed run, so that validation takes little of its time.
CPU_VALIDATION_RATE, GPU_VALIDATION_RATE = 40, 1000
VALIDATION_REFERENCE_AREA = 512**2  # larger inputs get proportionally fewer images
MIN_VALIDATION_IMAGES = 20

MAX_GPU_WORKERS, CORES_PER_CPU_WORKER = 14, 8


class NetworkInfo(NamedTuple):
    has_batch_norm: bool  # in the backbone
    has_imagenet_weights: bool  # public ones, for the backbone
    head_fan_in: int  # the largest of any head layer
    is_convolutional: bool = True  # a graph that is traced at one input size runs at any other


@dataclass(frozen=True)
class ArchitectureInfo:
    """The model to train, before the policy adapts it."""

    definition: Member
    card: ModelCard  # with the size and priors of the initial weights, or else the architecture's
    weights: Literal["detector", "imagenet", "none"]
    has_dynamic_input: bool  # one network accepts any input size, as crops and resizing require
    # A pure function. The layers depend on the size and the levels, which the policy chooses.
    inspect_network: Callable[[ModelCard], NetworkInfo]


@dataclass(frozen=True)
class DeviceInfo:
    """The capabilities of the training device and its host."""

    type: str  # as in `torch.device`
    precisions: tuple[Precision, ...]  # fastest first
    world_size: int
    cpu_count: int  # per process
    can_fork: bool
    can_compile: bool


@dataclass(frozen=True)
class RuntimeConfig:
    """Settings that are resolved again when a run resumes, possibly on another machine."""

    device: str
    precision: Precision
    workers: int
    compile: bool
    validation_images: float | None  # approximate limit, or `None` for the whole split


@dataclass(frozen=True)
class TrainingConfig:
    """The result of the policy, which a run saves as `resolved_config.json`."""

    size: Size
    priors: Priors
    recipe: Recipe
    runtime: RuntimeConfig
    resize_mode: ResizeMode = "stretch"


def resolve_training_config(
    options: TrainOptions,
    statistics: DatasetStatistics,
    architecture: ArchitectureInfo,
    device: DeviceInfo,
) -> TrainingConfig:
    """Resolve the configuration of a new run. `statistics` describe the training split."""
    overrides = _collect_overrides(options)
    base = _select_base_recipe(options, statistics.image_count, architecture, device)
    # Final in its activation, batch size and length, on which the other decisions depend.
    requested = replace(base, **overrides)
    if device.type == "cpu" and "batch" not in overrides:
        requested = replace(limit_batch_size(requested, CPU_BATCH * device.world_size), **overrides)
    minutes = _estimate_cpu_minutes(requested, options, statistics.image_count, device)

    card = _resolve_size(options, statistics, architecture, minutes)
    # The papers' augmentations stretch each image, so their models must do the same.
    keeps_aspect_ratio = architecture.definition.any_size and requested.augmentation in ZOOM_PRESETS
    if should_fit_priors(options):
        levels = select_levels(card, architecture.definition, statistics)
        box_sizes = statistics.box_sizes * card.size
        if keeps_aspect_ratio:
            box_sizes = statistics.unit_area_box_sizes * sqrt(prod(card.size))
        card = replace(card, priors=fit_priors(levels, box_sizes))
    network = architecture.inspect_network(card)

    recipe = requested
    if options.base_recipe == "fast":
        fields = _resolve_fast_fields(
            requested, options, statistics, architecture, network, card.size, minutes
        )
        recipe = replace(requested, **fields | overrides)
    if options.keep_classes:  # the existing classes share the backbone and the activation
        check_levels_cover_objects(card, architecture.definition, statistics)
        others = (part for part in recipe.frozen if part not in ("backbone", "early"))
        recipe = replace(recipe, frozen=("backbone", *others), activation=card.activation)
    if (recipe.crop or recipe.first_scale < 1) and not architecture.has_dynamic_input:
        raise MultiboxError(
            f"{card.arch} has a fixed input size: set Recipe.crop=None and first_scale=1."
        )
    runtime = resolve_runtime_config(options, recipe, card.size, statistics.image_count, device)
    resize_mode: ResizeMode = "stretch"
    if options.keep_classes:
        resize_mode = card.resize_mode
    elif keeps_aspect_ratio:
        is_dynamic = architecture.has_dynamic_input and network.is_convolutional
        resize_mode = "dynamic" if is_dynamic else "letterbox"
    return TrainingConfig(card.size, card.priors, recipe, runtime, resize_mode)


def resolve_runtime_config(
    options: TrainOptions, recipe: Recipe, size: Size, image_count: int, device: DeviceInfo
) -> RuntimeConfig:
    """Resolve the settings that depend on the machine, for a new or a resumed run."""
    on_cpu = device.type == "cpu"
    if not device.can_fork:
        workers = 0
    elif options.workers is not None:
        workers = options.workers
    elif on_cpu:  # loading a batch takes a small fraction of the step time
        workers = device.cpu_count // CORES_PER_CPU_WORKER
    else:
        workers = max(1, min(device.cpu_count - 2, MAX_GPU_WORKERS))

    use_compile = options.compile
    if use_compile is None:
        use_compile = on_cpu and device.can_compile and _is_long_run(recipe, image_count)

    validation_images = None
    if recipe.minutes:
        rate = CPU_VALIDATION_RATE if on_cpu else GPU_VALIDATION_RATE
        area_factor = min(1, VALIDATION_REFERENCE_AREA / prod(size))
        validation_images = max(rate * max(recipe.minutes, 1) * area_factor, MIN_VALIDATION_IMAGES)

    precision = select_precision(options.precision, device.precisions, f"Training on {device.type}")
    return RuntimeConfig(device.type, precision, workers, use_compile, validation_images)


def should_fit_priors(options: TrainOptions) -> bool:
    return options.priors == "fitted" if options.priors else _adapts_to_data(options)


def _collect_overrides(options: TrainOptions) -> dict[str, Any]:
    """Return the recipe fields that the user set, through `recipe` or through other options."""
    from_options = {
        "batch": options.batch,
        "learning_rate": options.rate,
        "mosaic": options.mosaic,
        "frozen": None if options.freeze is None else tuple(options.freeze),
        "epochs": options.epochs,
        "minutes": options.minutes,
    }
    from_options = {name: value for name, value in from_options.items() if value is not None}
    overrides = options.recipe_overrides | from_options
    # The length is one setting in three mutually exclusive units.
    for source in (from_options, options.recipe_overrides):
        length = {name: source.get(name) for name in LENGTH_FIELDS}
        if any(length.values()):
            return overrides | length
    return {name: value for name, value in overrides.items() if name not in LENGTH_FIELDS}


def _select_base_recipe(
    options: TrainOptions, image_count: int, architecture: ArchitectureInfo, device: DeviceInfo
) -> Recipe:
    """Return the named recipe. `_resolve_fast_fields` completes the fast one."""
    if options.base_recipe == "fast":
        batch = min(CPU_BATCH if device.type == "cpu" else GPU_BATCH, image_count)
        batch = max(batch, MIN_BATCH_PER_PROCESS * device.world_size)
        return Recipe(batch=batch, minutes=DEFAULT_MINUTES)
    if options.base_recipe == "tutorial":
        return TUTORIAL_RECIPE
    paper = architecture.definition.get_paper_training(architecture.card.variant)
    recipe = build_paper_recipe(paper)
    return recipe if recipe.steps or recipe.epochs else replace(recipe, minutes=DEFAULT_MINUTES)


def _estimate_cpu_minutes(
    recipe: Recipe, options: TrainOptions, image_count: int, device: DeviceInfo
) -> float:
    """Return the run length in CPU minutes. Any run on a GPU counts as unlimited."""
    if device.type != "cpu":
        return inf
    if recipe.steps:  # in batches of the size that was specified with them
        return (
            recipe.steps * options.recipe_overrides.get("batch", recipe.batch) / IMAGES_PER_MINUTE
        )
    return recipe.minutes or (recipe.epochs or 0) * image_count / IMAGES_PER_MINUTE


def _is_long_run(recipe: Recipe, image_count: int) -> bool:
    if recipe.minutes:
        return recipe.minutes >= LONG_RUN_MINUTES
    return recipe.count_steps(image_count) * recipe.batch >= LONG_RUN_IMAGES


def _adapts_to_data(options: TrainOptions) -> bool:
    """Softmax recipes keep the published size and priors, and `keep_classes` the model's."""
    return options.activation == "sigmoid" and not options.keep_classes


def _resolve_size(
    options: TrainOptions,
    statistics: DatasetStatistics,
    architecture: ArchitectureInfo,
    minutes: float,
) -> ModelCard:
    """Return the architecture's card at the input size of the run."""
    size = options.size
    if not size and architecture.definition.any_size and _adapts_to_data(options):
        allow_crops = bool(options.recipe_overrides.get("crop", architecture.has_dynamic_input))
        size = choose_input_size(statistics, minutes, allow_crops)
    return resize_card(architecture.card, size) if size else architecture.card


def _resolve_fast_fields(
    requested: Recipe,
    options: TrainOptions,
    statistics: DatasetStatistics,
    architecture: ArchitectureInfo,
    network: NetworkInfo,
    size: Size,
    minutes: float,
) -> dict[str, Any]:
    """Return the fields of the fast recipe that depend on the model, data and run length."""
    is_dynamic = architecture.has_dynamic_input
    from_detector = architecture.weights == "detector"
    from_imagenet = architecture.weights == "imagenet" and network.has_imagenet_weights
    is_pretrained = from_detector or from_imagenet
    # A short run ends before the model overfits or loses its pretrained features.
    is_short = minutes < inf and not _is_long_run(requested, statistics.image_count)
    # The fine-tuning rules and the loss weights were tuned on nano and small. They apply to
    # every architecture that has a dynamic input, as those two do.
    is_fine_tuning = is_short and is_dynamic and from_detector

    default_crop = choose_crop_side(statistics, size) if is_dynamic else None
    crop = options.recipe_overrides.get("crop", default_crop)
    if crop or (is_fine_tuning and minutes <= GENTLE_ZOOM_MAX_MINUTES):
        augmentation = "steady" if statistics.size_spread < STEADY_ZOOM_MAX_SPREAD else "gentle"
    else:
        augmentation = "fast"

    base_rate = LEARNING_RATE if network.has_batch_norm else LEARNING_RATE_WITHOUT_BATCH_NORM
    base_rate *= sqrt(max(1, requested.batch / LR_SCALING_BATCH))
    if is_fine_tuning:  # the longer the run, the more the backbone can overfit
        backbone_lr_factor = max(0.1, 0.3 * min(1, sqrt(REFERENCE_MINUTES / minutes)))
    elif not is_pretrained:
        backbone_lr_factor = 1.0
    elif not network.has_batch_norm:  # offsets the lower base rate
        backbone_lr_factor = 0.3
    else:
        backbone_lr_factor = 0.1 if is_short else 0.05

    identity_zoom = STEADY_IDENTITY_ZOOM if augmentation == "steady" else IDENTITY_ZOOM
    outer_zoom = OUTER_ZOOM_PROBABILITY if is_dynamic else 0.0
    if crop and augmentation == "steady":
        outer_zoom = STEADY_CROP_OUTER_ZOOM_PROBABILITY

    class_init_images = 0
    if is_fine_tuning and not options.keep_classes:
        limit = ceil(MAX_CLASS_INIT_FRACTION * minutes * IMAGES_PER_MINUTE)
        class_init_images = min(limit, MAX_CLASS_INIT_IMAGES)

    return {
        "crop": crop,
        "augmentation": augmentation,
        "outer_zoom": outer_zoom,
        "outer_zoom_iou": STEADY_OUTER_ZOOM_IOU if augmentation == "steady" else 1.0,
        "identity_zoom": identity_zoom if is_dynamic else 0.0,
        "low_resolution": CROP_LOW_RESOLUTION_PROBABILITY if crop else 0.0,
        # The full rate degrades a trained detector, but its new class layers need a higher one.
        "learning_rate": 0.75 * base_rate if is_fine_tuning else base_rate,
        "class_lr_factor": 6.0 if is_fine_tuning else 1.0,
        "class_init_images": class_init_images,
        "class_refit": is_dynamic and not options.keep_classes,  # a branch has a scene gate instead
        "backbone_lr_factor": backbone_lr_factor,
        "head_lr_factor": min(1.0, MAX_LOGIT_STEP / (base_rate * network.head_fan_in)),
        "frozen": ("early",) if is_short and is_pretrained else (),
        "mosaic": 1.0 if crop else 0.8,
        "mosaic_ramp": 150 if is_short else 20,
        "first_scale": 0.6 if is_short and is_dynamic and not crop else 1.0,
        "class_balance": 0.5 if is_dynamic else 0.0,
        "task_alignment": 0.5 if is_dynamic else 0.0,
        "softmax_weight": 0.5 if is_dynamic else 0.0,
    }
