"""Images and drafts for the Label Studio tests."""

from io import BytesIO
from unittest.mock import patch

import numpy as np
from PIL import ExifTags, Image
from support.inference import BlobEngine, draw_blobs

import multibox

UPRIGHT_SIZE = 200, 100


def encode_blob_image(name, box, orientation=1):
    """Encode an image whose upright pixels have a red `box` on a background seeded by `name`."""
    rng = np.random.default_rng(list(name.encode()))
    noise = Image.fromarray(rng.integers(90, size=(4, 8, 3), dtype=np.uint8)).resize(UPRIGHT_SIZE)
    blob = draw_blobs(UPRIGHT_SIZE, box)
    image = Image.fromarray(np.where(blob.any(2, keepdims=True), blob, noise))
    exif, buffer = Image.Exif(), BytesIO()
    exif[ExifTags.Base.Orientation] = orientation
    image = image.rotate({1: 0, 3: 180, 6: 90, 8: 270}[orientation], expand=True)
    image_format = Image.registered_extensions()["." + name.rpartition(".")[2].lower()]
    options = {} if image_format == "TIFF" else {"quality": 95, "subsampling": 0, "lossless": True}
    image.save(buffer, image_format, exif=exif, **options)
    return buffer.getvalue()


# File name -> its box and EXIF orientation.
IMAGES = {
    "plain.png": ([20, 10, 60, 50], 1),
    "CAMERA.JPG": ([104, 40, 184, 88], 1),
    "rotated.jpg": ([16, 56, 96, 88], 6),
    "web.webp": ([120, 10, 150, 70], 1),
    "rotated web.webp": ([130, 20, 190, 40], 8),
    "scan #1 é.tiff": ([70, 30, 110, 90], 1),
}


def make_drafts(directory, to="yolo", **options):
    """Draft `IMAGES` with exact boxes in `directory / "drafts"`."""
    (directory / "photos").mkdir()
    for name, (box, orientation) in IMAGES.items():
        (directory / "photos" / name).write_bytes(encode_blob_image(name, box, orientation))
    with patch("multibox.api.load.load_engine", return_value=BlobEngine()):
        return multibox.label(directory / "photos", to=to, out=directory / "drafts", **options)
