"""Rendering of a template to a single HTML file, without scripts or external resources."""

import re
from pathlib import Path
from typing import Literal

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from multibox.evaluation.metrics import format_metric
from multibox.images.drawing import get_class_color
from multibox.run_directory import Run
from multibox.utils.errors import MultiboxError
from multibox.utils.files import Overwrite, check_output_file, make_header_matcher, write_file
from multibox.utils.terminal import escape_control_characters

ReportKind = Literal["dataset", "evaluation", "audit"]

_PREAMBLE = b'<!doctype html>\n<html lang="en">\n<meta name="generator" content="multibox">\n'


def write_page(path: Path, kind: ReportKind, **context: object) -> None:
    """Render the template `kind` to `path`, overwriting only a report of the same kind."""
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_escape_value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(thousands="{:,}".format, metric=format_metric, color=get_css_color)
    html = environment.get_template(f"{kind}.html").render(context)
    write_file(path, _PREAMBLE + html.encode(), _make_report_matcher(kind))


def check_report_directory(directory: Path, kind: ReportKind) -> None:
    """Raise unless a report of this `kind` can be written to `directory`."""
    if directory.is_file():
        raise MultiboxError(f"{directory} is a file, but --out must be a directory.")
    run = Run(directory)
    if run.settings.is_file() and run.split.is_file():
        raise MultiboxError(f"{directory} is a training run directory. Choose another --out.")
    check_output_file(directory / "report.html", _make_report_matcher(kind))


def get_css_color(label: int) -> str:
    return "#" + bytes(get_class_color(label)).hex()


def _make_report_matcher(kind: ReportKind) -> Overwrite:
    return make_header_matcher(re.escape(_PREAMBLE) + f'.*<p class="kind">multibox {kind}'.encode())


def _escape_value(value: object) -> object:
    """Escape control characters and undecodable file name bytes, which autoescape ignores."""
    is_text = isinstance(value, str | Path) and not isinstance(value, Markup)
    return escape_control_characters(str(value)) if is_text else value
