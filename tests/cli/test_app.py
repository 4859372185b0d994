import inspect
import logging
import os
import signal
import subprocess
import sys
from functools import wraps

import pytest

import multibox
from multibox.cli import signatures
from multibox.cli.app import COMMANDS, main


def patch_info(monkeypatch, function):
    """Replace `multibox.info`, keeping the signature that the app caches for the command."""
    monkeypatch.setattr(multibox, "info", wraps(multibox.info)(function))


@pytest.mark.parametrize("name", sorted(COMMANDS.keys() - {"models"}))
def test_command_has_the_options_and_help_of_its_api_function(name):
    target, _ = COMMANDS[name]
    command, function = getattr(signatures, target), getattr(multibox, target.split(".")[1])
    expected = inspect.signature(function).parameters.keys() - {
        "callbacks",
        "on_result",
        "on_event",
    }
    assert inspect.signature(command).parameters.keys() == expected | {"quiet", "verbose"}
    assert all(f"{option}:" in command.__doc__ for option in expected - {"reading"})


def test_version(capsys):
    main(["--version"])
    assert capsys.readouterr().out.strip() == multibox.__version__


def test_help_imports_no_command():
    program = (
        "import sys; from multibox.cli.app import main; main(['--help']); "
        "print(sorted({'multibox.api', 'numpy'} & sys.modules.keys()), file=sys.stderr)"
    )
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "predict" in process.stdout
    assert process.stderr == "[]\n"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--quiet"], ["Warning: warning"]),
        ([], ["info", "Warning: warning"]),
        (["--verbose"], ["debug", "info", "Warning: warning"]),
    ],
)
def test_flags_select_the_log_level_and_keep_the_result(monkeypatch, capsys, flags, expected):
    def log_each_level():
        for level in ("debug", "info", "warning"):
            getattr(logging.getLogger("multibox.api.info"), level)(level)
        return "result"

    patch_info(monkeypatch, log_each_level)
    main(["info", *flags])
    output = capsys.readouterr()
    assert (output.out, output.err.splitlines()) == ("result\n", expected)


def test_quiet_and_verbose_are_mutually_exclusive(capsys):
    with pytest.raises(SystemExit):
        main(["info", "--quiet", "--verbose"])
    assert "Mutually exclusive" in capsys.readouterr().err


def test_sigterm_exits_like_ctrl_c_and_restores_the_handler(monkeypatch):
    previous_handler = signal.getsignal(signal.SIGTERM)
    patch_info(monkeypatch, lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        main(["info"])
    assert signal.getsignal(signal.SIGTERM) == previous_handler
