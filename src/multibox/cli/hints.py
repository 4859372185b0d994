"""Hints for users who type a command or an option of Ultralytics' `yolo` command."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from cyclopts import CycloptsError, CycloptsPanel, UnknownCommandError, UnknownOptionError

_COMMAND_HINTS = {
    "val": "`multibox eval DATA --model MODEL`",
    "track": "`multibox predict SOURCE --track`",
    "detect": "`multibox train`, `eval`, `predict` or `export`, with no task name",
    "benchmark": "`multibox bench`",
    "checks": "`multibox info`",
    "solutions": "`multibox predict` with --line, --zone or --blur",
}
_OPTION_HINTS = {
    "conf": "--score",
    "imgsz": "--size, when training or exporting: a model predicts at its own size",
    "max-det": "--max-detections",
    "vid-stride": "--stride",
    "half": "--precision fp16",
    "time": "--minutes",
    "lr0": "--rate",
    "cfg": "--config",
    "tracker": "--track",
    "format": "--out, with the suffix .onnx, .tflite or .param",
    "pretrained": "--weights",
    "model": "--model, or --weights in `train`; `export` takes the model as an argument",
    "weights": "--model, or --weights in `train`",
    "save-crop": "--crops DIRECTORY",
    "save-json": "--json FILE",
    "save-txt": "`multibox label --to yolo`, or --csv FILE",
    "single-cls": "--rename OLD=NEW, with one new name for all classes",
    **dict.fromkeys(("data", "source"), "a plain argument, as in `multibox COMMAND PATH`"),
    **dict.fromkeys(("project", "name", "save", "plots"), "--out DIRECTORY"),
    **dict.fromkeys(("fliplr", "flipud"), "--flip"),
}
# These have the same name in both programs, but Ultralytics takes them as NAME=VALUE.
_SHARED_OPTIONS = frozenset(
    {"agnostic-nms", "batch", "classes", "device", "epochs", "freeze", "int8", "iou", "mosaic"}
    | {"nms", "resume", "seed", "show", "split"}
)


def format_error(error: CycloptsError) -> object:
    """Render a parsing error, with a hint instead of a spelling suggestion if there is one."""
    if isinstance(error, UnknownCommandError) and error.unused_tokens:
        if hint := _COMMAND_HINTS.get(command := error.unused_tokens[0]):
            return CycloptsPanel(f'Unknown command "{command}". Use {hint}.')
    elif isinstance(error, UnknownOptionError):
        option = (error.token.keyword or error.token.value).partition("=")[0]
        if hint := _OPTION_HINTS.get(_normalize_name(option)):
            return CycloptsPanel(f"Unknown option: {option}. In multibox, use {hint}.")
    return CycloptsPanel(error)


def list_assignment_hints(arguments: Sequence[str]) -> list[str]:
    """Return a hint for each argument such as `conf=0.5`, which would be taken for a path."""
    hints, last_option = [], ""
    for previous, argument in pairwise(arguments):
        last_option = previous if previous.startswith("-") else last_option
        is_value = last_option in (previous, "--rename") or argument.startswith("-")
        name, separator, _ = argument.partition("=")
        name = _normalize_name(name)
        hint = f"--{name}" if name in _SHARED_OPTIONS else _OPTION_HINTS.get(name)
        if separator and hint and not is_value and not Path(argument).exists():
            hints.append(f"Instead of {argument}, use {hint}.")
    return hints


def _normalize_name(name: str) -> str:
    return name.lstrip("-").replace("_", "-")
