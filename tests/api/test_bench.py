import pytest
from support.inference import save_test_model

import multibox
from multibox.inference.engines.compiled_graph import get_cpu_precisions


def test_bench_measures_each_precision(tmp_path):
    model_path = save_test_model(tmp_path / "model.safetensors")
    timings = multibox.bench(model_path, device="cpu", seconds=0.01)
    assert [timing.precision for timing in timings] == get_cpu_precisions()
    assert all(timing.network_ms > 0 and timing.pictures_per_second > 0 for timing in timings)


def test_bench_builds_an_architecture_by_name(monkeypatch):
    def raise_with_architecture(network, **_):
        raise InterruptedError(network.card.arch)

    monkeypatch.setattr("multibox.api.load.load", raise_with_architecture)  # compiling takes long
    with pytest.raises(InterruptedError, match="ssdlite320"):
        multibox.bench("ssdlite320", precision="fp32")
