"""`--config`, and the settings that a run saves."""

import inspect
import json
from dataclasses import fields

import pytest
import torch
from safetensors.torch import load_file
from support.training import (
    RESUMABLE_OPTIONS,
    TINY_OPTIONS,
    assert_resumes_to,
    train_until_interrupted,
)

import multibox
from multibox import MultiboxError, Reading, Recipe, Run
from multibox.cli.app import main
from multibox.training.options import TrainOptions, load_options, save_settings


@pytest.mark.slow
def test_saved_settings_reproduce_the_run(shapes, tmp_path):
    first = multibox.train(shapes, epochs=1, size=(96, 64), seed=3, out=tmp_path / "first")
    saved = json.loads(first.settings.read_text())
    assert [saved[name] for name in ("arch", "weights", "size")] == ["nano", "bundled", "96x64"]
    assert None not in (saved[name] for name in ("batch", "rate", "freeze", "mosaic", "priors"))
    second = Run(tmp_path / "second")
    main(["train", str(shapes), "--config", str(first.settings), "--out", str(second.folder)])
    torch.testing.assert_close(load_file(second.model), load_file(first.model), atol=0, rtol=0)


def test_custom_recipe_is_applied_and_saved(shapes, tmp_path):
    recipe = Recipe(optimiser="sgd", decay=((0.5, 0.1),), warm_up=0, steps=3)
    run = multibox.train(shapes, recipe=recipe, out=tmp_path, **TINY_OPTIONS)
    last = [record for record in run.read_history() if "rate" in record][-1]
    assert (last["step"], last["rate"]) == (3, pytest.approx(2e-4))
    assert load_options({"data": shapes, "config": run.settings}).recipe == recipe


def test_recipe_overrides_from_a_file_are_resolved_saved_and_logged(shapes, tmp_path, caplog):
    (config := tmp_path / "config.yaml").write_text("recipe: {weight_decay: 1e-3, steps: 2}")
    run = multibox.train(shapes, config=config, out=tmp_path / "run", **TINY_OPTIONS)
    resolved = json.loads(run.resolved_config.read_text())
    assert (resolved["size"], resolved["runtime"]["device"]) == ([64, 64], "cpu")
    recipe = resolved["recipe"]
    assert (recipe["weight_decay"], recipe["steps"], recipe["task_alignment"]) == (1e-3, 2, 0.5)
    assert "weight_decay=0.001" in caplog.text
    saved = load_options({"data": shapes, "config": run.settings})
    assert saved.recipe_overrides == {"weight_decay": 1e-3, "steps": 2}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '\ufeff{"lr": 1e-3, "minutes": 2, "seed": 1, "reading": {"exif": "stored"}}'),
        ("a.yaml", "rate: 1e-3\r\nminutes: 2\r\nseed: 1\r\nexif: stored\r\n"),
        ("a.toml", "rate = 0.001\nminutes = 2\nseed = 1\nexif = 'stored'"),
    ],
)
def test_arguments_take_precedence_over_the_config_file(tmp_path, name, text):
    (tmp_path / name).write_text(text, "utf-8")
    arguments = {"epochs": 3, "seed": 0, "reading": Reading(crowd_as_objects=True)}
    options = load_options({"data": "cells", "config": tmp_path / name, **arguments})
    assert (options.rate, options.minutes, options.epochs, options.seed) == (1e-3, None, 3, 0)
    assert options.reading == Reading(exif="stored", crowd_as_objects=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch: 3", "Unknown option 'epoch'. Did you mean 'epochs'"),
        ("recipe: {optimizer: sgd}", "Did you mean 'optimiser'"),
        ("recipe: {base: quick}", "'quick' for recipe"),
        ("recipe: {batch: 0}", "Recipe.batch must be above zero"),
        ("batch: many", r"Expected `int \| null`, got `str` for batch"),
        ("- 3", "not a mapping of options"),
        ("seed: 1\nbatch: a: b", r"invalid YAML \(line 2, column 9"),
    ],
)
def test_invalid_config_file_is_reported_with_its_path(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(MultiboxError, match=rf"a\.yaml: .*{message}"):
        multibox.train("cells", config=tmp_path / "a.yaml")


@pytest.mark.parametrize(
    ("name", "template"), [("a.yaml", "a: {}"), ("a.json", '{{"a": {}}}'), ("a.toml", "a = {}")]
)
def test_deeply_nested_config_file_is_rejected(tmp_path, name, template):
    (tmp_path / name).write_text(template.format("[" * 400_000 + "]" * 400_000))
    with pytest.raises(MultiboxError, match=rf"{name}: .*(nesting limit|nested too deeply)"):
        multibox.train("cells", config=tmp_path / name)


def test_settings_with_the_backbone_in_the_variant_are_migrated(tmp_path):
    run = Run(tmp_path)
    run.settings.write_text('{"backbone": null, "variant": {"backbone": "resnet18", "width": 8}}')
    options = load_options({"data": "cells", "config": run.settings})
    assert (options.backbone, options.variant) == ("resnet18", {"width": 8})


def test_train_signature_matches_the_options_and_leaves_defaults_to_them():
    parameters = inspect.signature(multibox.train).parameters
    assert list(parameters) == [field.name for field in fields(TrainOptions)]
    # Any other default would take precedence over the config file.
    assert {p.default for p in parameters.values() if p.kind is p.KEYWORD_ONLY} == {None, ()}


def test_resume_accepts_a_subset_of_the_saved_recipe_fields_but_no_change(tmp_path):
    recipe = Recipe(warm_up=0.1)
    save_settings(Run(tmp_path), TrainOptions("cells", recipe=recipe))
    arguments = {"data": "cells", "out": tmp_path, "resume": True}
    assert load_options(arguments | {"recipe": {"warm_up": 0.1}}).recipe == recipe
    with pytest.raises(MultiboxError, match=r"not started with --recipe\.warm-up 0\.2"):
        load_options(arguments | {"recipe": {"warm_up": 0.2}})


@pytest.mark.slow
def test_resume_uses_the_saved_reading_options(shapes, tmp_path, reference_weights):
    options, out = RESUMABLE_OPTIONS | {"reading": Reading(voc_base=0)}, tmp_path / "run"
    expected = load_file(multibox.train(shapes, out=tmp_path / "reference", **options).model)
    assert not all(map(torch.equal, expected.values(), reference_weights.values(), strict=True))
    train_until_interrupted(shapes, out, **options)
    with pytest.raises(MultiboxError, match="not started with --exif stored"):
        multibox.train(shapes, out=out, resume=True, reading=Reading(exif="stored"))
    assert_resumes_to(expected, shapes, out)
