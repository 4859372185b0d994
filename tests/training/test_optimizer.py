from copy import deepcopy
from functools import partial

import pytest
import torch
from support.training import SMALL_NETWORK

import multibox
from multibox.training.optimizer import Optimizer
from multibox.training.recipes import TUTORIAL_RECIPE


@pytest.fixture
def network():
    return multibox.build("nano", ["a"], size=64, **SMALL_NETWORK)


def step_with_gradient(optimizer, network, gradient):
    optimizer.step(gradient * sum(weight.sum() for weight in network.parameters()), progress=0)


def test_sgd_momentum_is_initialized_when_the_scaler_skips_the_first_step(network, monkeypatch):
    monkeypatch.setattr(torch, "empty_like", lambda like, **_: torch.full_like(like, torch.nan))
    optimizer = Optimizer(network, TUTORIAL_RECIPE, scale_loss=True)
    step_with_gradient(optimizer, network, torch.inf)
    step_with_gradient(optimizer, network, 0.5)
    bias = network.head.boxes[0].bias
    torch.testing.assert_close(bias, torch.full_like(bias, -0.5 * 3e-4))


@pytest.mark.parametrize("recipe", [TUTORIAL_RECIPE, multibox.Recipe()])
def test_gradients_are_clipped_on_a_device_without_foreach_kernels(network, monkeypatch, recipe):
    for name in ("_device_has_foreach_support", "_has_foreach_support"):  # as on MPS
        monkeypatch.setattr(torch.nn.utils.clip_grad, name, lambda *_, **__: False)
    step_with_gradient(Optimizer(network, recipe, scale_loss=False), network, 1e6)
    assert -1e-3 < network.head.boxes[0].bias.min() < 0


@pytest.mark.parametrize(
    ("name", "create_reference"),
    [
        ("adamw", partial(torch.optim.AdamW, betas=(0.9, 0.99))),
        ("sgd", partial(torch.optim.SGD, momentum=0.9)),
    ],
)
def test_updates_match_the_optimizer_classes_of_pytorch(network, name, create_reference):
    recipe = multibox.Recipe(optimiser=name, warm_up=0, clip_norm=None)
    optimizer, weight = Optimizer(network, recipe, scale_loss=False), network.head.boxes[0].weight
    expected = deepcopy(weight)
    reference = create_reference([expected], recipe.learning_rate, weight_decay=recipe.weight_decay)
    for gradient in (1.0, -0.3, 0.02):
        step_with_gradient(optimizer, network, gradient)
        expected.grad = torch.full_like(expected, gradient)
        reference.step()
    torch.testing.assert_close(weight, expected, atol=1e-7, rtol=0)
