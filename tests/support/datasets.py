"""Builders for small datasets on disk, and accessors for the loaded result."""

import io
import json
import zlib

import numpy as np
from PIL import ExifTags, Image

from multibox.data.loading import load_dataset
from multibox.data.reading import Reading

IMAGE_SIZE = (100, 80)
# The same box in continuous pixels, and in each format's convention.
BOX = [10, 20, 50, 60]
VOC_BOX, COCO_BOX, YOLO_ROW = (11, 21, 50, 60), [10, 20, 40, 40], "0 0.3 0.5 0.4 0.5\n"
IMAGE = object()  # placeholder for an image with unique pixels


def make_image_bytes(name, size=IMAGE_SIZE, orientation=1):
    """Encode an image in the format of the suffix of `name`, with pixels seeded by `name`."""
    rng = np.random.default_rng(zlib.crc32(name.encode(errors="replace")))
    image = Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).resize(size)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image_format = Image.registered_extensions()["." + name.rpartition(".")[2].lower()]
    image.save(data := io.BytesIO(), image_format, **({"exif": exif} if orientation != 1 else {}))
    return data.getvalue()


def write_files(root, files):
    """Write `files` under `root`. Each value is `IMAGE`, bytes, text or a JSON value."""
    for name, content in files.items():
        if content is IMAGE:
            content = make_image_bytes(name)
        elif not isinstance(content, bytes):
            content = (content if isinstance(content, str) else json.dumps(content)).encode()
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def write_and_load(root, files, **options):
    return load_dataset(write_files(root, files), Reading(**options))


def make_voc_object(name="cat", box=VOC_BOX, extra_xml=""):
    corners = zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
    box_xml = "".join(f"<{tag}>{value}</{tag}>" for tag, value in corners)
    return f"<object>{extra_xml}<name>{name}</name><bndbox>{box_xml}</bndbox></object>"


def make_voc_xml(*parts, size=IMAGE_SIZE):
    size_xml = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>" if size else ""
    return f"<annotation>{size_xml}{''.join(parts)}</annotation>"


CAT_XML, DOG_XML = make_voc_xml(make_voc_object("cat")), make_voc_xml(make_voc_object("dog"))


def make_coco_annotation(**fields):
    return {"image_id": 1, "category_id": 1, "bbox": COCO_BOX, **fields}


def make_coco_document(*names, annotations=None, categories=None, size=IMAGE_SIZE):
    """Return a COCO document for the image `names`. By default, each image has one cat."""
    return {
        "images": [
            {"id": image_id, "file_name": name, "width": size[0], "height": size[1]}
            for image_id, name in enumerate(names, 1)
        ],
        "categories": categories or [{"id": 1, "name": "cat"}],
        "annotations": annotations
        or [make_coco_annotation(image_id=n + 1) for n in range(len(names))],
    }


def get_split_paths(dataset):
    """Return the image paths of each split, relative to the dataset root."""
    return {
        name: sorted(sample.path.relative_to(dataset.root).as_posix() for sample in split)
        for name, split in dataset.splits.items()
    }


def get_boxes(dataset):
    return [box for sample in dataset.samples for box in sample.boxes.round(4).tolist()]


def get_label_names(dataset):
    return [dataset.classes[label] for sample in dataset.samples for label in sample.labels]


def get_issue_kinds(dataset):
    return [issue.kind for issue in dataset.problems]


def get_split_stems(dataset):
    """Return the concatenated image stems of each split, in order."""
    return {name: "".join(s.path.stem for s in split) for name, split in dataset.splits.items()}
