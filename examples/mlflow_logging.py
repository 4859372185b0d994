"""Record a run's configuration, metrics and model in MLflow, with a callback.

pip install mlflow
python examples/mlflow_logging.py DATA OUT

MLflow's own environment variables, such as MLFLOW_TRACKING_URI, select the server.
"""

import os
import sys
from collections.abc import Mapping

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # read on import

import mlflow

import multibox


class MlflowLogger(multibox.Callback):
    def on_start(self, state: multibox.TrainState) -> None:
        mlflow.start_run(run_name=state.run.folder.name)
        mlflow.log_params(state.config)

    def on_log(self, state: multibox.TrainState, values: Mapping[str, float]) -> None:
        mlflow.log_metrics({**values, "epoch": state.epoch}, step=state.step)

    def on_end(self, state: multibox.TrainState) -> None:
        if state.run.finished:
            mlflow.log_artifact(str(state.run.model))
        mlflow.end_run("FINISHED" if state.run.finished else "FAILED")


if __name__ == "__main__":
    dataset_directory, run_directory = sys.argv[1:]
    print(multibox.train(dataset_directory, out=run_directory, callbacks=[MlflowLogger()]))
