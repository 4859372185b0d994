import logging

import pytest
from rich.console import Console

from multibox.utils import terminal
from multibox.utils.terminal import create_progress_bar, log_to_console

logger = logging.getLogger("multibox.test")


def test_records_are_prefixed_by_level_and_escaped(capsys):
    with log_to_console(logging.INFO):
        logger.info("Reading %s", "[red]a\x1b[2J\nb.jpg")
        logger.warning("Slow.")
        logger.error("Failed.")
    expected = "Reading [red]a\\x1b[2J\\nb.jpg\nWarning: Slow.\nmultibox: Failed.\n"
    assert capsys.readouterr() == ("", expected)


def test_logger_configuration_is_restored(caplog):
    with log_to_console(logging.ERROR):
        logger.error("inside")
    logger.warning("outside")
    assert caplog.messages == ["outside"]
    assert not logging.getLogger("multibox").handlers


@pytest.mark.parametrize(
    ("is_terminal", "level", "is_shown"),
    [(True, logging.INFO, True), (True, logging.WARNING, False), (False, logging.INFO, False)],
)
def test_progress_bar_follows_terminal_and_log_level(monkeypatch, is_terminal, level, is_shown):
    monkeypatch.setattr(terminal, "console", Console(force_terminal=is_terminal))
    with log_to_console(level):
        assert create_progress_bar().disable != is_shown
