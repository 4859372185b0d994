"""The training device: its capabilities, and a trial step to verify that it works."""

import logging
import os
import shutil
import sys
import sysconfig
from dataclasses import replace
from pathlib import Path

import torch

from multibox.boxes.ops import Size
from multibox.models.config import ModelCard
from multibox.models.initialization import initialize_network
from multibox.training.data.batches import Batch
from multibox.training.data.targets import concat_targets
from multibox.training.distributed import Distributed
from multibox.training.policy import DeviceInfo, TrainingConfig
from multibox.training.step import TrainStep
from multibox.utils.errors import summarize_error
from multibox.utils.options import Precision
from multibox.utils.system import get_cpu_count

logger = logging.getLogger(__name__)


def get_device_info(distributed: Distributed) -> DeviceInfo:
    """Query the hardware and the operating system for the policy."""
    is_linux = sys.platform == "linux"
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    return DeviceInfo(
        type=distributed.device.type,
        precisions=_list_precisions(distributed.device),
        world_size=distributed.world_size,
        cpu_count=get_cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        can_fork=is_linux,  # forking loader workers is unsafe elsewhere
        can_compile=is_linux and has_headers and shutil.which("g++") is not None,
    )


def should_probe(device_option: str, distributed: Distributed) -> bool:
    """Only an automatically selected GPU of a single-process run may fall back to the CPU."""
    is_gpu = distributed.device.type != "cpu"
    return device_option == "auto" and is_gpu and distributed.world_size == 1


def probe_device(distributed: Distributed, card: ModelCard, config: TrainingConfig) -> Distributed:
    """Run one training step on a temporary network. If it fails, fall back to the CPU."""
    recipe, precision = config.recipe, config.runtime.precision
    with torch.random.fork_rng(devices=[]):
        network = initialize_network(card, "none").network
        try:
            train_step = TrainStep(network, recipe, distributed, precision)
            if not train_step.step(make_probe_batch(card.size), progress=0.0).isfinite().all():
                raise FloatingPointError("the loss is not finite")
        except (RuntimeError, TypeError, ValueError, FloatingPointError) as error:
            message = "Training on the CPU, because a trial step on %s failed: %s"
            logger.warning(message, distributed.device, summarize_error(error))
            return replace(distributed, device=torch.device("cpu"))
    return distributed


def make_probe_batch(size: Size) -> Batch:
    """Return two noise images, each with one centered box."""
    width, height = size
    generator = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (2, height, width, 3), generator=generator, dtype=torch.uint8)
    box = torch.tensor([[width / 4, height / 4, 3 * width / 4, 3 * height / 4]])
    targets = concat_targets([box, box], [torch.tensor([0])] * 2)
    return Batch(pixels, torch.ones(2, 4), targets, torch.arange(2))


def _list_precisions(device: torch.device) -> tuple[Precision, ...]:
    """Return the supported precisions, fastest first. Emulated bfloat16 is slower than float32."""
    if device.type == "cpu":
        return ("bf16", "fp32") if torch.cpu._is_avx512_bf16_supported() else ("fp32", "bf16")
    if device.type == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return ("bf16", "fp16", "fp32") if has_bf16 else ("fp16", "fp32", "bf16")
    return "fp32", "fp16", "bf16"
