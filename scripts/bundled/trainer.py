"""The two stages: train the teacher on the labels, then distill it into the students."""

import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from augmentation import VOC_CLASS_COUNT, Batch, sample_batch
from image_bank import ImageBank
from losses import (
    compute_background_loss,
    compute_distillation_loss,
    compute_feature_loss,
    compute_supervised_loss,
)
from mining import BackgroundMiner
from networks import Student, Teacher
from optimizer import MuonAdamW
from shards import IMAGE_SIZE, Source
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval
from torchvision.ops import batched_nms

from multibox.data.dataset import Sample
from multibox.detections import Detections
from multibox.evaluation.metrics import compute_scores
from multibox.models.heads import Predictions
from multibox.models.network import Network
from multibox.training.acceleration import optimize_depthwise_backward
from multibox.utils.files import open_output_file

logger = logging.getLogger(__name__)

INPUT_SIZE = IMAGE_SIZE, IMAGE_SIZE
WARMUP_FRACTION, DECAY_FRACTION = 0.015, 0.7  # of a stage; the learning rate decays linearly to 0
FINAL_PHASE = 0.87  # from this progress on, most images are whole and at full size
SUPERVISED_WEIGHT, BACKGROUND_WEIGHT = 0.6, 0.1  # beside the distillation losses
MINING_INTERVAL = 16  # steps; each round scores one batch of candidates
LOG_SECONDS, CHECKPOINT_SECONDS = 30, 300

Step = Callable[[Batch], Tensor]


class Stage(NamedTuple):
    checkpoint_path: Path
    minutes: float  # in all, over resumed runs too; compilation is included
    batch_size: int
    initial_size: int = IMAGE_SIZE  # the input side until FINAL_PHASE; a CUDA graph needs one size


def train_teacher(teacher: Teacher, network: Network, bank: ImageBank, stage: Stage) -> None:
    """`network` is the student, whose priors and normalization the teacher shares."""
    # Compiling the whole teacher would take longer than training it. The blocks share one graph.
    for block in (*teacher.dinov2.blocks, *teacher.tuned_blocks):
        block.compile(dynamic=False)
    priors = network.make_priors(INPUT_SIZE)

    def compute_losses(batch: Batch) -> Tensor:
        predictions, _ = teacher(network.normalise(batch.pixels))
        return compute_supervised_loss(predictions, priors, batch)[None]

    def get_peak_lr(name: str) -> float:
        return {"tuned_blocks": 2e-4, "backbone": 5e-4}.get(name.partition(".")[0], 2e-3)

    run_stage(teacher, MuonAdamW(teacher, get_peak_lr), compute_losses, network, bank, stage)


def train_students(
    students: nn.ModuleList, teacher: Teacher, bank: ImageBank, stage: Stage
) -> None:
    """Train each `Student` on the same batches, so that the teacher runs once for all."""
    network = students[0].network  # all have the same priors and normalization
    priors = network.make_priors(INPUT_SIZE)
    teacher.eval()

    @torch.compile(dynamic=False)
    def run_teacher(pixels: Tensor) -> tuple:
        predictions, tokens = teacher(network.normalise(pixels))
        return predictions, teacher.extract_features(tokens)

    @torch.compile(dynamic=False)
    def run_student(student: Student, pixels: Tensor) -> tuple:
        return student(network.normalise(pixels))

    def compute_losses(batch: Batch) -> Tensor:
        with torch.no_grad():
            teacher_predictions, features = run_teacher(batch.pixels)
        losses = []
        for student in students:
            predictions, projections = run_student(student, batch.pixels)
            losses += [
                SUPERVISED_WEIGHT * compute_supervised_loss(predictions, priors, batch),
                BACKGROUND_WEIGHT * compute_background_loss(predictions, batch),
                compute_distillation_loss(predictions, teacher_predictions, priors, batch),
                compute_feature_loss(projections, features),
            ]
        return torch.stack(losses)

    def get_peak_lr(name: str) -> float:
        return 1e-3 if ".backbone.body." in name else 2.5e-3  # lower for ImageNet's weights

    run_stage(students, MuonAdamW(students, get_peak_lr), compute_losses, network, bank, stage)


def continue_training(network: Network, bank: ImageBank, stage: Stage) -> None:
    """Train a detector further on the labels alone. A CPU has no time for a teacher."""
    freeze_early_layers(network)
    optimize_depthwise_backward(network)
    priors = {side: network.make_priors((side, side)) for side in (stage.initial_size, IMAGE_SIZE)}

    def compute_losses(batch: Batch) -> Tensor:
        with torch.autocast(bank.device.type, torch.bfloat16):
            (predictions,) = network(network.normalise(batch.pixels))
        return compute_supervised_loss(predictions, priors[batch.pixels.shape[1]], batch)[None]

    def get_peak_lr(name: str) -> float:
        return 3e-4 if name.startswith("backbone") else 8e-4

    run_stage(network, MuonAdamW(network, get_peak_lr), compute_losses, network, bank, stage)


def freeze_early_layers(network: Network) -> None:
    """Freeze the backbone up to stride 8, and run it with its batch norms folded.

    Only the layers' `forward` is replaced, so the state dict keeps its tensors.
    """
    layers = [m for m in network.backbone.modules() if isinstance(m, nn.Conv2d | nn.BatchNorm2d)]
    stride = 1
    for convolution, norm in zip(layers[::2], layers[1::2], strict=True):
        if (stride := stride * convolution.stride[0]) > 8 or convolution.groups > 1:
            break
        for layer in (convolution, norm):
            layer.requires_grad_(False).eval()
        convolution.forward = fuse_conv_bn_eval(convolution, norm).forward
        norm.forward = getattr(norm, "act", nn.Identity()).forward  # timm's norms may activate


def run_stage(
    model: nn.Module,
    optimizer: MuonAdamW,
    compute_losses: Step,
    network: Network,
    bank: ImageBank,
    stage: Stage,
) -> None:
    """Train `model` on a wall-clock schedule, resuming from the stage's checkpoint if any."""
    initial_progress, step_count = 0.0, 0
    if stage.checkpoint_path.exists():
        state = torch.load(stage.checkpoint_path, bank.device)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        initial_progress, step_count = state["progress"], state["step_count"]
    if initial_progress >= 1:
        return
    torch.manual_seed(step_count)  # a resumed run must not repeat its batches
    deadline = time.monotonic() + 60 * stage.minutes * (1 - initial_progress)

    def run_step(batch: Batch) -> Tensor:
        losses = compute_losses(batch)
        losses.sum().backward()
        optimizer.step()
        return losses.detach()

    def sample_batch_at(progress: float) -> Batch:
        if progress < FINAL_PHASE:
            return sample_batch(bank, stage.batch_size, stage.initial_size, mosaic_probability=0.5)
        return sample_batch(bank, stage.batch_size, IMAGE_SIZE, mosaic_probability=0.15)

    miner = BackgroundMiner(bank, stage.batch_size)
    step = prepare_step(run_step, sample_batch_at(initial_progress))
    detectors = model if isinstance(model, nn.ModuleList) else [model]
    start = last_log = last_checkpoint = time.monotonic()
    progress, duration = initial_progress, max(deadline - start, 1)
    logger.info("%s: compiled; training for %.0f s", stage.checkpoint_path.stem, duration)
    while progress < 1:
        bank.load_ready_shards()
        if step_count % MINING_INTERVAL == 0:
            miner.mine(partial(predict_batch, detectors[0], network))
        factor = min(progress / WARMUP_FRACTION, 1, (1 - progress) / DECAY_FRACTION)
        optimizer.lr_factor.fill_(factor)
        losses = step(sample_batch_at(progress))
        step_count, now = step_count + 1, time.monotonic()
        progress = initial_progress + (1 - initial_progress) * (now - start) / duration
        if now - last_log > LOG_SECONDS or progress >= 1:
            last_log, values = now, losses.cpu().numpy().round(3)
            logger.info("%3.0f%%, step %d, losses %s", 100 * progress, step_count, values)
            if not np.isfinite(values).all():
                raise FloatingPointError(f"The loss diverged at step {step_count}.")
        if now - last_checkpoint > CHECKPOINT_SECONDS or progress >= 1:
            last_checkpoint = now
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            with open_output_file(stage.checkpoint_path, overwrite=True) as file:
                torch.save(state | {"progress": progress, "step_count": step_count}, file)
            for detector in detectors:
                log_holdout_scores(detector, network, bank)
    miner.close()


def prepare_step(run_step: Step, example: Batch) -> Step:
    """Compile the step, at a learning rate of 0. On a GPU, also capture it as a CUDA graph.

    A step has thousands of small kernels, and launching them takes longer than running them.
    """
    if not example.pixels.is_cuda:
        run_step(example)
        return run_step
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            run_step(example)
    with torch.cuda.graph(graph, stream=stream):
        losses = run_step(example)

    def replay_step(batch: Batch) -> Tensor:
        for static_input, value in zip(example, batch, strict=True):
            static_input.copy_(value)
        graph.replay()
        return losses

    return replay_step


@torch.no_grad()
def predict_batch(model: nn.Module, network: Network, pixels: Tensor) -> Predictions:
    """Run `model` in evaluation mode, without compilation. `network` normalizes `pixels`."""
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):
        predictions = model.eval()(network.normalise(pixels))[0]
    model.train()
    return predictions


@torch.no_grad()
def log_holdout_scores(model: nn.Module, network: Network, bank: ImageBank) -> None:
    """Log mAP on the held-out training images. Difficult objects count, unlike in VOC's test."""
    classes, priors = network.card.classes, network.make_priors(INPUT_SIZE)
    for source, metric in ((Source.VOC_HOLDOUT, "voc"), (Source.COCO_HOLDOUT, "coco")):
        samples, detections = [], []
        class_count = VOC_CLASS_COUNT if source is Source.VOC_HOLDOUT else len(classes)
        for indices in bank.find_indices(source).split(50):
            predictions = predict_batch(model, network, bank.get_pixels(indices))
            boxes, scores = network.decode([predictions], priors)
            scores, top = scores[..., :class_count].flatten(1).topk(300)
            boxes = boxes.take_along_dim((top // class_count)[..., None], 1).clamp(0, IMAGE_SIZE)
            for row in zip(boxes.cpu(), scores.cpu(), (top % class_count).cpu(), strict=True):
                keep = batched_nms(*row, network.card.suppression.iou)
                detections.append(
                    Detections(*(part[keep].numpy() for part in row), classes, INPUT_SIZE)
                )
            true_boxes = bank.boxes[indices].double().cpu().numpy() * IMAGE_SIZE
            for corners, labels in zip(true_boxes, bank.labels[indices].cpu().numpy(), strict=True):
                count = np.count_nonzero(labels >= 0)
                flags = np.zeros(count, bool)
                samples.append(
                    Sample(Path(), INPUT_SIZE, corners[:count], labels[:count], flags, flags)
                )
        mean_ap = compute_scores(samples, detections, classes, metric).map
        logger.info("%s: %s mAP %.3f", source.name, metric, mean_ap)
