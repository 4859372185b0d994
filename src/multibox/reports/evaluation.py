"""The evaluation report, written by `eval --out` and at the end of a training run."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from multibox.evaluation.error_analysis import BACKGROUND, Confusion
from multibox.evaluation.metrics import MAP_NAMES
from multibox.evaluation.summary import Evaluation
from multibox.evaluation.threshold import THRESHOLDS
from multibox.images.decode import fit_intensity_range
from multibox.reports.charts import BLUE, FOREGROUND, GREEN, ORANGE, Axis, Chart, format_points
from multibox.reports.gallery import GALLERY_SIZE, ErrorGallery
from multibox.reports.page import get_css_color, write_page
from multibox.utils.options import Metric

History = Sequence[Mapping[str, float]]  # the records of a run's history.jsonl

_RECALLS = np.arange(201) / 200
_MAX_COLORED_CURVES = 8  # more colors are hard to distinguish
_MAX_CURVES = 100
_MAX_MATRIX_CLASSES = 24
_MAX_SERIES_POINTS = 200


class ConfusionMatrix(NamedTuple):
    names: list[str]  # of the rows and columns, except the last, which is the background
    counts: list[list[int]]  # [true class][predicted class]
    row_fractions: list[list[float]]
    is_truncated: bool


def write_evaluation_report(
    path: Path,
    evaluation: Evaluation,
    *,
    title: str,
    max_thumbnails: int = GALLERY_SIZE,
    history: History | None = None,
    history_metric: Metric | None = None,
) -> None:
    """Write the report, with up to `max_thumbnails` false negatives and as many false positives.

    `history` adds training curves, validated with `history_metric` (default: `scores.metric`).
    """
    scores, analysis, _ = evaluation
    classes, confusion = analysis.classes, analysis.count_confusions()
    curves = analysis.curves.sample_precision(_RECALLS)
    labels = [label for label, name in enumerate(classes) if scores.ap[name] is not None]
    labels.sort(key=lambda label: scores.ap[classes[label]] or 0)
    gallery = ErrorGallery(evaluation, fit_intensity_range(analysis.samples), max_thumbnails)
    write_page(
        path,
        "evaluation",
        title=title,
        classes=classes,
        scores=scores,
        class_order=[*labels, *sorted(set(range(len(classes))) - set(labels))],
        sparklines=[format_points(_RECALLS[::4] * 100, 100 - curve[::4] * 100) for curve in curves],
        charts=[_plot_precision_recall(curves, labels, classes), _plot_threshold_sweep(evaluation)],
        matrix=_build_confusion_matrix(confusion, classes),
        confusions=[
            (classes[true], classes[predicted], count)
            for (true, predicted), count in confusion.most_common()
            if BACKGROUND != true != predicted != BACKGROUND
        ],
        sections=gallery.render_sections(),
        gallery_size=GALLERY_SIZE,
        training_charts=_plot_history(history or (), history_metric or scores.metric),
    )


def _plot_precision_recall(curves: np.ndarray, labels: list[int], classes: Sequence[str]) -> Chart:
    chart = Chart("Precision-recall", Axis.from_max("Recall", 1), Axis.from_max("Precision", 1))
    is_colored = len(labels) <= _MAX_COLORED_CURVES
    for label in labels[:: len(labels) // _MAX_CURVES + 1]:
        color, style = (get_css_color(label), "") if is_colored else (BLUE, "faint")
        chart.add_line(_RECALLS, curves[label], color, classes[label], style)
    if len(labels) > 1:
        chart.add_line(_RECALLS, curves[labels].mean(0), FOREGROUND, "Mean over classes", "bold")
    return chart


def _plot_threshold_sweep(evaluation: Evaluation) -> Chart:
    scores, analysis, _ = evaluation
    chart = Chart("Threshold sweep", Axis.from_max("Score threshold", 1), Axis.from_max("", 1))
    totals = analysis.sweep.totals
    has_detections = totals.detections > 0
    chart.add_line(THRESHOLDS[has_detections], totals.precision[has_detections], BLUE, "Precision")
    chart.add_line(THRESHOLDS, totals.recall, ORANGE, "Recall")
    chart.add_line(THRESHOLDS, analysis.sweep.macro_f1, FOREGROUND, "Mean F1", "bold")
    if scores.at_threshold and (threshold := scores.at_threshold.threshold) is not None:
        chart.add_vertical_line(threshold, f"in use: {threshold:g}")
    return chart


def _build_confusion_matrix(confusion: Confusion, classes: Sequence[str]) -> ConfusionMatrix:
    """Keep the `_MAX_MATRIX_CLASSES` classes with the most errors, and aggregate the others."""
    error_counts: Counter[int] = Counter()
    for (true, predicted), count in confusion.items():
        error_counts.update(dict.fromkeys((true, predicted), count if true != predicted else 0))
    del error_counts[BACKGROUND]
    labels = sorted(label for label, _ in error_counts.most_common(_MAX_MATRIX_CLASSES))
    names = [classes[label] for label in labels]
    if other_count := len(error_counts) - len(labels):
        names.append(f"({other_count:,} more)")
    indices = {label: index for index, label in enumerate(labels)} | {BACKGROUND: len(names)}
    counts = np.zeros((len(names) + 1, len(names) + 1), int)
    for (true, predicted), count in confusion.items():
        # The aggregated diagonal cell holds only true positives, not confusions between classes.
        if true == predicted or true in indices or predicted in indices:
            counts[indices.get(true, len(labels)), indices.get(predicted, len(labels))] += count
    fractions = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    return ConfusionMatrix(names, counts.tolist(), fractions.tolist(), other_count > 0)


def _plot_history(history: History, metric: Metric) -> list[Chart]:
    chart_specs = {  # chart title -> history key -> (color, legend name)
        "Loss": {
            "class_loss": (BLUE, "Class"),
            "box_loss": (ORANGE, "Box"),
            "loss": (FOREGROUND, "Total"),
        },
        f"Validation {MAP_NAMES[metric]}": {"map": (GREEN, "")},
        "Learning rate": {"rate": (BLUE, "")},
    }
    x_axis = Axis.from_max("Minutes", max((record["minutes"] for record in history), default=0))
    charts = []
    for title, legend in chart_specs.items():
        if series := {key: points for key in legend if len(points := _get_series(history, key))}:
            # Exclude the first 2% from the y range: initial losses would flatten the curve.
            max_value = max(points[len(points) // 50 :, 1].max() for points in series.values())
            chart = Chart(title, x_axis, Axis.from_max("", max_value))
            for key, points in series.items():
                style = "dotted" if len(points) < 30 else ""
                chart.add_line(points[:, 0], points[:, 1], *legend[key], style)
            charts.append(chart)
    return charts


def _get_series(history: History, key: str) -> np.ndarray:
    """Return (N, 2) minutes and values of `key`, averaged into `_MAX_SERIES_POINTS` bins."""
    points = np.array([(record["minutes"], record.get(key)) for record in history], float)
    points = points.reshape(-1, 2)
    points = points[np.isfinite(points[:, 1])]
    if len(points) <= _MAX_SERIES_POINTS:
        return points
    return np.array([chunk.mean(0) for chunk in np.array_split(points, _MAX_SERIES_POINTS)])
