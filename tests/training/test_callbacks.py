import json

import pytest
import torch
from support.training import TINY_OPTIONS

import multibox
from multibox.training import threads


class EventRecorder(multibox.Callback):
    validate_every = 1

    def __init__(self):
        self.events, self.logged_keys = [], set()

    def on_start(self, state):
        self.events.append(("start", state.step))
        self.config = state.config

    def on_log(self, state, values):
        self.logged_keys |= values.keys()

    def on_epoch_end(self, state):
        self.events.append(("epoch", state.step))

    def on_validation(self, state, scores):
        self.events.append((f"validated {scores.images}", state.step))

    def on_end(self, state):
        self.events.append(("end", state.step))


def test_hooks_are_called_in_order(shapes, tmp_path):
    recorder = EventRecorder()
    multibox.train(shapes, epochs=2, out=tmp_path, callbacks=[recorder], **TINY_OPTIONS)
    assert recorder.events == [
        *[("start", 0), ("epoch", 7), ("validated 6", 7)],
        *[("epoch", 14), ("validated 6", 14), ("end", 14)],
    ]
    expected_keys = {"loss", "class_loss", "box_loss", "rate", "speed", "waiting", "map"}
    assert recorder.logged_keys == expected_keys
    assert multibox.Run(tmp_path).read_history()[-1]["epoch"] == 2

    config = json.loads(json.dumps(recorder.config))
    recipe = json.loads((tmp_path / "resolved_config.json").read_text())["recipe"]
    assert {name: config[f"recipe.{name}"] for name in recipe} == recipe
    assert (config["arch"], config["epochs"], config["runtime.device"]) == ("nano", 2, "cpu")


def test_exception_in_a_callback_saves_a_checkpoint(shapes, tmp_path):
    class FailingCallback(multibox.Callback):
        def on_epoch_end(self, state):
            raise KeyError("callback error")

    with pytest.raises(KeyError, match="callback error"):
        multibox.train(
            shapes, epochs=2, out=tmp_path, callbacks=[FailingCallback()], **TINY_OPTIONS
        )
    multibox.train(shapes, out=tmp_path, resume=True, callbacks=[recorder := EventRecorder()])
    assert recorder.events[0] == ("start", 7)


def test_exception_in_on_end_does_not_skip_other_callbacks(shapes, tmp_path, monkeypatch):
    class FailingCallback(multibox.Callback):
        def on_start(self, state):
            state.stop()

        def on_end(self, state):
            raise KeyError("callback error")

    thread_counts = [4]  # the run reduces the caller's count to the CPU count
    monkeypatch.setattr(threads, "get_cpu_count", lambda: 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)
    callbacks = [FailingCallback(), recorder := EventRecorder()]
    with pytest.raises(KeyError, match="callback error"):
        multibox.train(shapes, epochs=1, out=tmp_path, callbacks=callbacks, **TINY_OPTIONS)
    assert recorder.events[-1] == ("end", 0)
    assert thread_counts == [4, 1, 4]
