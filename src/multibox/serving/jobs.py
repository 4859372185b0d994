"""The work of each endpoint, which runs on a worker thread: decode, detect and encode."""

from base64 import b64encode
from dataclasses import dataclass
from functools import partial
from math import prod
from threading import Event
from typing import Any, ClassVar

import msgspec
import numpy as np

from multibox.boxes.ops import Size
from multibox.detections import Detections
from multibox.images.bit_depth import DeepPixels
from multibox.images.decode import (
    DecodedImage,
    count_pages,
    estimate_decode_bytes,
    read_header,
    read_image,
)
from multibox.images.drawing import draw_detections
from multibox.images.encode import MAX_JPEG_SIDE, encode_image
from multibox.images.inputs import wrap_memory_errors
from multibox.images.transforms import resize_image
from multibox.inference.detector import Detector
from multibox.inference.input_layout import get_decode_size, list_candidate_layouts
from multibox.inference.records import format_record
from multibox.models.config import ModelCard
from multibox.serving.uploads import Upload
from multibox.utils.errors import MultiboxError

_RENDER_BYTES_PER_PIXEL = 10  # the decoded image, a resized or annotated copy, and the JPEG


@dataclass(frozen=True)
class Job:
    """Detects objects in `upload`, and returns the JSON record."""

    upload: Upload
    options: dict[str, Any]  # for `Detector.predict`

    media_type: ClassVar[str] = "application/json"

    def estimate_cost(self, card: ModelCard) -> tuple[Size, int]:
        """Return the image's size and the job's peak memory in bytes, from the header alone."""
        content = self.upload.read_content()
        size = read_header(content).size
        if count_pages(content, limit=2) > 1:  # a response describes a single image
            raise MultiboxError("The image has several pages or frames. Send one page per request.")
        decode_bytes = estimate_decode_bytes(content, get_decode_size(card, size))
        decode_bytes += 3 * prod(list_candidate_layouts(card, size)[-1].resized_size)
        return size, max(decode_bytes, self._estimate_response_bytes(content, size))

    def run(self, detector: Detector, cancelled: Event) -> bytes:
        """Return the response body, or nothing if `cancelled` is set between two steps."""
        card, content = detector.card, self.upload.read_content()
        with wrap_memory_errors(content):
            min_size = partial(get_decode_size, card)
            image = read_image(content, min_size, card.normalisation.deep_pixels)
            if cancelled.is_set():
                return b""
            detections = detector.predict(image, **self.options)
            return b"" if cancelled.is_set() else self._build_response(content, image, detections)

    def _estimate_response_bytes(self, content: bytes, size: Size) -> int:
        return 0

    def _build_response(self, content: bytes, image: DecodedImage, detections: Detections) -> bytes:
        return format_record(self.upload.name, detections)


class _ImageJob(Job):
    """A job whose response contains the image, downscaled to at most `max_side`."""

    max_side: ClassVar[int]

    def _estimate_response_bytes(self, content: bytes, size: Size) -> int:
        width, height = output_size = self._get_output_size(size)
        render_bytes = _RENDER_BYTES_PER_PIXEL * width * height
        return max(estimate_decode_bytes(content, output_size), render_bytes)

    def _get_output_size(self, size: Size) -> Size:
        scale = min(1, self.max_side / max(size))
        return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))

    def _get_output_pixels(
        self, content: bytes, image: DecodedImage, deep_pixels: DeepPixels
    ) -> np.ndarray:
        pixels, size = image.pixels, self._get_output_size(image.size)
        if pixels.shape[1] < size[0]:  # a JPEG that the decoder downscaled for the model
            pixels = read_image(content, size, deep_pixels).pixels
        return pixels if pixels.shape[1::-1] == size else resize_image(pixels, size)


class AnnotateJob(_ImageJob):
    """Returns the annotated image at full resolution."""

    media_type = "image/jpeg"
    max_side = MAX_JPEG_SIDE

    def _build_response(self, content: bytes, image: DecodedImage, detections: Detections) -> bytes:
        pixels = self._get_output_pixels(content, image, detections.deep_pixels)
        return encode_image(draw_detections(pixels, detections), ".jpg")


class PreviewJob(_ImageJob):
    """Returns the record, and the upright image for the page to display.

    Browsers cannot display TIFF or HEIC, and ignore the EXIF orientation of WebP.
    """

    max_side = 2048

    def _build_response(self, content: bytes, image: DecodedImage, detections: Detections) -> bytes:
        record = msgspec.Raw(super()._build_response(content, image, detections))
        jpeg = encode_image(self._get_output_pixels(content, image, detections.deep_pixels), ".jpg")
        preview = f"data:image/jpeg;base64,{b64encode(jpeg).decode()}"
        return msgspec.json.encode({"record": record, "preview": preview})
