"""Training hyperparameters and their schedules. `policy` selects the values for a run."""

from dataclasses import dataclass, replace
from math import ceil, cos, inf, pi
from typing import TYPE_CHECKING, Literal

from multibox.utils.errors import MultiboxError

if TYPE_CHECKING:
    from multibox.models.architectures.base import PaperTraining

RecipeName = Literal["fast", "paper", "tutorial"]
AugmentationName = Literal["fast", "gentle", "steady", "ssd", "rfb", "crop", "tutorial"]

LENGTH_FIELDS = ("steps", "epochs", "minutes")

# Fractions of the run.
MOSAIC_END = 0.9  # training ends on single images, which match the test distribution
_LINEAR_DECAY_SPAN = 0.7
_FULL_SIZE_START = 0.75

_REDUCED_SIZE_COUNT = 3  # of progressive resizing; a CPU generates its kernels again for each size


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A complete set of training hyperparameters, which `train` uses as given.

    The defaults suit a long run with a pretrained backbone that has batch norm. Unlike the `fast`
    recipe, they do not adapt to the architecture, data, device or run length. To change single
    fields of `fast`, pass a mapping instead: `train(data, recipe={"weight_decay": 0.01})`.

    Attributes:
        activation: `sigmoid` scores train with quality focal loss and GIoU loss; `softmax` scores
            with SSD's MultiBox loss.
        augmentation: The augmentation preset. `fast`, `gentle` and `steady` have decreasing zoom
            ranges; the others follow SSD, RFBNet, SSDLite and the Jittor tutorial.
        optimiser: AdamW with betas (0.9, 0.99), or SGD with momentum 0.9.
        batch: Batch size, summed over all processes.
        learning_rate: Peak learning rate.
        weight_decay: Weight decay coefficient.
        decay: Learning rate schedule: `cosine`, `linear` over the last 70% of the run, or steps as
            (fraction of the run, learning rate multiplier) pairs.
        warm_up: Length of the linear warm-up, as a fraction of the run.
        backbone_lr_factor: Learning rate multiplier for the backbone. With Adam, a rate far above
            2e-4 degrades pretrained features.
        bias_lr_factor: Learning rate multiplier for biases.
        head_lr_factor: Learning rate multiplier for the head.
        class_lr_factor: Additional learning rate multiplier for the head's classification layers.
        class_init_images: Limit on the training images from whose features the classes that the
            initial detector lacks are initialized. With 0, they start as the mean of its classes.
        class_refit: After the last step, refit the class layers of nano, pico or small to give low
            scores to synthetic scenes.
        decay_biases: Apply weight decay to biases and normalization parameters too.
        clip_value: Limit on the absolute value of each gradient element.
        clip_norm: Limit on the total gradient norm.
        ema: Validate and save an exponential moving average of the weights.
        frozen: Layers to freeze, as for `--freeze`.
        mosaic: Peak probability of mosaic augmentation. Mixup peaks at half of it.
        mosaic_ramp: Epochs until mosaic reaches its peak. Mixup takes three times as many.
        outer_zoom: Probability of a zoom of 0.55x to 0.72x or 1.4x to 2x, for other camera
            distances. It does not apply to the papers' random crops.
        outer_zoom_iou: An object with such a zoom has no box loss once its GIoU exceeds this.
            Sigmoid only.
        identity_zoom: Probability that any other image is not zoomed, and so not interpolated.
        low_resolution: Probability of rendering an image at 40% to 70% of the resolution.
        crop: Train on object-centered crops in a square canvas of this side, instead of whole
            images. `mosaic` is then the constant probability of four crops, and mixup is off.
        first_scale: Initial input scale for progressive resizing, on a CPU without compilation.
        class_balance: Exponent on inverse class frequency for sampling; 0 samples uniformly.
        task_alignment: Exponent on the alignment metric that weights positive priors (TOOD).
            Sigmoid only.
        softmax_weight: Weight of an auxiliary softmax loss between classes. Sigmoid only.
        absent_weight: Loss weight of classes that are absent from an image. Sigmoid only.
        steps: Run length in optimizer steps. Set at most one of `steps`, `epochs` and `minutes`.
        epochs: Run length in epochs.
        minutes: Run length in minutes. A run with no length takes 5 minutes.
    """

    activation: Literal["sigmoid", "softmax"] = "sigmoid"
    augmentation: AugmentationName = "fast"
    optimiser: Literal["adamw", "sgd"] = "adamw"
    batch: int = 8
    learning_rate: float = 2e-3
    weight_decay: float = 0.05
    decay: tuple[tuple[float, float], ...] | Literal["cosine", "linear"] = "linear"
    warm_up: float = 0.04
    backbone_lr_factor: float = 0.05
    bias_lr_factor: float = 1.0
    head_lr_factor: float = 1.0
    class_lr_factor: float = 1.0
    class_init_images: int = 0
    class_refit: bool = False
    decay_biases: bool = False
    clip_value: float | None = None
    clip_norm: float | None = 10.0
    ema: bool = True
    frozen: tuple[str, ...] = ()
    mosaic: float = 0.8
    mosaic_ramp: int = 20
    outer_zoom: float = 0.0
    outer_zoom_iou: float = 1.0
    identity_zoom: float = 0.0
    low_resolution: float = 0.0
    crop: int | None = None
    first_scale: float = 1.0
    class_balance: float = 0.0
    task_alignment: float = 0.0
    softmax_weight: float = 0.0
    absent_weight: float = 1.0
    steps: int | None = None
    epochs: int | None = None
    minutes: float | None = None

    def __post_init__(self) -> None:
        positive = ("batch", "learning_rate", "mosaic_ramp", "crop", "first_scale", *LENGTH_FIELDS)
        for name in positive:
            if (value := getattr(self, name)) is not None and not 0 < value < inf:
                raise MultiboxError(f"Recipe.{name} must be above zero, not {value}.")
        if sum(getattr(self, name) is not None for name in LENGTH_FIELDS) > 1:
            raise MultiboxError("Recipe takes at most one of steps, epochs and minutes.")

    def count_steps(self, image_count: int) -> int:
        """Return the number of steps of a run whose length is in steps or epochs."""
        return self.steps or ceil((self.epochs or 0) * image_count / self.batch)

    def get_lr_factor(self, progress: float) -> float:
        """Return the multiplier of the peak learning rate at `progress` (0 to 1)."""
        if progress < self.warm_up:
            return max(progress / self.warm_up, 1e-3)
        if self.decay == "cosine":
            return (1 + cos(pi * progress)) / 2
        if self.decay == "linear":
            return min(1.0, (1 - progress) / _LINEAR_DECAY_SPAN)
        return next((factor for start, factor in self.decay[::-1] if progress >= start), 1.0)

    def get_mixing_probabilities(self, epoch: float, progress: float) -> tuple[float, float]:
        """Return the mosaic and mixup probabilities.

        Both slow early learning and reduce later overfitting, so they ramp up with the epoch.
        """
        if self.crop:
            return self.mosaic, 0.0
        peak = self.mosaic if progress < MOSAIC_END else 0.0
        ramp = epoch / self.mosaic_ramp
        return peak * min(1, ramp), peak / 2 * min(1, ramp / 3) ** 2

    def get_input_scale(self, progress: float) -> float:
        """Return the progressive resizing scale at `progress` (0 to 1)."""
        stage = int(_REDUCED_SIZE_COUNT * progress / _FULL_SIZE_START)
        return min(1.0, self.first_scale + (1 - self.first_scale) * stage / _REDUCED_SIZE_COUNT)


# Shared by the papers and the tutorial: the MultiBox loss and plain SGD.
_CLASSIC_RECIPE = Recipe(
    activation="softmax",
    optimiser="sgd",
    warm_up=0.0,
    backbone_lr_factor=1.0,
    clip_norm=None,
    ema=False,
    mosaic=0.0,
)

# The Jittor tutorial converts SSD's 120,000 steps at batch size 32 to its own batch size of 20.
TUTORIAL_RECIPE = replace(
    _CLASSIC_RECIPE,
    augmentation="tutorial",
    batch=20,
    learning_rate=3e-4,
    weight_decay=5e-4,
    decay=((80 / 120, 0.1), (100 / 120, 0.01)),
    clip_value=1.0,
    steps=192_000,
)


def build_paper_recipe(paper: PaperTraining) -> Recipe:
    """Convert an architecture's published training settings to a recipe."""
    return replace(
        _CLASSIC_RECIPE,
        augmentation=paper.augmentation,
        batch=paper.batch,
        learning_rate=paper.learning_rate * paper.new_layer_lr_factor,
        weight_decay=paper.weight_decay,
        decay="cosine" if paper.lr_milestones is None else paper.lr_milestones,
        warm_up=paper.warm_up,
        backbone_lr_factor=1 / paper.new_layer_lr_factor,
        bias_lr_factor=2.0 if paper.caffe_biases else 1.0,
        decay_biases=not paper.caffe_biases,
        steps=paper.steps,
        epochs=paper.epochs,
    )


def limit_batch_size(recipe: Recipe, min_batch: int) -> Recipe:
    """Limit the batch of a timed CPU run to one image per minute, or else to `min_batch`.

    A published batch size would leave a short run only a few steps. The learning rate scales
    linearly with the batch (Goyal et al., 2017).
    """
    if not recipe.minutes:
        return recipe
    batch = min(recipe.batch, max(min_batch, int(recipe.minutes)))
    return replace(recipe, batch=batch, learning_rate=recipe.learning_rate * (batch / recipe.batch))
