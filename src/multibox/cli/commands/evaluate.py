"""The `eval` and `calibrate` commands."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len

import multibox
from multibox.cli.options import CLASS_OPTIONS
from multibox.cli.output import print_line, print_report_path
from multibox.utils.terminal import escape_control_characters, stdout

if TYPE_CHECKING:
    from multibox.evaluation.comparison import Comparison
    from multibox.evaluation.metrics import Scores

OPTION_TYPES = CLASS_OPTIONS


def run_evaluate(*data: str, **options: Any) -> None:
    from multibox.api.evaluate import get_report_directories
    from multibox.evaluation.comparison import Comparison

    for name in ("model", "detections"):  # only a repeated option requests a comparison
        if len(options.get(name, ())) == 1:
            [options[name]] = options[name]
    result: Scores | Comparison = multibox.evaluate(data, **options)
    if isinstance(result, Comparison):
        _print_comparison(result)
    else:
        _print_scores(result)
    model_count = len(result.models) if isinstance(result, Comparison) else 1
    for directory in get_report_directories(options.get("out"), model_count):
        print_report_path(str(directory))


def run_calibrate(*data: str, **options: Any) -> None:
    calibration = multibox.calibrate(data, **options)
    rows = [["Class", "Objects", "Threshold", "Precision", "Recall", "Lower bound"]]
    for name, row in calibration.per_class.items():
        metrics = _format_metrics(row.precision, row.recall, row.lower_bound)
        rows.append([name, f"{row.objects:,}", f"{row.threshold:g}", *metrics])
    has_target = options.get("min_recall") or options.get("min_precision")
    _print_table(rows if has_target else [row[:-1] for row in rows])
    print_line(f"Measured on {_describe_images(calibration.images, calibration.split)}.")
    print_line(f"Wrote {calibration.out}")


def _print_scores(scores: Scores) -> None:
    rows = [["Class", "Objects", "mAP50", "mAP50-95", "Threshold", "Precision", "Recall"]]
    for name, row in scores.per_class.items():
        ap, rates = (
            _format_metrics(row.ap50, row.ap50_95),
            _format_metrics(row.precision, row.recall),
        )
        rows.append([name, f"{row.objects:,}", *ap, f"{row.threshold:g}", *rates])
    _print_table(rows)
    if scores.figures:
        values = _format_metrics(*scores.figures.values())
        figures = [f"{name} {value}" for name, value in zip(scores.figures, values, strict=True)]
        stdout.print("  ".join(figures[:5]), "  ".join(figures[5:]), "", sep="\n")
    map50, map50_95, precision, recall = _format_summary(scores)
    stdout.print(f"mAP50 {map50}, mAP50-95 {map50_95}", style="bold", end=" ")
    print_line(f"on {_describe_images(scores.images, scores.split)}")
    threshold = scores.at_threshold and scores.at_threshold.threshold
    setting = "the model's class thresholds" if threshold is None else f"--score {threshold:g}"
    print_line(f"At {setting}: precision {precision}, recall {recall}")
    _print_notes([scores])


def _print_comparison(comparison: Comparison) -> None:
    best_model = comparison.best_model
    rows = [["Model", "mAP50", "mAP50-95", "Precision", "Recall", "Difference", "95% interval", ""]]
    for model in comparison.models:
        interval = "{:+.3f} to {:+.3f}".format(*model.difference_interval)
        verdict = "worse" if model.is_significant else "within noise"
        cells = (
            ["", "", "best"]
            if model is best_model
            else [f"{model.difference:+.3f}", interval, verdict]
        )
        rows.append([model.name, *_format_summary(model.scores), *cells])
    _print_table(rows)
    scores = best_model.scores
    print_line(
        f"The differences are in {scores.map_name}, from the best model, by a paired bootstrap of "
        f"{_describe_images(scores.images, scores.split)}."
    )
    _print_notes([model.scores for model in comparison.models])


def _print_notes(results: Sequence[Scores]) -> None:
    notes = dict.fromkeys(note for scores in results for note in scores.notes)
    for line in (f"Metric {results[0].metric}: {results[0].protocol}.", *notes):
        print_line(line, style="dim")


def _print_table(rows: list[list[str]]) -> None:
    """Print names and right-aligned values. A rich table of 1,000 rows would take seconds."""
    names, *columns = zip(*rows, strict=True)
    names = tuple(map(escape_control_characters, names))
    name_width, widths = max(map(cell_len, names)), [max(map(len, column)) for column in columns]
    lines = []
    for name, (_, *values) in zip(names, rows, strict=True):
        cells = map(str.rjust, values, widths, strict=True)
        lines.append("  ".join([name + " " * (name_width - cell_len(name)), *cells]).rstrip())
    stdout.print("\n".join(lines), end="\n\n")


def _format_summary(scores: Scores) -> list[str]:
    """Format mAP50, mAP50-95, precision and recall."""
    _, precision, recall = scores.at_threshold or (None, None, None)
    return _format_metrics(scores.map50, scores.map50_95, precision, recall)


def _format_metrics(*values: float | None) -> list[str]:
    from multibox.evaluation.metrics import format_metric

    return list(map(format_metric, values))


def _describe_images(count: int, split: str | None) -> str:
    return f"{count:,} image{'s' * (count != 1)} of split {split!r}"
