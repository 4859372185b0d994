"""The `check` command: validate a dataset and report its statistics."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from multibox.boxes.ops import Size
from multibox.data.dataset import (
    INVALID_LABEL,
    Dataset,
    DatasetIssue,
    InvalidLabelsError,
    format_issue_kind,
)
from multibox.data.merge import DataPaths, get_data_name, load_datasets, resolve_data_paths
from multibox.data.reading import Reading
from multibox.data.repair.images import verify_images
from multibox.data.splits.holdout import select_training_split
from multibox.data.splits.near_duplicates import find_split_leakage
from multibox.data.statistics import DatasetStatistics, SmallBoxes, measure_small_boxes
from multibox.utils.class_names import Classes, Renames
from multibox.utils.errors import MultiboxError
from multibox.utils.files import check_output_file, make_json_matcher, write_json
from multibox.utils.options import SizeOption, parse_size
from multibox.utils.paths import StrPath

_is_findings_file = make_json_matcher("format", "classes", "splits", "problems", "small_boxes")


@dataclass(frozen=True)
class Findings:
    """The result of `check`."""

    dataset: Dataset  # after repairs, each of which is listed in `dataset.problems`
    small: SmallBoxes  # statistics of the boxes that are too small for the input size
    cautions: Sequence[str] = ()  # warnings about near-duplicates shared between splits

    def __repr__(self) -> str:
        kind_counts = Counter(issue.kind for issue in self.dataset.problems)
        issue_lines = (f"{format_issue_kind(k)}: {count:,}" for k, count in kind_counts.items())
        small_line = f"Boxes too small for the input size: {self.small.share:.1%}"
        return "\n  ".join([repr(self.dataset), *issue_lines, small_line, *self.cautions])

    def to_json(self) -> dict[str, Any]:
        """Return the document that `check --json` writes."""
        document = _format_json(self.dataset, self.dataset.problems)
        return document | {"cautions": self.cautions, "small_boxes": self.small._asdict()}


def check(
    data: DataPaths,
    *,
    size: SizeOption | None = None,
    json: StrPath | None = None,
    out: StrPath | None = None,
    classes: Classes | None = None,
    rename: Renames | None = None,
    reading: Reading | None = None,
) -> Findings:
    """Report a dataset's statistics and problems. Fails if the dataset is unusable for training.

    Args:
        data: Dataset directory or zip file, in any format. Several are merged by class name.
        size: Input size for the small-box check. Defaults to the size that `train` would use.
        json: Output file for the counts and all problems.
        out: Output directory for `report.html`.
        classes: Keep only these classes, in this order.
        rename: Rename classes, as OLD=NEW. Classes with the same new name are merged.
    """
    input_size = None if size is None else parse_size(size)
    if json is not None:
        check_output_file(Path(json), _is_findings_file)
    if out is not None:
        from multibox.reports.page import check_report_directory

        check_report_directory(Path(out), "dataset")
    try:
        dataset = load_datasets(data, reading, classes=classes, rename=rename)
        findings = _inspect_dataset(dataset, input_size, reading)
    except MultiboxError as error:
        _write_failure(data, error, json, out)
        if isinstance(error, InvalidLabelsError):
            raise InvalidLabelsError(error.issues, error.dataset, max_listed=None) from None
        raise
    if json is not None:
        write_json(Path(json), findings.to_json(), _is_findings_file)
    if out is not None:
        from multibox.reports.dataset import write_dataset_report

        path = Path(out) / "report.html"
        write_dataset_report(path, findings.dataset, findings.small, findings.cautions)
    return findings


def _inspect_dataset(
    dataset: Dataset, input_size: Size | None, reading: Reading | None
) -> Findings:
    from multibox.training.input_policy import choose_input_size

    dataset = verify_images(dataset, reading=reading)
    training_samples = dataset.split(select_training_split(dataset))
    input_size = input_size or choose_input_size(DatasetStatistics.from_samples(training_samples))
    leakage_issues, warnings = find_split_leakage(dataset)
    dataset = replace(dataset, problems=dataset.problems + leakage_issues)
    small_boxes = SmallBoxes(*measure_small_boxes(dataset.samples, input_size), input_size)
    return Findings(dataset, small_boxes, warnings)


def _write_failure(
    data: DataPaths, error: MultiboxError, json: StrPath | None, out: StrPath | None
) -> None:
    """Write the outputs of a failed check, so that no earlier report outlives its data."""
    root, dataset = resolve_data_paths(data)[0], None
    if isinstance(error, InvalidLabelsError):
        issues = sorted(error.issues, key=lambda issue: issue.kind != INVALID_LABEL)
        summary = f"Invalid labels: {sum(issue.kind == INVALID_LABEL for issue in issues):,}."
        dataset = error.dataset
    else:
        issues, summary = [DatasetIssue(root, str(error), "errors")], str(error)
    if json is not None:
        write_json(
            Path(json), _format_json(dataset, issues) | {"error": summary}, _is_findings_file
        )
    if out is not None:
        from multibox.reports.dataset import write_failure_report

        write_failure_report(Path(out) / "report.html", get_data_name(data), root, summary, issues)


def _format_json(dataset: Dataset | None, issues: Sequence[DatasetIssue]) -> dict[str, Any]:
    splits = {}
    if dataset is not None:
        for name, samples in dataset.splits.items():
            counts = dataset.count_objects(name).tolist()
            class_counts = dict(zip(dataset.classes, counts, strict=True))
            splits[name] = {"images": len(samples), "objects": sum(counts), "classes": class_counts}
    return {
        "format": dataset.format if dataset else None,
        "classes": dataset.classes if dataset else (),
        "splits": splits,
        "problems": list(map(_format_issue, issues)),
        "cautions": (),
        "small_boxes": None,
    }


def _format_issue(issue: DatasetIssue) -> dict[str, Any]:
    image = str(issue.image) if issue.image else None
    details = {"image": image, "annotation_id": issue.annotation_id, "box": issue.box}
    fields = {"file": str(issue.file), "message": issue.message, "kind": issue.kind}
    return fields | {key: value for key, value in details.items() if value is not None}
