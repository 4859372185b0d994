"""Loading of a directory without label files as background images, to merge with a dataset."""

from multibox.data.annotations import ImageRecord, RawAnnotations
from multibox.data.formats import LABEL_SUFFIXES
from multibox.utils.errors import MultiboxError
from multibox.utils.files import has_output_marker
from multibox.utils.names import casefold_name

NO_FORMAT = "none"  # the `Dataset.format` of such a directory
BACKGROUND_DIRECTORY = "background directories"  # a value of `DatasetIssue.kind`

_LABEL_DIRECTORIES = {"images": ("labels", "annotations"), "jpegimages": ("Annotations",)}
_FOREIGN_LABEL_SUFFIXES = (".mat", ".record", ".tfrecord")


def read_backgrounds(raw: RawAnnotations) -> None:
    """Add an empty record for every image, or raise if the images appear to have labels."""
    if not raw.reading.unlabelled_as_background and (evidence := _find_label_evidence(raw)):
        raise MultiboxError(
            f"{raw.root}: found no labels in a supported format, but {evidence}. "
            "If these images contain no objects, pass --unlabelled-as-background."
        )
    for image in raw.image_index.files:
        if has_output_marker(image.path):
            raw.skip_image(image, "is an output of `predict`")
        else:
            splits = raw.infer_splits(image.directory)
            raw.records.append(ImageRecord(image, image, range(0), splits))


def _find_label_evidence(raw: RawAnnotations) -> str | None:
    suffixes = (suffix for suffix in LABEL_SUFFIXES if suffix != ".txt")  # such as README.txt
    if files := raw.file_index.get_files(*suffixes, *_FOREIGN_LABEL_SUFFIXES):
        return f"{files[0]} may contain some"
    for directory in (raw.root, raw.root.parent):  # `images` or `images/train`
        for name in _LABEL_DIRECTORIES.get(casefold_name(directory.name), ()):
            if (label_directory := directory.parent / name).is_dir():
                return f"{label_directory} may contain them: pass {directory.parent} instead"
    return None
