"""`--minutes` as a bound, on a fake clock that advances only in convolutions."""

import time
from types import SimpleNamespace

import pytest
import torch
from support.training import TINY_OPTIONS

import multibox
from multibox import MultiboxError
from multibox.images import decode
from multibox.training import session, validation
from multibox.training.budget import FINALIZATION_SECONDS, Budget
from multibox.training.data.image_cache import ImageCache
from multibox.training.deadline import StepTimeoutError, abort_steps_on_timeout


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, slowdown=1, seconds_per_layer=0.0)
    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    monkeypatch.setattr(time, "process_time", lambda: clock.now / clock.slowdown)

    def advance(layer, _):
        clock.now += clock.seconds_per_layer * (
            isinstance(layer, torch.nn.Conv2d) and layer.training
        )

    with torch.nn.modules.module.register_module_forward_pre_hook(advance):
        yield clock


def test_first_step_that_exceeds_the_limit_is_an_error(shapes, tmp_path, clock, before_step):
    before_step(0, lambda _: setattr(clock, "seconds_per_layer", 10))
    with pytest.raises(MultiboxError, match=r"(?s)no step finished.*--batch under 4"):
        multibox.train(shapes, minutes=1, out=tmp_path, **TINY_OPTIONS)
    assert clock.now <= 60


def test_slow_step_and_validation_are_truncated(shapes, tmp_path, clock, before_step, monkeypatch):
    monkeypatch.setattr(validation, "_CPU_CHUNK_SIZE", 2)
    before_step(2, lambda _: setattr(clock, "seconds_per_layer", 10))
    run = multibox.train(shapes, minutes=1, out=tmp_path, **TINY_OPTIONS)
    assert clock.now <= 60
    assert (run.finished, run.read_history()[-1]["step"], run.score.images) == (True, 2, 2)


def test_backward_pass_is_aborted_only_inside_the_block():
    layer, checks = torch.nn.Conv2d(1, 1, 1), iter([False, True])
    with abort_steps_on_timeout(layer, lambda: next(checks)):
        loss = layer(torch.ones(1, 1, 1)).sum()
        with pytest.raises(StepTimeoutError):
            loss.backward()
    layer(torch.ones(1, 1, 1)).sum().backward()
    assert layer.weight.grad.item() == 1


@pytest.mark.parametrize(("slowdown", "factor"), [(1, 1), (3, 4)])
def test_busy_machine_reserves_more_time_for_finalization(clock, slowdown, factor):
    clock.slowdown, budget = slowdown, Budget(0.0, steps=None, seconds=60)
    while budget.update_progress(1) < 1:
        clock.now += 0.25
    assert 60 - clock.now == pytest.approx(factor * FINALIZATION_SECONDS, abs=0.25)


@pytest.fixture
def slow_down_loading(clock, monkeypatch):
    get_image = ImageCache.__getitem__

    def get_image_slowly(cache, index):
        clock.now += 20
        return get_image(cache, index)

    monkeypatch.setattr(session, "get_cpu_count", lambda: 1)  # the fake clock is serial
    return lambda *_: monkeypatch.setattr(ImageCache, "__getitem__", get_image_slowly)


def test_slow_batch_loading_is_truncated(shapes, tmp_path, clock, before_step, slow_down_loading):
    before_step(1, slow_down_loading)
    run = multibox.train(shapes, minutes=1, mosaic=0, out=tmp_path, **TINY_OPTIONS)
    assert clock.now <= 60
    assert (run.finished, run.read_history()[-1]["step"]) == (True, 2)


def test_first_batch_that_exceeds_the_limit_is_an_error(shapes, tmp_path, clock, slow_down_loading):
    slow_down_loading()
    with pytest.raises(MultiboxError, match="no batch was loaded"):
        multibox.train(shapes, minutes=1, mosaic=0, out=tmp_path, **TINY_OPTIONS)
    assert clock.now <= 60


def test_report_decodes_no_more_images_than_its_time_allows(shapes, tmp_path, clock, monkeypatch):
    open_source = decode._open_source

    def open_slowly(source):
        clock.now += 1
        return open_source(source)

    class EndLate(multibox.Callback):
        def on_start(self, state):
            monkeypatch.setattr(decode, "_open_source", open_slowly)
            state.stop()

        def on_validation(self, state, scores):
            clock.now = 52

    run = multibox.train(shapes, minutes=1, out=tmp_path, callbacks=[EndLate()], **TINY_OPTIONS)
    assert 52 < clock.now <= 60
    assert "data:image/" in run.report.read_text()
