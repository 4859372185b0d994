import runpy
from pathlib import Path

import pytest
from support.training import TINY_OPTIONS

import multibox

EXAMPLES = Path(__file__).parents[2] / "examples"
STEPS_PER_EPOCH = 7  # 28 training images in batches of 4

pytestmark = pytest.mark.slow


def test_custom_loop_trains_and_saves_model(shapes, tmp_path):
    model_path = tmp_path / "model.safetensors"
    runpy.run_path(EXAMPLES / "own_loop.py")["main"](shapes, model_path, epochs=12, size=96)
    assert multibox.evaluate(shapes, model_path).map > 0.3
    assert "trained on 28" in multibox.evaluate(shapes, model_path, split="all").cautions[0]


def test_early_stopping_ends_run_and_writes_results(shapes, tmp_path):
    callback_class = runpy.run_path(EXAMPLES / "early_stopping.py")["EarlyStopping"]
    callback = callback_class(patience=2, min_delta=1)  # only the first epoch is an improvement
    run = multibox.train(shapes, epochs=100, out=tmp_path, callbacks=[callback], **TINY_OPTIONS)
    assert run.read_history()[-1]["step"] == 3 * STEPS_PER_EPOCH
    assert run.finished
    assert run.report.exists()


def test_mlflow_callback_records_configuration_metrics_and_model(shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path / 'mlflow.db'}")
    monkeypatch.chdir(tmp_path)
    mlflow = pytest.importorskip("mlflow", reason="run `make test-examples`")
    callback = runpy.run_path(EXAMPLES / "mlflow_logging.py")["MlflowLogger"]()
    run = multibox.train(shapes, epochs=1, out="run", callbacks=[callback], **TINY_OPTIONS)
    record = mlflow.last_active_run()
    assert (record.info.status, record.data.params["epochs"]) == ("FINISHED", "1")
    assert record.data.metrics["epoch"] == 1
    assert record.data.metrics["map"] == pytest.approx(run.read_history()[-1]["map"], abs=1e-4)
    [artifact] = mlflow.MlflowClient().list_artifacts(record.info.run_id)
    assert (artifact.path, artifact.file_size) == (run.model.name, run.model.stat().st_size)
