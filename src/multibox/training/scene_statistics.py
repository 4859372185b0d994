"""Fitting the scene gate of a `--keep-classes` run to its dataset."""

import time
from collections.abc import Sequence
from dataclasses import replace
from math import inf

import numpy as np
import torch

from multibox.data.dataset import Sample
from multibox.inference.input_layout import choose_layout
from multibox.inference.predictor import preprocess_image
from multibox.models.network import Network
from multibox.models.scene_gate import SceneGate, pool_features

_IMAGE_COUNT_RANGE = (16, 160)
_MAX_TIME_FRACTION = 0.03  # of a timed run


@torch.no_grad()
def fit_scene_gate(network: Network, samples: Sequence[Sample], minutes: float | None) -> None:
    """Fit the gate of `network` to `samples`. Its backbone is frozen, so this precedes training."""
    deadline = time.monotonic() + _MAX_TIME_FRACTION * 60 * (minutes or inf)
    min_count, max_count = _IMAGE_COUNT_RANGE
    network.eval()
    features: list[torch.Tensor] = []
    for index in np.random.default_rng(0).permutation(len(samples))[:max_count]:
        sample, card = samples[index], network.card
        if len(features) % 2:  # the others are padded to `card.size`, as in an export
            card = replace(card, size=choose_layout(card, sample.size).input_size)
        pixels = torch.tensor(preprocess_image(sample.path, card).pixels[None])
        features.append(pool_features(network.backbone(network.normalise(pixels))[-1]))
        if len(features) >= min_count and time.monotonic() > deadline:
            break
    network.train()
    (gate,) = network.gates.values()
    assert isinstance(gate, SceneGate)
    gate.fit(torch.cat(features))
