"""The images of a dataset that its journal does not list, because people added them."""

from collections import Counter
from collections.abc import Container, Iterable
from pathlib import Path

from multibox.data.annotations import SKIPPED_UNLABELED
from multibox.data.dataset import Dataset
from multibox.data.journal import JournalEntry, Layout
from multibox.data.loading import load_dataset
from multibox.data.reading import Reading
from multibox.data.review_state import NO_LABEL, summarize_labels
from multibox.labelling.drafting import UNLABELED_REASON
from multibox.labelling.inputs import InputImage, add_thumbnails, hash_images
from multibox.labelling.layouts import list_images
from multibox.utils.names import casefold_name
from multibox.utils.paths import format_path


class ExistingImages:
    """The images in the dataset at `root`, except those with the file names `recorded`."""

    def __init__(self, root: Path, layout: Layout, recorded: Container[str]) -> None:
        self._root, self._layout, self._recorded = root, layout, recorded
        self._directory = root / layout.image_directory
        paths = list_images(root, layout)
        self._stem_counts = Counter(casefold_name(path.stem) for path in paths)
        self._paths = [path for path in paths if path.name not in recorded]
        self._labels = summarize_labels(root, layout, (path.name for path in self._paths))

    def create_entries(self, dataset: Dataset | None) -> list[JournalEntry]:
        """Return entries for the labeled images, and for those that are known to be unfinished.

        `dataset` is the loaded directory, if it may have images outside the layout's directory.
        """
        unfinished = self._find_unfinished(dataset) if dataset else set()
        paths = [path for path in self._paths if path.name in self._labels or path in unfinished]
        paths += [
            sample.path
            for sample in (dataset.samples if dataset else ())
            if len(sample.boxes) or sample.path.parent != self._directory
            if self._get_file_name(sample.path) not in self._recorded
        ]
        return [
            JournalEntry(
                image.file_name,
                image.source,
                image.sha256,
                uncertainty=float(image.path in unfinished),
                review_reason=UNLABELED_REASON if image.path in unfinished else "",
                label_digest=self._labels.get(image.file_name, NO_LABEL).digest,
                is_reviewed=image.path not in unfinished,
                thumbnail=image.thumbnail,
            )
            for image in self._read_images(dict.fromkeys(paths))
        ]

    def read_unlabeled(self) -> list[InputImage]:
        """Return the images that have no label, and can be drafted without being copied."""
        paths = (path for path in self._paths if path.name not in self._labels)
        return self._read_images(filter(self._can_have_label, paths))

    def _find_unfinished(self, dataset: Dataset) -> set[Path]:
        """Return the images that loading skips because the labeling appears incomplete.

        That test counts the labeled images, so adding drafts would turn these into backgrounds.
        """
        skipped = {issue.image for issue in dataset.problems if issue.kind == SKIPPED_UNLABELED}
        paths = {path for path in self._paths if path in skipped and self._can_have_label(path)}
        if not paths:
            return set()
        samples = load_dataset(self._root, Reading(unlabelled_as_background=True)).samples
        return paths.intersection(sample.path for sample in samples if not len(sample.boxes))

    def _can_have_label(self, path: Path) -> bool:
        """Return whether the name of `path` is valid UTF-8, and has a unique stem."""
        is_unique = self._stem_counts[casefold_name(path.stem)] == 1
        return is_unique and format_path(path.name) == path.name

    def _read_images(self, paths: Iterable[Path]) -> list[InputImage]:
        """Hash the images at `paths`. Unreadable ones are omitted; `check` reports them."""
        images = (
            InputImage(path, format_path(path.name), file_name=self._get_file_name(path))
            for path in paths
        )
        return add_thumbnails(hash_images(images, errors=[]), errors=[])

    def _get_file_name(self, path: Path) -> str:
        return format_path(path.relative_to(self._directory, walk_up=True).as_posix())
