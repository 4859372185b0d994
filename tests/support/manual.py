"""Extract shell commands and Python code from the manual's Markdown pages."""

import re
import shlex
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
SHELL_LANGUAGES = ("", "sh", "bash", "shell")  # info strings of fenced shell blocks


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


def extract_code_blocks(markdown):
    """Return the (language, source) of each fenced code block."""
    tokens = MarkdownIt().parse(markdown)
    return [(token.info, token.content) for token in tokens if token.type == "fence"]


def extract_code_spans(markdown):
    children = (child for token in MarkdownIt().parse(markdown) for child in token.children or ())
    return [child.content for child in children if child.type == "code_inline"]


def split_command_lines(source):
    """Split shell `source` into commands, joining backslash continuations."""
    return source.replace("\\\n", " ").splitlines()


def split_arguments(line):
    """Return the argv of `line`, up to the first comment, pipe or redirection."""
    return shlex.split(re.split(r" [|>] ", line)[0], comments=True)
