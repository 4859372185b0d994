"""The built-in callbacks that record a run: `history.jsonl`, TensorBoard and a progress bar."""

import logging
import time
from collections.abc import Mapping
from math import inf
from typing import Any

import msgspec
from rich.progress import BarColumn, TaskProgressColumn, TextColumn
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from multibox.evaluation.metrics import Scores
from multibox.training.callbacks import Callback, TrainState
from multibox.utils.files import write_file
from multibox.utils.terminal import create_progress_bar

logger = logging.getLogger(__name__)

_PROGRESS_LINE_SECONDS = 15
_TENSORBOARD_TAGS = {
    "loss": "loss/total",
    "class_loss": "loss/class",
    "box_loss": "loss/box",
    "rate": "rate",
    "speed": "speed/pictures_per_second",
    "waiting": "speed/waiting_for_data",
    "map": "val/mAP",
}


class HistoryLogger(Callback):
    """Appends each record to `history.jsonl`."""

    def on_start(self, state: TrainState) -> None:
        # A resumed run repeats the steps after its checkpoint, so their records are dropped.
        records = [
            record | {"step": int(record["step"])}
            for record in state.run.read_history()
            if record["step"] <= state.step
        ]
        write_file(state.run.history, msgspec.json.Encoder().encode_lines(records), overwrite=True)

    def on_log(self, state: TrainState, values: Mapping[str, float]) -> None:
        record = {"step": state.step, "epoch": state.epoch, "minutes": state.seconds / 60, **values}
        with state.run.history.open("ab") as file:
            file.write(msgspec.json.encode(record) + b"\n")


class TensorBoardLogger(Callback):
    """Writes TensorBoard events synchronously, so that the trainer can report a full disk.

    `SummaryWriter` writes from a background thread, where that error prints a traceback.
    """

    def on_start(self, state: TrainState) -> None:
        self._path = state.run.folder / f"events.out.tfevents.{time.time_ns()}"
        self._write_event(file_version="brain.Event:2")
        if state.step:  # makes TensorBoard discard the steps that a resumed run repeats
            self._write_event(step=state.step + 1, session_log=SessionLog(status=SessionLog.START))

    def on_log(self, state: TrainState, values: Mapping[str, float]) -> None:
        scalars = [Summary.Value(tag=_TENSORBOARD_TAGS[k], simple_value=values[k]) for k in values]
        self._write_event(step=state.step, summary=Summary(value=scalars))

    def _write_event(self, **fields: Any) -> None:
        with self._path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())


class ProgressLogger(Callback):
    """Shows a progress bar on a terminal, and logs a periodic line otherwise."""

    def __init__(self) -> None:
        columns = BarColumn(bar_width=16), TaskProgressColumn(), TextColumn("{task.description}")
        self._bar = create_progress_bar(*columns)
        self._task = self._bar.add_task("starting", total=1)
        self._map_text = ""
        self._last_line_time = -inf

    def on_start(self, state: TrainState) -> None:
        self._bar.start()

    def on_validation(self, state: TrainState, scores: Scores) -> None:
        self._map_text = f"  {scores.map_name} {scores.map:.3f}"

    def on_log(self, state: TrainState, values: Mapping[str, float]) -> None:
        if "loss" not in values:
            return
        minutes, seconds = divmod(round(max(state.seconds_left, 0)), 60)
        decimals = int(values["speed"] < 10)
        text = (
            f"epoch {state.epoch:.1f}  loss {values['loss']:.3f}{self._map_text}  "
            f"{values['speed']:.{decimals}f} images/s  data wait {values['waiting']:.0%}  "
            f"{minutes}:{seconds:02} left"
        )
        self._bar.update(self._task, completed=state.progress, description=text)
        if self._bar.disable and state.seconds - self._last_line_time >= _PROGRESS_LINE_SECONDS:
            self._last_line_time = state.seconds
            logger.info("%3.0f%%  %s", 100 * state.progress, text)

    def on_end(self, state: TrainState) -> None:
        self._bar.stop()
