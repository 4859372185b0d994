"""Check the manual's commands and Python against the CLI parser and the compiler."""

import runpy
from contextlib import suppress

import pytest
from cyclopts import CoercionError, MissingArgumentError, UnknownOptionError
from support.manual import (
    ROOT,
    SHELL_LANGUAGES,
    extract_code_blocks,
    extract_code_spans,
    get_page_id,
    split_arguments,
    split_command_lines,
)

from multibox.cli.app import app

REFERENCE = ROOT / "docs" / "reference"
PAGES = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/**/*.md")) - set(REFERENCE.iterdir()))]


def parse_command(line):
    """Parse a `multibox` command. An uppercase placeholder, such as EPOCHS, matches any type."""
    argv = split_arguments(line)
    arguments = [argument for argument in argv[argv.index("multibox") + 1 :] if argument != "..."]
    ignored_errors = [CoercionError] if any(map(str.isupper, arguments)) else []
    with suppress(*ignored_errors):
        app.parse_args(arguments, exit_on_error=False, print_error=False)


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_commands_parse_and_python_compiles(page):
    markdown = page.read_text("utf-8")
    for language, source in extract_code_blocks(markdown):
        if language == "python":
            compile(source, page, "exec")
        elif language in SHELL_LANGUAGES:
            for line in split_command_lines(source):
                if line.startswith("multibox ") or " -m multibox " in line:
                    parse_command(line)
    for span in extract_code_spans(markdown):
        if span.startswith("multibox "):
            with suppress(MissingArgumentError):  # inline code may show a partial command
                parse_command(span)


def test_parse_command_rejects_unknown_option():
    with pytest.raises(UnknownOptionError):
        parse_command("multibox train DATA --hours 2")


@pytest.mark.parametrize("name", ["commands.md", "python.md"])
def test_reference_is_up_to_date(name):
    expected = runpy.run_path(ROOT / "scripts" / "manual" / "reference.py")["PAGES"][name]()
    assert (REFERENCE / name).read_text("utf-8") == expected, f"{name} is stale: run `make docs`."
