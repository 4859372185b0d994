"""The `convert` command: write a dataset in another annotation format."""

from dataclasses import dataclass
from pathlib import Path

from multibox.data.archives import is_archive
from multibox.data.dataset import Dataset
from multibox.data.formats import write_dataset
from multibox.data.merge import DataPaths, load_datasets, resolve_data_paths
from multibox.data.reading import Format, Reading
from multibox.data.repair.backgrounds import drop_unlabeled_near_duplicates
from multibox.data.repair.duplicates import resolve_copied_images
from multibox.labelling.conversion import copy_draft_entries
from multibox.utils.class_names import Classes, Renames
from multibox.utils.errors import MultiboxError
from multibox.utils.files import check_output_directory
from multibox.utils.paths import StrPath


@dataclass(frozen=True)
class Conversion:
    """The result of `convert`."""

    dataset: Dataset  # the input dataset, including its problems
    out: Path
    losses: list[str]  # information that the output format cannot represent

    def __repr__(self) -> str:
        return "\n  ".join([repr(self.dataset), f"written to {str(self.out)!r}", *self.losses])


def convert(
    data: DataPaths,
    *,
    to: Format,
    out: StrPath,
    classes: Classes | None = None,
    rename: Renames | None = None,
    reading: Reading | None = None,
) -> Conversion:
    """Convert a dataset to another annotation format, copying its images.

    Args:
        data: Dataset directory or zip file, in any format. Several are merged by class name.
        to: Output format. `label-studio` writes drafts as predictions, in review order.
        out: Output directory, which must be new or empty. It stays empty if conversion fails.
        classes: Keep only these classes, in this order.
        rename: Rename classes, as OLD=NEW. Classes with the same new name are merged.
    """
    check_output_directory(out := Path(out))  # before loading, which can be slow
    for path in resolve_data_paths(data):
        root = path.parent if path.is_file() and not is_archive(path) else path
        if out.resolve().is_relative_to(root.resolve()):
            raise MultiboxError(
                f"{out} is inside {root}, which would then contain two sets of labels. "
                "Choose an --out directory outside it."
            )
    dataset = load_datasets(data, reading, classes=classes, rename=rename)
    dataset = drop_unlabeled_near_duplicates(dataset, dataset.samples)
    dataset = resolve_copied_images(dataset, dataset.samples)
    if to == "label-studio":
        from multibox.labelling.review_queue import build_review_queue

        return Conversion(dataset, out, write_dataset(build_review_queue(dataset), to, out))
    losses = write_dataset(dataset, to, out, reading)
    return Conversion(dataset, out, losses + copy_draft_entries(dataset, to, out))
