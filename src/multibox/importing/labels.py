"""Class names for imported checkpoints, which do not store them."""

from collections.abc import Sequence
from pathlib import Path

from multibox.utils.errors import MultiboxError
from multibox.utils.paths import StrPath

UNUSED = "N/A"  # torchvision's name for an output that has no class

VOC_CLASSES = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train",
    "tvmonitor",
)  # fmt: skip
COCO_CLASSES_BY_ID = (
    "person", "bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat",
    "traffic light", "fire hydrant", UNUSED, "stop sign", "parking meter", "bench", "bird", "cat",
    "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe", UNUSED, "backpack",
    "umbrella", UNUSED, UNUSED, "handbag", "tie", "suitcase", "frisbee", "skis", "snowboard",
    "sports ball", "kite", "baseball bat", "baseball glove", "skateboard", "surfboard",
    "tennis racket", "bottle", UNUSED, "wine glass", "cup", "fork", "knife", "spoon", "bowl",
    "banana", "apple", "sandwich", "orange", "broccoli", "carrot", "hot dog", "pizza", "donut",
    "cake", "chair", "couch", "potted plant", "bed", UNUSED, "dining table", UNUSED, UNUSED,
    "toilet", UNUSED, "tv", "laptop", "mouse", "remote", "keyboard", "cell phone", "microwave",
    "oven", "toaster", "sink", "refrigerator", UNUSED, "book", "clock", "vase", "scissors",
    "teddy bear", "hair drier", "toothbrush",
)  # fmt: skip
COCO_CLASSES = tuple(name for name in COCO_CLASSES_BY_ID if name != UNUSED)

Classes = StrPath | Sequence[str]


def guess_dataset(class_count: int) -> str | None:
    """Return the dataset that has `class_count` classes, not counting background."""
    return {20: "voc", 80: "coco", 90: "coco"}.get(class_count)


def resolve_class_names(classes: Classes | None, class_count: int) -> Sequence[str]:
    """Return a name or `UNUSED` for each class logit. Without `classes`, number the classes."""
    if classes is None:
        return [f"class {number}" for number in range(1, class_count + 1)]
    if classes == "voc":
        names: Sequence[str] = VOC_CLASSES
    elif classes == "coco":
        names = COCO_CLASSES_BY_ID if class_count == len(COCO_CLASSES_BY_ID) else COCO_CLASSES
    elif isinstance(classes, list | tuple):
        names = classes
    elif (path := Path(str(classes))).is_file():
        from multibox.data.formats.class_lists import read_class_names

        names = read_class_names(path)
    else:
        raise MultiboxError(f"--classes {path}: expected voc, coco, or an existing file of names.")
    if names and names[0].strip("_").lower() == "background":
        names = names[1:]
    if len(names) != class_count:
        raise MultiboxError(
            f"--classes {classes} gives {len(names)} names, "
            f"but the checkpoint has {class_count} classes besides background."
        )
    return names
