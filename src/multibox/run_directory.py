"""The output directory of a training run."""

from contextlib import suppress
from dataclasses import dataclass, replace
from os.path import relpath
from pathlib import Path
from typing import Self

from multibox.data.dataset import Dataset, DatasetIssue, Sample
from multibox.models.config import Score
from multibox.models.metadata import read_card
from multibox.utils.errors import MultiboxError
from multibox.utils.files import parse_json, read_json, write_json
from multibox.utils.names import iter_numbered_names
from multibox.utils.paths import StrPath, format_path


@dataclass(frozen=True)
class SplitFile:
    """The content of `split.json`: image paths, relative to the dataset root."""

    train: list[str]
    val: list[str]


@dataclass(frozen=True)
class Run:
    """The output directory of a training run. Accepted wherever a model or a path is."""

    folder: Path  # The directory.

    @classmethod
    def new(cls, name: str) -> Self:
        """Create the first of `runs/name`, `runs/name-2`, `runs/name-3`, ... that is unused."""
        for candidate in iter_numbered_names(name):
            directory = Path("runs", candidate)
            with suppress(FileExistsError):
                directory.mkdir(parents=True)
                return cls(directory)
            if not directory.parent.is_dir():
                break
        raise MultiboxError("runs is a file. Choose an output directory with --out.")

    @classmethod
    def from_model_path(cls, model: StrPath) -> Self | None:
        """Return the run that is or contains the path `model`, or `None` if there is none."""
        path = Path(model)
        run = cls(path if path.is_dir() else path.parent)
        return run if path.exists() and run.model.is_file() else None

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        if not self.finished:
            return f"<Run {self.folder}: unfinished>"
        card = read_card(self.model)
        text = f"{card.arch}, {len(card.classes)} classes"
        if score := card.score:
            text += f", mAP {score.map:.3f} ({score.metric}) on {score.images} validation images"
        return f"<Run {self.folder}: {text}>"

    @property
    def score(self) -> Score | None:
        """The model's validation score, or `None` if the run had no validation images."""
        return read_card(self.model).score

    @property
    def model(self) -> Path:
        """The trained model."""
        return self.folder / "model.safetensors"

    @property
    def checkpoint(self) -> Path:
        """The training state for `--resume`. Deleted when the run finishes."""
        return self.folder / "checkpoint.safetensors"

    @property
    def kept(self) -> Path:
        """The base model of a `--keep-classes` run. Deleted when the run finishes."""
        return self.folder / "kept.safetensors"

    @property
    def settings(self) -> Path:
        """The run's options, in the format of `--config`."""
        return self.folder / "settings.json"

    @property
    def resolved_config(self) -> Path:
        """The input size, priors, recipe and runtime settings that the run started with."""
        return self.folder / "resolved_config.json"

    @property
    def split(self) -> Path:
        """The lists of training and validation images."""
        return self.folder / "split.json"

    @property
    def history(self) -> Path:
        """The logged metrics, as JSON Lines."""
        return self.folder / "history.jsonl"

    @property
    def report(self) -> Path:
        """The validation report."""
        return self.folder / "report.html"

    @property
    def files(self) -> tuple[Path, ...]:
        """All of the paths above, whether or not they exist."""
        weights = self.model, self.checkpoint, self.kept
        return *weights, self.settings, self.resolved_config, self.split, self.history, self.report

    @property
    def finished(self) -> bool:
        """Whether training ran to its end."""
        return self.model.exists() and not self.checkpoint.exists()

    def read_split(self) -> SplitFile:
        return read_json(self.split, SplitFile)

    def read_history(self) -> list[dict[str, float]]:
        """Return the records of `history.jsonl`."""
        if not self.history.is_file():
            return []
        lines = self.history.read_bytes().split(b"\n")[:-1]  # the last may be partially written
        return [parse_json(line, dict[str, float], self.history) for line in lines]

    def require_unused(self) -> None:
        """Raise if a new run in this directory would overwrite a file."""
        if self.folder.exists() and not self.folder.is_dir():
            raise MultiboxError(f"{self.folder} is a file: --out takes a directory.")
        if existing := next((path for path in self.files if path.exists()), None):
            raise MultiboxError(
                f"{self.folder} already contains {existing.name}. "
                "Choose another --out, or add --resume to resume an unfinished run."
            )


def save_split(run: Run, dataset: Dataset) -> None:
    """Write the `train` and `val` splits of `dataset` to the run's `split.json`."""
    paths = {
        split: [_get_relative_path(sample, dataset) for sample in dataset.splits.get(split, [])]
        for split in ("train", "val")
    }
    write_json(run.split, paths, overwrite=True)


def restore_split(run: Run, dataset: Dataset) -> Dataset:
    """Return `dataset` with the run's saved splits. Missing images are reported and skipped."""
    saved = run.read_split()
    samples = {_get_relative_path(sample, dataset): sample for sample in dataset.samples}
    train, val = ([samples[p] for p in paths if p in samples] for paths in (saved.train, saved.val))
    if not train:
        raise MultiboxError(f"{dataset.root} contains none of the run's training images.")
    issues = dataset.problems
    if missing_count := len(saved.train) + len(saved.val) - len(train) - len(val):
        message = f"{missing_count:,} of the images that the run started with are missing"
        issues = [DatasetIssue(dataset.root, message, "missing pictures"), *issues]
    return replace(dataset, splits={"train": train, "val": val}, problems=issues)


def _get_relative_path(sample: Sample, dataset: Dataset) -> str:
    return format_path(Path(relpath(sample.path, dataset.root)).as_posix())
