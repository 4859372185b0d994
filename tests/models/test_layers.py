import pytest
import torch

from multibox.models.layers import BatchNorm, SkipInit


def test_batch_norm_trains_on_a_single_value():
    norm = BatchNorm(3)
    norm(torch.ones(1, 3, 1, 1)).sum().backward()
    assert norm.weight.grad.tolist() == pytest.approx([1, 1, 1], abs=1e-4)
    assert norm.running_var.tolist() == [1, 1, 1]


def test_truncated_normal_terminates_under_skip_init():
    with SkipInit():
        weight = torch.nn.init.trunc_normal_(torch.nn.Parameter(torch.full((9,), 50.0)))
    assert weight.abs().max() <= 2
