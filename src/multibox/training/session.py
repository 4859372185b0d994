"""One `train` command: plan the run, lock its directory, assemble the trainer and run it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from math import prod
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec
import numpy as np
import torch

from multibox.data.dataset import Dataset
from multibox.data.merge import get_data_name
from multibox.data.splits.validation import list_score_warnings
from multibox.inference.input_layout import choose_layout
from multibox.models.storage import save_network
from multibox.run_directory import Run, save_split
from multibox.training import summary
from multibox.training.budget import FINALIZATION_SECONDS_PER_PARAMETER, Budget
from multibox.training.class_initialization import initialize_new_classes
from multibox.training.class_refit import ClassRefit
from multibox.training.data.augmentation import AUGMENTATIONS
from multibox.training.data.batches import BatchLoader, compute_class_weights, compute_image_weights
from multibox.training.data.crops import ObjectCropSampler
from multibox.training.data.dataset import DetectionDataset
from multibox.training.data.image_cache import ImageCache
from multibox.training.distributed import init_distributed
from multibox.training.flip import AutoFlip
from multibox.training.freezing import check_batch_size, freeze_layers
from multibox.training.loggers import HistoryLogger, ProgressLogger, TensorBoardLogger
from multibox.training.options import TrainOptions, collect_settings, save_settings
from multibox.training.plan import Plan, plan_new_run, plan_resumed_run
from multibox.training.step import TrainStep
from multibox.training.threads import AdaptiveThreads, CpuLoadMeter
from multibox.training.trainer import Trainer
from multibox.training.validation import Validator, subsample_evenly
from multibox.utils.files import lock_directory, write_json
from multibox.utils.system import get_cpu_count

# Image area / canvas area above which decoding slows a step enough to justify a disk cache.
_DISK_CACHE_MIN_AREA_RATIO = 4


def run_training(dataset: Dataset, options: TrainOptions, start_time: float) -> Run:
    """Train on `dataset`. `start_time` is the `time.monotonic()` at which the command started."""
    load_meter = CpuLoadMeter()  # its first measurement covers the preparation
    with ExitStack() as stack:
        distributed = stack.enter_context(init_distributed(options.device))
        stack.enter_context(_seed_torch(options.seed, distributed.device))
        run = None if options.out is None else Run(Path(options.out))
        with distributed.propagate_errors():
            if run and options.resume and distributed.is_main:
                stack.enter_context(lock_directory(run.folder, "train"))
        if run and options.resume and run.checkpoint.exists():
            plan = plan_resumed_run(options, dataset, distributed, run)
        else:
            plan = plan_new_run(options, dataset, distributed)
        distributed, runtime = plan.distributed, plan.config.runtime
        summary.log_dataset(plan.dataset)
        train_step, budget = _create_train_step(plan), _create_budget(plan, start_time)
        summary.log_plan(plan, train_step)

        # Nothing is written before this point, so invalid options leave no files behind.
        with distributed.propagate_errors():
            if distributed.is_main and not options.resume:
                run = run or Run.new(get_data_name(options.data))
                stack.enter_context(lock_directory(run.folder, "train"))
                run.require_unused()
            if distributed.is_main and run and not plan.checkpoint:
                _save_plan(plan, run)
        run = distributed.all_gather(run)[0]
        assert run is not None

        validator = _create_validator(plan)
        callbacks = [HistoryLogger(), TensorBoardLogger(), ProgressLogger(), *options.callbacks]
        if runtime.device == "cpu":
            callbacks.append(AdaptiveThreads(load_meter, deterministic=budget.seconds is None))
        loader = _create_loader(plan, run.folder)
        with distributed.propagate_errors():
            initialize_new_classes(train_step, loader, plan.new_labels)
        is_auto_flip = options.flip_mode == "auto"
        auto_flip = AutoFlip(loader, train_step, distributed) if is_auto_flip else None
        trainer = Trainer(
            run,
            train_step,
            loader,
            validator,
            budget,
            distributed,
            callbacks,
            _flatten_config(plan),
            plan.base_model,
            [auto_flip] if auto_flip else [],
            [ClassRefit(loader, train_step, budget)] if train_step.recipe.class_refit else [],
        )
        summary.warn_if_slow_start(budget)
        validation = trainer.train()
        if auto_flip:
            summary.log_flipped_classes(plan.dataset.classes, auto_flip.probabilities)
        summary.log_result(run, validation)
    return run


@contextmanager
def _seed_torch(seed: int, device: torch.device) -> Iterator[None]:
    """Seed PyTorch inside the block, and restore the caller's random state afterward."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        yield


def _save_plan(plan: Plan, run: Run) -> None:
    save_settings(run, plan.options)
    write_json(run.resolved_config, plan.config, overwrite=True)
    save_split(run, plan.dataset)
    if plan.base_model:
        save_network(plan.base_model, run.kept, overwrite=True)


def _flatten_config(plan: Plan) -> dict[str, Any]:
    """Return the options, recipe and runtime settings of `plan`, with dotted keys."""
    settings = collect_settings(plan.options) | {"recipe": plan.options.base_recipe}
    groups = {name: settings.pop(name) or {} for name in ("variant", "reading")}
    groups |= {"recipe": plan.config.recipe, "runtime": plan.config.runtime}
    for group, values in msgspec.to_builtins(groups, enc_hook=str).items():
        settings |= {f"{group}.{name}": value for name, value in values.items()}
    return settings


def _create_train_step(plan: Plan) -> TrainStep:
    network, recipe, runtime = plan.network, plan.config.recipe, plan.config.runtime
    freeze_layers(network, recipe.frozen)
    check_batch_size(network, recipe.batch, plan.distributed.world_size)
    train_step = TrainStep(network, recipe, plan.distributed, runtime.precision, runtime.compile)
    if plan.checkpoint:
        train_step.load_state_dict(plan.checkpoint.state)
    return train_step


def _create_budget(plan: Plan, start_time: float) -> Budget:
    recipe, image_count = plan.config.recipe, len(plan.dataset.splits["train"])
    if recipe.minutes:
        budget = Budget(start_time, steps=None, seconds=60 * recipe.minutes)
    else:
        budget = Budget(start_time, steps=recipe.count_steps(image_count), seconds=None)
    parameter_count = sum(parameter.numel() for parameter in plan.network.parameters())
    budget.finalization_seconds += FINALIZATION_SECONDS_PER_PARAMETER * parameter_count
    if plan.checkpoint:
        budget.resume(plan.checkpoint.progress, plan.checkpoint.elapsed)
    return budget


def _create_validator(plan: Plan) -> Validator:
    splits, runtime = plan.dataset.splits, plan.config.runtime
    samples = subsample_evenly(splits.get("val", []), runtime.validation_images)
    warnings = tuple(list_score_warnings(plan.dataset, splits["train"], samples))
    return Validator(samples, plan.options.metric, runtime.precision, plan.distributed, warnings)


def _create_loader(plan: Plan, cache_directory: Path) -> BatchLoader:
    options, recipe, distributed = plan.options, plan.config.recipe, plan.distributed
    card, samples = plan.network.card, plan.dataset.splits["train"]
    augmentation = AUGMENTATIONS[recipe.augmentation].with_outer_zoom(recipe.outer_zoom)
    augmentation = augmentation.with_resampling(recipe.identity_zoom, recipe.low_resolution)
    workers = plan.config.runtime.workers
    canvas_size, crop_sampler, image_weights = card.size, None, None
    if recipe.crop:
        canvas_size = (recipe.crop, recipe.crop)
        class_weights = compute_class_weights(samples, len(card.classes), recipe.class_balance)
        crop_sampler = ObjectCropSampler(np.divide(canvas_size, card.size), class_weights)
    if recipe.class_balance:
        image_weights = compute_image_weights(samples, len(card.classes), recipe.class_balance)

    image_area = fmean(prod(sample.size) for sample in samples)
    use_disk = options.cache and image_area > _DISK_CACHE_MIN_AREA_RATIO * prod(canvas_size)
    images = ImageCache(
        samples,
        card.size,
        options.cache * 1e9 / distributed.world_size,
        card.normalisation.deep_pixels,
        max_scale=augmentation.cache_scale,
        overflow_directory=cache_directory if use_disk else None,
        resized_sizes=[choose_layout(card, sample.size).resized_size for sample in samples],
    )
    flip = "none" if options.flip_mode == "auto" else options.flip_mode  # `AutoFlip` applies it
    return BatchLoader(
        DetectionDataset(images, card.classes, canvas_size, augmentation, flip, crop_sampler),
        options.seed,
        recipe.batch,
        distributed.rank,
        distributed.world_size,
        workers,
        pin_memory=distributed.device.type == "cuda",
        image_weights=image_weights,
        threads=1 if workers else max(1, get_cpu_count() // distributed.world_size),
    )
