"""Hard negative mining: keep the new backgrounds on which the network scores highest."""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor

import numpy as np
import torch
from backgrounds import generate_backgrounds
from image_bank import ImageBank, decode_images
from shards import Source
from torch import Tensor

from multibox.models.heads import Predictions
from multibox.models.network import compute_class_margins

KEPT_FRACTION = 0.25  # of the candidates


class BackgroundMiner:
    """Generates candidates in worker processes. A fixed set of backgrounds would be memorized."""

    def __init__(self, bank: ImageBank, candidate_count: int) -> None:
        self._bank, self._candidate_count = bank, candidate_count
        worker_count = max(1, os.cpu_count() // 2)
        self._workers = ProcessPoolExecutor(worker_count)
        self._pending = deque(self._submit() for _ in range(worker_count))

    def mine(self, predict: Callable[[Tensor], Predictions]) -> None:
        """Score one round of candidates, and replace the bank's oldest backgrounds."""
        jpegs = [np.frombuffer(jpeg, np.uint8) for jpeg in self._pending.popleft().result()]
        self._pending.append(self._submit())
        pixels = torch.from_numpy(decode_images(jpegs)).to(self._bank.device)
        scores = compute_class_margins(predict(pixels).logits).amax((1, 2))
        indices = scores.topk(max(1, round(KEPT_FRACTION * len(jpegs)))).indices
        self._bank.add_backgrounds([jpegs[index] for index in indices.tolist()], pixels[indices])

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)

    def _submit(self) -> Future[list[bytes]]:
        # Only COCO: between VOC's boxes, there may be objects of the other 60 classes.
        indices = self._bank.sample_indices(Source.COCO, (self._candidate_count,))
        jpegs = [self._bank.jpegs[index] for index in indices.tolist()]
        boxes, seed = self._bank.boxes[indices].cpu().numpy(), torch.randint(2**31, ()).item()
        return self._workers.submit(generate_backgrounds, jpegs, boxes, seed)
