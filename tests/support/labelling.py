"""Input images for `label`, and a simulated labeling tool."""

import json

from PIL import Image
from support.inference import BlobEngine, draw_blobs

from multibox.data.journal import LabelJournal
from multibox.data.loading import load_dataset
from multibox.data.review_state import read_review_states

COCO_FILE = "annotations/instances_default.json"


class ShiftedEngine(BlobEngine):
    """A `BlobEngine` whose boxes are shifted by `offset`, or that finds none if that is None."""

    offset = 0

    def run(self, pixels):
        boxes, scores = super().run(pixels)
        return boxes + (self.offset or 0), scores * (self.offset is not None)


def write_image(path, seed, **save_options):
    """Write an image with a red and a blue box, whose content is unique to `seed`."""
    size = (133 + seed, 117)
    pixels = draw_blobs(size, (10, 10, 40 + seed, 50))
    pixels += draw_blobs(size, (70, 60, 120, 100), label=2)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **save_options)


def write_input_images(directory):
    """Write `0.png` to `3.png`, and return `directory`."""
    for index in range(4):
        write_image(directory / f"{index}.png", index)
    return directory


def read_labels(directory):
    """Return the (class name, box) objects of each image, by file name."""
    dataset = load_dataset(directory)
    return {
        sample.path.name: [
            (dataset.classes[label], box)
            for label, box in zip(sample.labels, sample.boxes.round(2).tolist(), strict=True)
        ]
        for sample in dataset.samples
    }


def read_states(directory):
    return {path.name: state for path, state in read_review_states(directory).items()}


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


class LabelEditor:
    """Reads and writes one image's label in the output of `label`, as a labeling tool does."""

    def __init__(self, root):
        self.root, self.layout = root, LabelJournal(root).header.layout

    def read_label(self, name):
        """Return the stored form of the label of the image `name`, or None if it has none."""
        if not (path := self.layout.get_label_path(self.root, name)).exists():
            return None
        if self.layout.format != "coco":
            return path.read_text()
        document = json.loads(path.read_text())
        ids = [row["id"] for row in document["images"] if row["file_name"] == name]
        return [row for row in document["annotations"] if row["image_id"] in ids] if ids else None

    def write_label(self, name, width):
        """Save one box of the first class that is `width` pixels wide, or no box if that is 0."""
        path = self.layout.get_label_path(self.root, name)
        if self.layout.format == "yolo":
            path.write_text(f"0 0.5 0.5 {width / 200} 0.5\n" if width else "")
        elif self.layout.format == "voc":
            box = f"<xmin>1</xmin><ymin>1</ymin><xmax>{width}</xmax><ymax>9</ymax>"
            element = f"<object><name>red</name><bndbox>{box}</bndbox></object>"
            path.write_text(f"<annotation>{element if width else ''}</annotation>")
        else:
            document = json.loads(path.read_text())
            [image_id] = [row["id"] for row in document["images"] if row["file_name"] == name]
            rows = [row for row in document["annotations"] if row["image_id"] != image_id]
            row = {"id": 0, "image_id": image_id, "category_id": 1, "bbox": [0, 0, width, 9]}
            document["annotations"] = [*rows, row] if width else rows
            path.write_text(json.dumps(document))
