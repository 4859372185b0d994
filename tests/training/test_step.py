from dataclasses import replace

import pytest
import torch

import multibox
from multibox.training.device import make_probe_batch
from multibox.training.distributed import Distributed
from multibox.training.recipes import TUTORIAL_RECIPE
from multibox.training.step import TrainStep, normalize_rows


class MpsRestrictions(torch.overrides.TorchFunctionMode):
    """Fails on the operations that MPS does not support, and records the functions called."""

    def __init__(self):
        super().__init__()
        self.function_names = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.function_names.add(function.__name__)
        assert not (kwargs or {}).get("non_blocking")
        if function is torch.Tensor.scatter_reduce_:
            assert args[0].dtype == torch.float32
        result = function(*args, **kwargs or {})
        assert getattr(result, "dtype", None) != torch.float64
        return result


@pytest.mark.parametrize(
    ("recipe", "loss_function"),
    [
        (
            multibox.Recipe(task_alignment=0.5, softmax_weight=0.5),
            "binary_cross_entropy_with_logits",
        ),
        (TUTORIAL_RECIPE, "smooth_l1_loss"),
    ],
    ids=["sigmoid", "softmax"],
)
def test_step_uses_only_operations_that_mps_supports(recipe, loss_function):
    network = multibox.build("nano", ["a"], size=64)
    network.card = replace(network.card, activation=recipe.activation)
    train_step = TrainStep(network, recipe, Distributed(torch.device("cpu")), "fp32")
    with MpsRestrictions() as mode:
        assert train_step.step(make_probe_batch((64, 64)), 0.5).isfinite().all()
    assert loss_function in mode.function_names


@pytest.mark.parametrize("order", ["rgb", "bgr"])
def test_row_normalization_equals_the_networks(order):
    network = multibox.build("pico", ["a"], size=64)
    normalization = replace(network.card.normalisation, order=order)
    network.card = replace(network.card, normalisation=normalization)
    pixels = make_probe_batch((7, 5)).pixels
    images = normalize_rows(network, pixels)
    assert torch.equal(images, network.normalise(pixels))
    assert images.is_contiguous(memory_format=torch.channels_last)
