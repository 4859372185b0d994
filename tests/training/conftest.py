import pytest
from safetensors.torch import load_file
from support.training import RESUMABLE_OPTIONS

import multibox
from multibox.training.step import TrainStep


@pytest.fixture(scope="session")
def reference_weights(shapes, tmp_path_factory):
    """Return the weights of an uninterrupted run with `RESUMABLE_OPTIONS`."""
    run = multibox.train(shapes, out=tmp_path_factory.mktemp("run"), **RESUMABLE_OPTIONS)
    return load_file(run.model)


@pytest.fixture
def before_step(monkeypatch):
    """Return a function that schedules one call of `hook(train_step)` after `step_count` steps."""

    def schedule_hook(step_count, hook):
        original_step, hooks = TrainStep.step, {step_count: hook}

        def run_step(train_step, *arguments):
            hooks.pop(train_step.step_count, lambda _: None)(train_step)
            return original_step(train_step, *arguments)

        monkeypatch.setattr(TrainStep, "step", run_step)

    return schedule_hook
