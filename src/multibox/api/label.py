"""The `label` command: draft labels for images and videos, and track their review."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from multibox.utils.class_names import Classes, Renames, parse_class_name, parse_renames
from multibox.utils.errors import MultiboxError
from multibox.utils.options import Model, Precision, SizeOption
from multibox.utils.paths import StrPath, format_path
from multibox.utils.terminal import escape_control_characters

if TYPE_CHECKING:
    from multibox.labelling.directory import DraftDirectory
    from multibox.labelling.drafting import Labeler
    from multibox.labelling.inputs import InputImage
    from multibox.models.config import ModelCard

logger = logging.getLogger(__name__)

_NO_MODEL = "none"


@dataclass(frozen=True, repr=False)
class Drafts:
    """The result of one `label` run."""

    out: Path
    pictures: int  # number of images labeled by this run, including redrafted ones
    objects: int  # number of boxes in those images
    kept: int  # number of inputs skipped because the dataset has or had a copy of them
    review: list[tuple[Path, str]]  # (image, reason) for all unreviewed images, in review order
    failures: list[MultiboxError]  # one for each input that could not be labeled
    redrafted: int = 0  # number of drafts that this run replaced
    accepted: int = 0  # number of drafts that this run marked as reviewed
    reviewed: int = 0  # number of reviewed images in the whole dataset

    def __repr__(self) -> str:
        sentences = {
            f"Drafted {self.pictures:,} images with {self.objects:,} objects, "
            f"in {escape_control_characters(str(self.out))}.": self.pictures or not self.accepted,
            f"Replaced {self.redrafted:,} earlier drafts.": self.redrafted,
            f"Skipped {self.kept:,} already added.": self.kept,
            f"Accepted {self.accepted:,} drafts.": self.accepted,
            f"Reviewed: {self.reviewed:,} of {self.reviewed + len(self.review):,}.": self.reviewed,
        }
        return " ".join(sentence for sentence, applies in sentences.items() if applies)


def label(
    pictures: StrPath | Sequence[StrPath] = (),
    *,
    to: Literal["voc", "coco", "yolo"] | None = None,
    out: StrPath,
    model: Model | None = None,
    classes: Classes | None = None,
    rename: Renames | None = None,
    every: float = 1.0,
    redraft: bool = False,
    accept: StrPath | Sequence[StrPath] | None = None,
    score: float | None = None,
    iou: float | None = None,
    max_detections: int | None = None,
    agnostic_nms: bool | None = None,
    tile: bool | int = False,
    size: SizeOption | None = None,
    device: str = "auto",
    precision: Precision = "auto",
) -> Drafts:
    """Generate draft labels with a model, as a dataset to correct in a labeling tool.

    Run it again to resume, add images, or update the review order. A label that a person has
    drawn, edited or accepted is never modified.

    Args:
        pictures: Images, videos, directories or globs. They are copied, and never modified.
        to: Output format. Defaults to that of `out`, and is required for a new directory.
        out: Output directory: new, created by `label`, or a VOC, COCO or YOLO dataset to add to.
        model: Model file, run directory, `hf:OWNER/NAME` for a detector on the Hugging Face Hub,
            or `none` to add images without labels. Defaults to the bundled model.
        classes: Label only these classes, which are the prompts of a text-prompted model. Defaults
            to the classes of `out`, or else the model's.
        rename: Rename the model's classes, as OLD=NEW. Classes with the same new name are merged.
        every: Seconds between video frames, or 0 for every frame. Near-duplicates are skipped.
        redraft: Also replace the unreviewed drafts in `out`, with this model's.
        accept: Mark these drafts in `out` as reviewed: file names, paths or globs.
        score: Score threshold. Defaults to the one that best fits the reviewed labels in `out`, or
            to the model's if it is calibrated or there are few such labels.
        iou: IoU threshold for NMS; 1 disables NMS. Defaults to the model's.
        max_detections: Maximum detections per image. Defaults to the model's limit.
        agnostic_nms: Also suppress overlapping boxes of different classes. Defaults to the model's.
        tile: Use tiled inference to find small objects in large images.
        size: Input size of a hub detector: one side, or width and height as in 640x480.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. Defaults to a GPU if one is available.
        precision: Defaults to fp16 on a GPU, bf16 on a capable CPU, and fp32 for transformers.
    """
    from multibox.api.load import load_engine
    from multibox.inference.predictor import Predictor
    from multibox.labelling.classes import list_prompts, map_classes
    from multibox.labelling.directory import DraftDirectory
    from multibox.labelling.drafting import Labeler
    from multibox.labelling.inputs import find_inputs
    from multibox.labelling.threshold import tune_threshold

    if not 0 <= every < inf:
        raise MultiboxError(f"--every must be a number of seconds from 0, not {every}.")
    if redraft and model == _NO_MODEL:
        raise MultiboxError("--redraft needs a model, not --model none.")
    requested = [classes] if isinstance(classes, str) else classes
    renames = parse_renames(rename or {})
    directory = DraftDirectory(out := Path(out), to)
    sources, errors = find_inputs(pictures, out)
    # Without inputs, the command updates an existing dataset.
    if not sources and (errors or not directory.classes.names or (requested and not redraft)):
        hint = "No input images. Pass images, videos or directories before any --classes option."
        raise MultiboxError("\n".join(map(str, errors)) or hint)

    prompts = list_prompts(requested, renames, directory.classes)
    has_model = model != _NO_MODEL and bool(sources or redraft)
    if not has_model:
        if not prompts:
            raise MultiboxError("--model none needs --classes for a new directory.")
        names = [parse_class_name(name, "--classes") for name in prompts]
        labeler = Labeler(None, "", map_classes(names, requested, renames, directory.classes))
    else:
        engine = load_engine(model, device, precision, classes=prompts or None, size=size)
        class_map = map_classes(engine.card.classes, requested, renames, directory.classes)
        predictor = Predictor.from_options(
            engine, score, iou, max_detections, list(class_map.labels), tile, agnostic_nms
        )
        labeler = Labeler(predictor, _describe_model(model, engine.card), class_map)

    with directory.lock(labeler.class_map.classes):
        patterns = [accept] if isinstance(accept, str | PathLike) else accept or ()
        accepted_count = directory.accept_drafts(patterns)
        previous_names = {name for name, entry in directory.journal.entries.items() if entry.model}
        images, skipped_count = directory.find_new_images(sources, every, has_model, errors)
        if redraft:
            images = [image for image in images if image.file_name not in directory.journal.entries]
            images += directory.list_replaceable_images()
        for error in errors:
            logger.error(error)
        if images and has_model and score is None and not engine.card.class_thresholds:
            labeler = tune_threshold(labeler, directory.root, directory.find_reviewed_paths())
        errors += _draft_images(directory, labeler, images)
    entries = directory.written_entries
    return Drafts(
        out,
        pictures=len(entries),
        objects=sum(entry.objects for entry in entries),
        kept=skipped_count,
        review=[
            (directory.layout.get_image_path(out, entry.file_name), entry.review_reason)
            for entry in directory.review_entries
        ],
        failures=errors,
        redrafted=sum(entry.file_name in previous_names for entry in entries),
        accepted=accepted_count,
        reviewed=directory.reviewed_count,
    )


def _draft_images(
    directory: DraftDirectory, labeler: Labeler, images: list[InputImage]
) -> list[MultiboxError]:
    try:
        return labeler.draft_images(images, directory.write_batch) if images else []
    except KeyboardInterrupt:
        progress = f"{len(directory.written_entries):,} of {len(images):,}"
        logger.info("Interrupted after %s images. Run the same command to resume.", progress)
        raise


def _describe_model(model: Model | None, card: ModelCard) -> str:
    """Identify `model` for the journal. Datasets are shared, so the full path is omitted."""
    from multibox import __version__
    from multibox.loading import is_bundled_name
    from multibox.models.hub import get_hub_name

    if model is None or is_bundled_name(model):
        name = "model" if model in (None, "bundled") else f"{model} model"
        return f"the bundled {name} of multibox {__version__}"
    if not isinstance(model, str | PathLike):
        return f"an in-memory {card.arch} network"
    if (hub_name := get_hub_name(model)) and "commit" in card.notes:
        return f"{hub_name.partition('@')[0]}@{card.notes['commit']}"
    path = Path(model).absolute()
    short_path = "/".join(path.parts[-2:]) if path.stem == "model" else path.name
    return f"{format_path(short_path)} ({card.arch})"
