import runpy
from dataclasses import fields, replace
from pathlib import Path

import pytest
from docstring_parser import parse

import multibox
from multibox import Recipe
from multibox.data.shapes import draw_shapes
from multibox.models import registry
from multibox.models.architectures.base import PaperTraining
from multibox.training.recipes import TUTORIAL_RECIPE, build_paper_recipe


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return draw_shapes(tmp_path_factory.mktemp("data") / "shapes", count=200, seed=2)


@pytest.fixture
def arch(monkeypatch):
    """Register an architecture that is small enough to train from scratch in seconds."""
    monkeypatch.setattr(registry, "_registered", {})
    example = Path(__file__).parents[2] / "examples/own_member.py"
    return multibox.register(runpy.run_path(example)["PLAIN"]).name


# The name "tutorial" requires SSD300, which would take an hour here.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "rate"),
    [("fast", 0.01), ("paper", 0.01), pytest.param(TUTORIAL_RECIPE, 0.02, id="tutorial")],
)
def test_recipe_generalizes_to_the_test_split(data, arch, tmp_path, recipe, rate):
    options = {"recipe": recipe, "rate": rate, "batch": 16, "epochs": 18, "size": 64}
    scores = multibox.evaluate(data, multibox.train(data, arch=arch, out=tmp_path, **options))
    assert (scores.split, scores.images) == ("test", 30)
    assert scores.map > 0.2


@pytest.mark.parametrize("recipe", [build_paper_recipe(PaperTraining()), TUTORIAL_RECIPE])
def test_learning_rate_drops_at_the_published_milestones(recipe):
    factors = map(recipe.get_lr_factor, (0, 0.666, 0.667, 0.833, 0.834))
    assert list(factors) == [1, 1, 0.1, 0.1, 0.01]


def test_default_schedule_warms_up_decays_and_ends_without_mosaics():
    recipe = Recipe()
    assert [round(recipe.get_lr_factor(progress), 2) for progress in (0, 0.1, 1)] == [0, 1, 0]
    assert recipe.get_mixing_probabilities(0, 0) == (0, 0)
    assert recipe.get_mixing_probabilities(5, 0.1) == pytest.approx((0.2, 0), abs=0.01)
    assert recipe.get_mixing_probabilities(80, 0.8) == (0.8, 0.4)
    assert recipe.get_mixing_probabilities(95, 0.95) == (0, 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batch": 0}, "batch must be above zero"),
        ({"learning_rate": -1}, "learning_rate must be above zero"),
        ({"epochs": 3}, "at most one of steps, epochs and minutes"),
    ],
)
def test_invalid_recipe_is_rejected(changes, message):
    with pytest.raises(multibox.MultiboxError, match=message):
        replace(TUTORIAL_RECIPE, **changes)


def test_every_field_is_documented():
    documented = [parameter.arg_name for parameter in parse(Recipe.__doc__).params]
    assert documented == [field.name for field in fields(Recipe)]


def test_progressive_resizing_has_one_scale_for_each_quarter():
    scales = [Recipe(first_scale=0.4).get_input_scale(percent / 100) for percent in range(101)]
    assert scales == pytest.approx([0.4] * 25 + [0.6] * 25 + [0.8] * 25 + [1.0] * 26)
