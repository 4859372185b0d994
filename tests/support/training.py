import signal

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import multibox
from multibox.data.dataset import Sample
from multibox.data.statistics import DatasetStatistics
from multibox.training.data.targets import Targets

# Small enough that a run takes a second or two.
SMALL_NETWORK = {"backbone": "lcnet_035", "variant": {"width": 16}, "weights": "none"}
TINY_OPTIONS = {"size": 64, "batch": 4, "device": "cpu", **SMALL_NETWORK}
RESUMABLE_OPTIONS = TINY_OPTIONS | {"epochs": 2, "mosaic": 1.0}


class InterruptAfterEpoch(multibox.Callback):
    def on_epoch_end(self, state):
        signal.raise_signal(signal.SIGINT)


def train_until_interrupted(data, out, **options):
    """Leave an unfinished run in `out`, with a checkpoint after its first epoch."""
    with pytest.raises(KeyboardInterrupt):
        multibox.train(data, out=out, callbacks=[InterruptAfterEpoch()], **options)


def assert_resumes_to(expected_weights, data, out, **options):
    run = multibox.train(data, out=out, resume=True, device="cpu", **options)
    torch.testing.assert_close(load_file(run.model), expected_weights, atol=0, rtol=0)


def make_random_boxes(seed, count):
    """Return corner boxes, most of which overlap some others."""
    rng = np.random.default_rng(seed)
    corner = rng.uniform(0, 40, (count, 2))
    return torch.tensor(np.hstack([corner, corner + rng.uniform(20, 60, (count, 2))])).float()


def make_targets(boxes, images=None, labels=None, crowds=()):
    boxes = torch.as_tensor(boxes, dtype=torch.float32).reshape(-1, 4)
    crowds = torch.as_tensor(crowds, dtype=torch.float32).reshape(-1, 4)
    zeros = torch.zeros(len(boxes), dtype=torch.long)
    return Targets(
        boxes,
        zeros if labels is None else torch.as_tensor(labels),
        zeros if images is None else torch.as_tensor(images),
        crowds,
        torch.zeros(len(crowds), dtype=torch.long),
    )


def make_square_sample(image_size, *sides):
    """Return a sample with one square object per side, and one class per distinct side."""
    boxes = np.array([[0.0, 0, side, side] for side in sides])
    flags = np.zeros(len(sides), bool)
    return Sample(None, image_size, boxes, np.unique(sides, return_inverse=True)[1], flags, flags)


def make_statistics(image_size, box_sizes, repeats=1):
    """Return the statistics of one-object images of one class, with (width, height) `box_sizes`."""
    relative_sizes = np.tile(np.divide(box_sizes, image_size), (repeats, 1))
    count = len(relative_sizes)
    image_sizes = np.full((count, 2), image_size)
    return DatasetStatistics(image_sizes, relative_sizes, np.zeros(count, int), np.arange(count))
