"""The `check` and `convert` commands."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import multibox
from multibox.cli.options import CLASS_OPTIONS
from multibox.cli.output import print_line, print_report_path
from multibox.utils.terminal import escape_control_characters, stdout

if TYPE_CHECKING:
    from multibox.data.dataset import Dataset

OPTION_TYPES = CLASS_OPTIONS

_MAX_ISSUES_PER_KIND = 10


def run_check(*data: str, **options: Any) -> None:
    findings = multibox.check(data, **options)
    dataset, small = findings.dataset, findings.small
    print_line(f"{dataset.root}: {dataset.format} labels", style="bold")
    _print_counts(dataset)
    _print_issues(dataset)
    for warning in findings.cautions:
        print_line(warning, style="yellow")
    width, height = small.size
    hint = f"; try --size {small.side}" if small.side > max(small.size) else ""
    size = width if width == height else f"{width} x {height}"
    print_line(f"{small.share:.1%} of the boxes are too small for an input of {size}{hint}.")
    print_line("The dataset is valid for training.", style="green")
    print_report_path(options.get("out"))


def run_convert(*data: str, **options: Any) -> None:
    conversion, target_format = multibox.convert(data, **options), options["to"]
    dataset = conversion.dataset
    _print_issues(dataset)
    print_line(
        f"Converted {len(dataset.samples):,} images with {dataset.count_objects().sum():,} objects "
        f"to {target_format}, in {conversion.out}."
    )
    if conversion.losses:
        print_line(f"Not representable in {target_format}:", style="yellow")
        for loss in conversion.losses:
            print_line(f"  {loss}")


def _print_counts(dataset: Dataset) -> None:
    """Print the number of images, objects and objects per class in each split."""
    from rich.table import Column, Table

    columns = (Column(escape_control_characters(name), justify="right") for name in dataset.splits)
    table = Table(Column("", overflow="fold"), *columns, box=None, pad_edge=False)
    split_counts = [dataset.count_objects(split) for split in dataset.splits]
    table.add_row("Images", *(f"{len(samples):,}" for samples in dataset.splits.values()))
    table.add_row("Objects", *(f"{counts.sum():,}" for counts in split_counts))
    for label, name in enumerate(map(escape_control_characters, dataset.classes)):
        table.add_row(f"  {name}", *(f"{counts[label]:,}" for counts in split_counts))
    stdout.print("", table, "", sep="\n", soft_wrap=False)


def _print_issues(dataset: Dataset) -> None:
    """Print the count of each kind of dataset issue, with the first few examples."""
    from multibox.data.dataset import format_issue_kind

    issues_by_kind = defaultdict(list)
    for issue in dataset.problems:
        issues_by_kind[issue.kind].append(issue)
    for kind, issues in issues_by_kind.items():
        print_line(f"{format_issue_kind(kind)}: {len(issues):,}", style="yellow")
        for issue in issues[:_MAX_ISSUES_PER_KIND]:
            is_inside = dataset.root in issue.file.parents
            path = issue.file.relative_to(dataset.root) if is_inside else issue.file
            prefix = "" if path == dataset.root else f"{path}: "
            print_line(f"  {prefix}{issue.message}")
        if (omitted_count := len(issues) - _MAX_ISSUES_PER_KIND) > 0:
            print_line(f"  and {omitted_count:,} more, which `multibox check --json FILE` lists")
