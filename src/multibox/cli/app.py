"""The entry point: dispatches to a command, and maps errors to messages and exit codes."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from threading import current_thread, main_thread

from cyclopts import App, Parameter

from multibox import __version__
from multibox.cli.hints import format_error, list_assignment_hints
from multibox.utils.errors import MultiboxError

# Command name -> ("MODULE.FUNCTION", summary). The handler is `commands.MODULE.run_FUNCTION`.
COMMANDS = {
    "predict": ("predict.predict", "Detect objects in images, directories and video."),
    "label": ("label.label", "Generate draft labels for images with a model."),
    "train": ("train.train", "Train a detector on a labeled dataset."),
    "eval": ("evaluate.evaluate", "Evaluate or compare models, or saved detections."),
    "calibrate": ("evaluate.calibrate", "Choose and store a score threshold for each class."),
    "check": ("data.check", "Validate a dataset and print its statistics."),
    "audit": ("audit.audit", "Rank the suspected label errors of a dataset."),
    "convert": ("data.convert", "Convert a dataset to another label format."),
    "export": ("export.export", "Export a model to ONNX, LiteRT or NCNN."),
    "serve": ("serve.serve", "Detect objects in images sent over HTTP."),
    "import": ("models.import_checkpoint", "Convert another project's checkpoint."),
    "info": ("models.info", "Describe a model, or this machine."),
    "bench": ("models.bench", "Benchmark a model on this machine."),
    "models": ("models.models", "List the architectures."),
}

app = App(
    name="multibox",
    version=__version__,
    help="Train, evaluate and run SSD-family object detectors.",
    default_parameter=Parameter(negative=()),
    error_formatter=format_error,
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
for index, (name, (target, summary)) in enumerate(COMMANDS.items()):
    # Cyclopts resolves an import path only when its command is used.
    app.command(f"multibox.cli.signatures:{target}", name=name, help=summary, sort_key=index)


def main(arguments: list[str] | None = None) -> None:
    """Run the command line with `arguments`, which default to `sys.argv[1:]`."""
    if isinstance(sys.stdout, TextIOWrapper):  # an unencodable name must not abort the command
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        if arguments and arguments[0] in COMMANDS and (hints := list_assignment_hints(arguments)):
            raise MultiboxError("\n".join(["options have the form --NAME VALUE.", *hints]))
        with _interrupt_on_sigterm() as received_signals:
            app(arguments)
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (MultiboxError, OSError) as error:
        from multibox.utils.terminal import escape_control_characters

        sys.exit("multibox: " + "\n".join(map(escape_control_characters, str(error).split("\n"))))
    except ModuleNotFoundError as error:
        sys.exit(f'multibox: this needs {error.name}, which comes with `pip install ".[train]"`.')
    except MemoryError:
        sys.exit("multibox: out of memory.")
    except KeyboardInterrupt:
        sys.exit(128 + (signal.SIGTERM if received_signals else signal.SIGINT))


@contextmanager
def _interrupt_on_sigterm() -> Iterator[list[int]]:
    """Raise KeyboardInterrupt on SIGTERM, so that `kill` triggers the same cleanup as Ctrl-C."""
    received_signals: list[int] = []

    def handle_signal(number: int, _: object) -> None:
        received_signals.append(number)
        raise KeyboardInterrupt

    if current_thread() is not main_thread():  # only the main thread can set a handler
        yield received_signals
        return
    previous_handler = signal.signal(signal.SIGTERM, handle_signal)
    try:
        yield received_signals
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
