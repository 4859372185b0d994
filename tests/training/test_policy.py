from dataclasses import asdict, replace
from math import inf

import numpy as np
import pytest
from support.training import make_square_sample, make_statistics

from multibox import MultiboxError, Recipe
from multibox.data.statistics import DatasetStatistics
from multibox.models.config import Priors, Suppression
from multibox.models.registry import create_card, get_architecture
from multibox.training.input_policy import (
    check_levels_cover_objects,
    choose_crop_side,
    choose_input_size,
    extend_training_scale,
    fit_detection_limit,
    fit_priors,
    measure_training_scale,
)
from multibox.training.options import load_options
from multibox.training.plan import describe_architecture
from multibox.training.policy import (
    DeviceInfo,
    NetworkInfo,
    resolve_training_config,
)
from multibox.training.recipes import TUTORIAL_RECIPE

CPU = DeviceInfo("cpu", ("fp32",), world_size=1, cpu_count=16, can_fork=True, can_compile=True)
GPU = replace(CPU, type="cuda", precisions=("bf16", "fp32"))
LARGE_OBJECTS = make_statistics((640, 480), [(300, 300)], repeats=50)
SMALL_OBJECTS = make_statistics((640, 480), [(20, 20)], repeats=50)


def resolve_config(
    arch="nano", weights="detector", statistics=LARGE_OBJECTS, device=CPU, fan_in=192, **options
):
    architecture = replace(
        describe_architecture(create_card(arch, ["a"]), weights),
        inspect_network=lambda _: NetworkInfo(arch != "ssd300", True, fan_in),
    )
    options = load_options({"data": "unused", **options})
    return resolve_training_config(options, statistics, architecture, device)


def make_square_statistics(image_size, *sides):
    return DatasetStatistics.from_samples([make_square_sample(image_size, *sides)])


@pytest.mark.parametrize(
    ("image_size", "sides", "expected_size", "expected_crop"),
    [
        ((1000, 1000), [400], (288, 288), None),
        ((160, 160), [100], (160, 160), None),  # whole images are not upscaled
        ((384, 384), [6], (768, 768), 192),  # crops are, by up to a factor of two
        ((1000, 1000), [40], (704, 704), 192),
        ((1920, 1080), [10], (1056, 608), 192),
        ((6000, 4000), [30, 1100], (768, 512), 320),
        ((1000, 1000), [10] * 5000 + [600], (416, 416), None),  # the rare class exceeds a crop
    ],
)
def test_input_and_crop_size_follow_object_sizes(image_size, sides, expected_size, expected_crop):
    statistics = make_square_statistics(image_size, *sides)
    assert choose_input_size(statistics) == expected_size
    assert choose_crop_side(statistics, expected_size) == expected_crop


@pytest.mark.parametrize(
    ("small_side", "expected_sides"),
    [(10, {0.5: 288, 2: 320, 15: 544, inf: 640}), (50, {2: 320, 15: 416, 60: 480, inf: 480})],
)
def test_input_size_grows_with_run_length(small_side, expected_sides):
    statistics = make_square_statistics((1000, 1000), small_side, 600)
    sides = {minutes: choose_input_size(statistics, minutes)[0] for minutes in expected_sides}
    assert sides == expected_sides


def test_input_size_without_crops_is_limited_by_run_length():
    statistics = make_square_statistics((1000, 1000), 10)
    assert choose_input_size(statistics, 2, allow_crops=False) == (320, 320)


def test_rare_class_of_small_objects_increases_input_size():
    common = [100] * 100
    assert choose_input_size(make_square_statistics((2000, 2000), *common)) == (576, 576)
    assert choose_input_size(make_square_statistics((2000, 2000), *common, 20, 20)) == (800, 800)


def test_fit_priors_moves_only_the_nearest_prior():
    priors = get_architecture("ssd300").priors
    fitted = fit_priors(priors, np.full((500, 2), (18, 50)))
    before, after = (np.vstack([level.shapes for level in p.levels]) for p in (priors, fitted))
    has_moved = np.abs(after - before).max(1) > 0.1
    np.testing.assert_allclose(after[has_moved], [[18, 50]], atol=0.3)


@pytest.mark.parametrize(
    ("arch", "minutes", "is_short", "is_dynamic"),
    [
        ("nano", 2, True, True),
        ("small", 60, True, True),
        ("small", 180, False, True),
        ("ssdlite320", 2, True, False),
    ],
)
def test_recipe_depends_on_architecture_and_run_length(arch, minutes, is_short, is_dynamic):
    config = resolve_config(arch, "imagenet", minutes=minutes)
    recipe = config.recipe
    assert (recipe.frozen == ("early",)) == is_short
    assert (recipe.first_scale < 1) == (is_short and is_dynamic)
    assert {recipe.task_alignment, recipe.class_balance, recipe.softmax_weight} == {is_dynamic / 2}
    assert config.runtime.compile != is_short


@pytest.mark.parametrize(
    ("sides", "minutes", "expected", "outer_zoom"),
    [
        ([300, 330], 2, "steady", 0.16),
        ([100, 300], 2, "gentle", 0.16),
        ([300, 330], 60, "fast", 0.16),
        ([20, 22], 60, "steady", 0.24),  # crops narrow the zoom range at any run length
        ([20, 60], 60, "gentle", 0.16),
    ],
)
def test_zoom_range_follows_object_size_spread(sides, minutes, expected, outer_zoom):
    statistics = make_statistics((640, 480), [(side, side) for side in sides], repeats=100)
    config = resolve_config(statistics=statistics, size=320, minutes=minutes)
    assert (config.recipe.augmentation, config.recipe.outer_zoom) == (expected, outer_zoom)
    assert (config.recipe.outer_zoom_iou < 1) == (expected == "steady")
    assert config.recipe.identity_zoom == (0.75 if expected == "steady" else 0.2)
    assert config.recipe.low_resolution == (0.1 if config.recipe.crop else 0)


@pytest.mark.parametrize(
    ("arch", "options", "expected"),
    [
        ("nano", {}, "dynamic"),
        ("small", {"size": 320}, "dynamic"),
        ("nano", {"recipe": "paper"}, "stretch"),
        ("nano", {"recipe": {"augmentation": "ssd"}}, "stretch"),
        ("ssdlite320", {}, "stretch"),
    ],
)
def test_aspect_ratio_is_kept_if_the_network_and_augmentation_allow_it(arch, options, expected):
    assert resolve_config(arch, **options).resize_mode == expected


def test_coarse_levels_are_kept_if_a_class_would_outgrow_the_fine_ones_when_closer():
    def count_levels(large_side):
        statistics = make_square_statistics((640, 640), *[20, large_side] * 50)
        return len(resolve_config(statistics=statistics, size=640).priors.levels)

    assert (count_levels(70), count_levels(100)) == (2, 4)


def test_large_class_cannot_be_added_to_a_model_with_only_the_fine_levels():
    nano = get_architecture("nano")
    card = replace(create_card("nano", ["a"], 640), priors=Priors(nano.priors.levels[:2]))
    check_levels_cover_objects(card, nano, SMALL_OBJECTS)
    with pytest.raises(
        MultiboxError, match="up to 112 input pixels, but the new classes reach 346"
    ):
        check_levels_cover_objects(card, nano, LARGE_OBJECTS)


@pytest.mark.parametrize(("object_count", "expected"), [(50, (200, 400)), (300, (600, 1200))])
def test_detection_limit_covers_the_densest_training_image(object_count, expected):
    statistics = make_square_statistics((640, 640), *[20] * object_count)
    config = fit_detection_limit(Suppression(), statistics)
    assert (config.max_detections, config.top_k) == expected


def test_training_scale_records_image_sizes_and_the_objects_of_each_branch():
    scale = measure_training_scale(SMALL_OBJECTS, ["a"], has_small_objects=True)
    assert scale.image_size == scale.min_image_size == scale.max_image_size == (640, 480)
    card = replace(create_card("nano", ["b"]), training_scale=scale)
    extended = extend_training_scale(card, make_statistics((400, 400), [(40, 40)]))
    assert extended.object_sides == pytest.approx({"a": 20 / (640 * 480) ** 0.5, "b": 0.1})
    assert (extended.image_size, extended.large_object_length) == ((640, 480), pytest.approx(0.1))


@pytest.mark.parametrize(
    ("arch", "fan_in", "expected"), [("ssd300", 3 * 3 * 1024, 1), ("dssd321", 5 * 5 * 1024, 0.055)]
)
def test_head_learning_rate_is_reduced_only_above_ssd300_fan_in(arch, fan_in, expected):
    recipe = resolve_config(arch, "imagenet", fan_in=fan_in, batch=32).recipe
    assert recipe.head_lr_factor == pytest.approx(expected, abs=1e-3)


def test_default_recipe_is_the_fast_recipe_of_a_long_run_with_a_fixed_input():
    config = resolve_config("ssdlite320", "imagenet", minutes=180)
    assert config.recipe == Recipe(minutes=180)


def test_runtime_settings_depend_on_the_device():
    cpu, gpu = (resolve_config(device=device, size=512).runtime for device in (CPU, GPU))
    assert (cpu.precision, cpu.workers, cpu.validation_images) == ("fp32", 2, 200)
    assert (gpu.precision, gpu.workers, gpu.validation_images) == ("bf16", 14, 5000)
    assert resolve_config(device=replace(CPU, can_fork=False), workers=4).runtime.workers == 0


@pytest.mark.parametrize(
    "overrides",
    [{"weight_decay": 0.01}, {"learning_rate": 0.1}, {"augmentation": "fast"}, {"frozen": ()}],
)
def test_override_changes_only_its_field(overrides):
    default = resolve_config(minutes=2)
    expected = replace(default, recipe=replace(default.recipe, **overrides))
    assert resolve_config(minutes=2, recipe=overrides) == expected != default


@pytest.mark.parametrize("overrides", [{"batch": 64}, {"minutes": 200}, {"epochs": 3}])
def test_override_of_batch_or_length_is_equivalent_to_the_option(overrides):
    assert resolve_config(recipe=overrides) == resolve_config(**overrides) != resolve_config()


def test_options_take_precedence_over_overrides():
    recipe = resolve_config(recipe={"learning_rate": 0.1, "steps": 9}, rate=0.2, epochs=3).recipe
    assert (recipe.learning_rate, recipe.steps, recipe.epochs) == (0.2, None, 3)


def test_disabling_crops_selects_the_size_and_recipe_for_whole_images():
    cropped = resolve_config(statistics=SMALL_OBJECTS)
    whole = resolve_config(statistics=SMALL_OBJECTS, recipe={"crop": None})
    assert (cropped.recipe.crop, cropped.recipe.first_scale) == (192, 1)
    assert (whole.recipe.crop, whole.recipe.first_scale) == (None, 0.6)
    assert whole.size == choose_input_size(SMALL_OBJECTS, allow_crops=False) < cropped.size


def test_overrides_apply_to_the_named_base_recipe():
    config = resolve_config("ssd300", recipe={"base": "tutorial", "warm_up": 0.1})
    assert config.recipe == replace(TUTORIAL_RECIPE, warm_up=0.1)


@pytest.mark.parametrize("recipe", [Recipe(steps=3), asdict(Recipe(steps=3))])
def test_complete_recipe_is_used_as_given(recipe):
    assert resolve_config(statistics=SMALL_OBJECTS, recipe=recipe).recipe == Recipe(steps=3)


@pytest.mark.parametrize("recipe", [{"crop": 192}, Recipe(first_scale=0.5)])
def test_fixed_input_rejects_crops_and_progressive_resizing(recipe):
    with pytest.raises(MultiboxError, match="ssd300 has a fixed input size"):
        resolve_config("ssd300", recipe=recipe)


@pytest.mark.parametrize(
    ("options", "expected_batch"),
    [({"minutes": 1}, 8), ({"minutes": 60}, 60), ({"minutes": 1, "device": GPU}, 192), ({}, 192)],
)
def test_timed_cpu_run_limits_the_published_batch_size(options, expected_batch):
    paper = {"arch": "ssdlite320", "weights": "imagenet", "recipe": "paper"}
    published, recipe = resolve_config(**paper).recipe, resolve_config(**paper, **options).recipe
    assert recipe.batch == expected_batch
    assert recipe.learning_rate == pytest.approx(published.learning_rate * expected_batch / 192)
    assert resolve_config(**paper, **options, batch=100).recipe.batch == 100
    assert resolve_config(**paper, **options, rate=0.5).recipe.learning_rate == 0.5
