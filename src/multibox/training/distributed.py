"""Communication between the ranks of a `torchrun` job. A plain run has a world size of 1."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from multibox.utils.devices import select_device


@dataclass(frozen=True)
class Distributed:
    device: torch.device
    rank: int = 0
    world_size: int = 1
    cpu_group: Any = None  # a Gloo process group, whose messages do not synchronize with the GPU

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, the only one that writes files and logs."""
        return self.rank == 0

    def all_gather[T](self, value: T) -> list[T]:
        """Return the `value` of every rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, self.cpu_group)
        return values

    def all_reduce_max(self, *values: float) -> list[float]:
        """Return the maximum of each value over all ranks."""
        if self.world_size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.cpu_group)
        return tensor.tolist()

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Raise on all ranks if the block raises on any, to prevent a deadlock. Also a barrier."""
        try:
            yield
        except Exception as error:
            self.all_gather(error)
            raise
        for remote_error in self.all_gather(None):
            if remote_error is not None:
                raise remote_error


@contextmanager
def init_distributed(device_name: str) -> Iterator[Distributed]:
    """Select this rank's device and, under `torchrun`, join the process group."""
    device = select_device(device_name)
    is_distributed = int(os.environ.get("WORLD_SIZE", 1)) > 1
    if device.type == "cuda":
        index = int(os.environ["LOCAL_RANK"]) if is_distributed else device.index or 0
        device = torch.device("cuda", index)
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        if not is_distributed:
            yield Distributed(device)
            return
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        package_logger = logging.getLogger("multibox")
        original_level = package_logger.level
        package_logger.setLevel(logging.ERROR if dist.get_rank() else original_level)
        try:
            cpu_group = dist.new_group(backend="gloo")
            yield Distributed(device, dist.get_rank(), dist.get_world_size(), cpu_group)
        finally:
            package_logger.setLevel(original_level)
            dist.destroy_process_group()
