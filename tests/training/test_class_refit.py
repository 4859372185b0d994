from copy import deepcopy
from math import inf
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import multibox
from multibox.models.storage import read_network
from multibox.training import class_refit, trainer
from multibox.training.budget import Budget
from multibox.training.class_refit import ClassRefit, has_linear_class_layers, solve_weight_change
from multibox.training.data.synthetic_scenes import render_synthetic_scene


def test_the_change_lowers_negatives_along_directions_that_objects_do_not_use():
    generator = torch.Generator().manual_seed(0)
    objects, negatives = torch.rand(2, 500, 16, generator=generator, dtype=torch.float64)
    objects[:, 8:] = 0
    excess = negatives[:, 4:].sum(1) - 4

    change = solve_weight_change(negatives, excess, objects.T @ objects, negative_weight=0.2)

    assert (excess > 1).float().mean() > 0.8
    assert (excess + negatives @ change).max() < 1
    assert (objects @ change).square().mean().sqrt() < 0.05


@pytest.mark.parametrize(("feature", "is_suppressed"), [(1, True), (0, False)])
def test_negatives_that_equal_the_objects_do_not_suppress_them(feature, is_suppressed):
    weights = torch.tensor([[1.0, 1.0]]).double()
    objects, negatives = torch.eye(2).double()[[0, feature], None].repeat(1, 200, 1)

    (change,) = class_refit._solve_level(weights, objects, negatives)

    assert change[0] > -0.2
    assert bool((negatives @ (weights[0] + change)).sigmoid().max() < 0.15) == is_suppressed


def test_nothing_changes_without_an_excess():
    features, excess = torch.ones(2, 3).double(), torch.tensor([-1, -inf]).double()
    assert not solve_weight_change(features, excess, torch.eye(3).double(), 1.0).any()


@pytest.mark.parametrize("size", [(96, 64), (1, 1)])
def test_synthetic_scenes_depend_only_on_the_seed(size):
    first, same, other = (render_synthetic_scene(size, np.random.default_rng(s)) for s in (0, 0, 1))
    assert (first.shape, first.dtype) == ((*size[::-1], 3), np.uint8)
    assert np.array_equal(first, same)
    assert not np.array_equal(first, other)


def test_a_run_too_short_for_the_refit_gets_its_reserved_time_back():
    network = multibox.build("pico", ["a"], weights="pico", size=64)
    budget = Budget(0, steps=None, seconds=120, finalization_seconds=2)
    train_step = SimpleNamespace(network=network, step_count=10, transform_state={})
    refit = ClassRefit(SimpleNamespace(batch_size=8), train_step, budget)
    assert budget.finalization_seconds == pytest.approx(5)
    refit()
    assert budget.finalization_seconds == pytest.approx(2)
    assert not has_linear_class_layers(multibox.build("ssdlite320", ["a"], weights="none"))


def test_a_frozen_head_is_not_refitted():
    network = multibox.build("pico", ["a"], weights="pico", size=64)
    network.head.requires_grad_(False)
    budget, expected = Budget(0, steps=1000, seconds=None), deepcopy(network.state_dict())
    train_step = SimpleNamespace(network=network, step_count=1000, transform_state={})
    ClassRefit(SimpleNamespace(batch_size=8), train_step, budget)()
    torch.testing.assert_close(network.state_dict(), expected, rtol=0, atol=0)


def test_resuming_after_a_failure_to_save_does_not_refit_again(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(class_refit, "refit_class_layers", refit := Mock())
    monkeypatch.setattr(class_refit, "_MIN_IMAGE_COUNT", 0)
    options = {"arch": "pico", "size": 64, "recipe": {"steps": 2}, "device": "cpu"}
    with monkeypatch.context() as patch:
        patch.setattr(trainer, "save_results", Mock(side_effect=RuntimeError("save failed")))
        with pytest.raises(RuntimeError, match="save failed"):
            multibox.train(shapes, out=tmp_path, **options)
    assert multibox.train(shapes, out=tmp_path, resume=True).finished
    refit.assert_called_once()


@pytest.mark.slow
def test_training_ends_with_a_refit_that_lowers_scores_only_in_unrelated_scenes(
    shapes, tmp_path, monkeypatch
):
    snapshots, refit = [], class_refit.refit_class_layers

    def record_and_refit(network, dataset, image_count, rng, has_expired):
        snapshots.append(deepcopy(network))
        refit(network, dataset, 4, rng, lambda: True)
        torch.testing.assert_close(network.state_dict(), snapshots[0].state_dict(), rtol=0, atol=0)
        refit(network, dataset, 40, rng, has_expired)

    monkeypatch.setattr(class_refit, "refit_class_layers", record_and_refit)
    monkeypatch.setattr(class_refit, "_MIN_IMAGE_COUNT", 1)
    options = {"arch": "pico", "size": 96, "epochs": 6, "device": "cpu"}
    run = multibox.train(shapes, out=tmp_path, **options)
    (before,), after = snapshots, read_network(run.model)

    rng = np.random.default_rng(1)
    scenes = torch.from_numpy(np.stack([render_synthetic_scene((96, 96), rng) for _ in range(24)]))
    with torch.no_grad():
        old, new = (n.decode(n(n.normalise(scenes)))[1].amax((1, 2)) for n in (before, after))
    assert new.mean() < 0.97 * old.mean()  # little, because these classes are shapes too
    old_map, new_map = (multibox.evaluate(shapes, n, device="cpu").map for n in (before, after))
    assert old_map > 0.5
    assert new_map > old_map - 0.05
