"""`multibox.train`."""

import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from multibox.data.merge import DataPaths, load_datasets
from multibox.data.reading import Reading
from multibox.run_directory import Run
from multibox.training.callbacks import Callback
from multibox.training.options import FlipOption, load_options
from multibox.training.recipes import Recipe, RecipeName
from multibox.utils.class_names import Classes, Renames
from multibox.utils.options import Metric, Precision, SizeOption
from multibox.utils.paths import StrPath

logger = logging.getLogger(__name__)


def train(
    data: DataPaths,
    *,
    arch: str | None = None,
    backbone: str | None = None,
    recipe: RecipeName | Recipe | Mapping[str, Any] | None = None,
    size: SizeOption | None = None,
    weights: StrPath | None = None,
    minutes: float | None = None,
    epochs: int | None = None,
    split: str | None = None,
    classes: Classes | None = None,
    rename: Renames | None = None,
    keep_classes: bool | None = None,
    seed: int | None = None,
    out: StrPath | None = None,
    resume: bool | None = None,
    config: StrPath | None = None,
    batch: int | None = None,
    rate: float | None = None,
    freeze: str | Sequence[str] | None = None,
    variant: dict[str, bool | int | str] | None = None,
    priors: Literal["fitted", "fixed"] | None = None,
    mosaic: float | None = None,
    flip: FlipOption | None = None,
    metric: Metric | None = None,
    device: str | None = None,
    precision: Precision | None = None,
    workers: int | None = None,
    cache: float | None = None,
    compile: bool | None = None,
    reading: Reading | None = None,
    callbacks: Sequence[Callback] = (),
) -> Run:
    """Train a detector on a labeled dataset.

    An omitted option takes its value from the config file or the resumed run, or else its default.

    Args:
        data: The dataset directory. Several directories are merged by class name.
        arch: An architecture from `multibox models`. Default: that of `weights`, or nano.
        backbone: The timm name of a backbone to use instead of the architecture's own.
        recipe: `fast` (default), `paper` for the authors' schedule, or `tutorial` for the Jittor
            tutorial's. In Python and in a config file, also a mapping that overrides single recipe
            fields, with an optional `base` recipe name. In Python, also a complete `Recipe`.
        size: Input size: one side, or width and height as in 512x288. For nano, pico and
            small, the default is chosen from the data.
        weights: A detector to start from, `imagenet` for a pretrained backbone only, or `none`.
            Default: `bundled` for nano, `pico` for pico, and `imagenet` for other architectures.
        minutes: Time limit for the whole command; the schedule adapts to it. Default: 5 for the
            fast recipe, and the authors' schedule length for the others.
        epochs: Number of epochs, instead of `minutes`. The same seed then gives the same model.
        split: Train on exactly this split. Test splits are rejected. `reviewed` selects the
            training images whose labels are not unreviewed drafts.
        classes: Train only on these classes, in this order.
        rename: Rename classes, as OLD=NEW. Classes with the same new name are merged.
        keep_classes: Keep the classes of the `weights` model, and add the dataset's classes.
        seed: Random seed for initialization, shuffling and augmentation. Default: 0.
        out: The output directory. Default: a new directory under `runs/`.
        resume: Resume the unfinished run in `out`.
        config: A JSON, YAML or TOML file of options, such as a run's `settings.json`. Options
            passed directly take precedence.
        batch: Batch size, summed over all processes.
        rate: Peak learning rate.
        freeze: Layers to freeze: `early`, `batch-norm`, `none`, or a module such as `backbone`.
        variant: Architecture-specific options, as in `--variant.sfam false`.
        priors: Fit the priors (anchors) to the dataset's boxes, or keep them fixed. Default: fitted
            for the fast recipe.
        mosaic: Peak probability of mosaic augmentation.
        flip: Random flip augmentation: none, horizontal, both axes, or auto, which flips
            horizontally only the classes that a mirror does not change. Default: auto for the fast
            recipe, and horizontal for the others.
        metric: Validation metric. Default: voc.
        device: `cpu`, `cuda`, `cuda:1`, `mps`, or `auto` (default) for the fastest that works.
        precision: Floating-point precision. `auto` (default) is the fastest on the device.
        workers: Number of data loader processes. Default: enough to keep the device busy.
        cache: Gigabytes of memory for decoded images. Default: 2.
        compile: Use `torch.compile`. Default: only for long runs on a CPU.
        reading: Options for reading the dataset.
        callbacks: Training hooks, which can also stop the run.
    """
    options = load_options(locals())  # the first statement, so these are just the arguments
    start_time = time.monotonic()
    if options.out is not None:
        run = Run(Path(options.out))
        if not options.resume:
            run.require_unused()
        elif run.finished:
            logger.info("%s has already finished.", run.folder)
            return run

    # Invalid data is rejected before the slow import of PyTorch.
    dataset = load_datasets(
        options.data, options.reading, classes=options.classes, rename=options.rename
    )

    from multibox.training.session import run_training

    return run_training(dataset, options, start_time)
