from dataclasses import replace

import numpy as np
import torch
from support.training import SMALL_NETWORK, TINY_OPTIONS

import multibox
from multibox.data.loading import load_dataset
from multibox.training import distributed, plan
from multibox.training.distributed import Distributed
from multibox.training.options import TrainOptions

FAILING_DEVICE = torch.device("meta")  # it has no data, so the trial step raises


def test_run_falls_back_to_the_cpu_if_the_trial_step_fails(shapes, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(distributed, "select_device", lambda _: FAILING_DEVICE)
    run = multibox.train(shapes, epochs=1, out=tmp_path, **TINY_OPTIONS | {"device": "auto"})
    assert "Training on the CPU, because a trial step on meta failed" in caplog.text
    assert run.finished


def test_fallback_gets_the_input_size_recipe_and_initial_weights_of_a_cpu_run(shapes, monkeypatch):
    # Large images with both tiny and large objects, so that only run length limits the input size.
    dataset, boxes = load_dataset(shapes), np.array([[0.0, 0, 10, 10], [0, 0, 600, 600]])
    flags = np.zeros(2, bool)
    fields = {"boxes": boxes, "labels": np.arange(2), "difficult": flags, "crowd": flags}
    samples = [replace(sample, size=(1000, 1000), **fields) for sample in dataset.split("train")]
    monkeypatch.setattr(
        plan, "split_train_val", lambda *_: replace(dataset, splits={"train": samples})
    )

    def plan_run(device, device_option):
        torch.manual_seed(0)
        options = TrainOptions(shapes, minutes=2, device=device_option, **SMALL_NETWORK)
        return plan.plan_new_run(options, dataset, Distributed(device))

    cpu = plan_run(torch.device("cpu"), "auto")
    fallback, unprobed = plan_run(FAILING_DEVICE, "auto"), plan_run(FAILING_DEVICE, "meta")
    assert (unprobed.config.size, fallback.network.card.size) == ((640, 640), (320, 320))
    assert fallback.config == cpu.config
    actual, expected = fallback.network.state_dict(), cpu.network.state_dict()
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
