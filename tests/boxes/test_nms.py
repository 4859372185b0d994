from math import inf

import numpy as np
import torch

from multibox.boxes.nms import cuda_nms, greedy_nms, scalar_nms


def test_cuda_nms_and_scalar_nms_match_greedy_nms_with_negative_coordinates():
    """torchvision's kernel also has a CPU implementation, so this needs no GPU."""
    rng = np.random.default_rng(0)
    corners = rng.uniform(-100, 0, (600, 2))
    boxes = np.hstack([corners, corners + rng.uniform(5, 30, (600, 2))])
    labels, scores = rng.integers(0, 3, 600), np.linspace(1, 0.1, 600)
    keep_mask = greedy_nms(boxes[None], labels[None], np.ones((1, 600), bool), 0.3, inf)[0]
    indices = cuda_nms(*map(torch.from_numpy, (boxes, labels, scores)), 0.3)
    assert 0 < keep_mask.sum() < 600
    assert indices.tolist() == np.flatnonzero(keep_mask).tolist()
    assert scalar_nms(boxes, labels, 0.3).tolist() == keep_mask.tolist()
