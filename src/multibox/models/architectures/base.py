"""`Member`: the specification of an architecture."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from multibox.models.config import IMAGENET, ModelCard, Normalisation, Priors, Suppression, Variant
from multibox.models.network import Network


@dataclass(frozen=True)
class PaperTraining:
    """The authors' hyperparameters, for SGD with momentum 0.9. The defaults are SSD's on VOC.

    `warm_up` and `lr_milestones` are fractions of the run, so the schedule scales with its length.
    """

    batch: int = 32
    learning_rate: float = 1e-3
    steps: int | None = 120_000  # set either this or `epochs`
    epochs: int | None = None
    warm_up: float = 0.0
    # (progress, learning rate factor from then on), or `None` for cosine decay to zero
    lr_milestones: tuple[tuple[float, float], ...] | None = ((80 / 120, 0.1), (100 / 120, 0.01))
    weight_decay: float = 5e-4
    caffe_biases: bool = True  # biases have twice the learning rate and no weight decay
    new_layer_lr_factor: float = 1.0  # applies to all layers outside the backbone
    augmentation: Literal["ssd", "rfb", "crop"] = "ssd"


@dataclass(frozen=True)
class PublishedAccuracy:
    """Accuracy that the authors report, which this project has not reproduced."""

    voc: float | None = None  # mAP50 on VOC2007 test, trained on VOC 07+12
    coco: float | None = None  # mAP50-95 on COCO


@dataclass(frozen=True)
class Member:
    """An architecture: its builder function and its default configuration."""

    name: str
    summary: str
    assemble: Callable[[ModelCard], Network]  # builds the network with random weights
    side: int  # the size of the square input that `priors` are defined for
    priors: Priors
    normalisation: Normalisation = IMAGENET  # as the backbone's pretrained weights expect
    suppression: Suppression = field(default_factory=Suppression)
    variant: Variant = field(default_factory=dict)  # every option, with its default
    paper: PaperTraining = field(default_factory=PaperTraining)
    # For multi-stage training: the hyperparameters that apply while a variant option is false.
    paper_without: dict[str, PaperTraining] = field(default_factory=dict)
    published: PublishedAccuracy = field(default_factory=PublishedAccuracy)
    # Prior sizes are tied to strides instead of the input size, so any input size works, and the
    # fast recipe selects one from the data.
    any_size: bool = False
    fine_levels: int | None = None  # level count of a reduced pyramid for small objects, if any
    weights: Path | None = None  # the default initial weights for the fast recipe

    def get_paper_training(self, variant: Variant) -> PaperTraining:
        """Return the authors' hyperparameters for the training stage that `variant` selects."""
        stages = (stage for option, stage in self.paper_without.items() if not variant[option])
        return next(stages, self.paper)
