"""Image decoding for training, evaluation and prediction.

Every image is decoded to upright 8-bit RGB. Transparency is composited over white, and higher bit
depths are scaled to the intensity range `deep_pixels`. The format is detected from the content.
"""

import logging
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, Protocol

import cv2
import numpy as np
from PIL import Image, UnidentifiedImageError

from multibox.boxes.ops import Size
from multibox.images.animation import count_frames, decode_frames, is_animated
from multibox.images.bands import Bands, render_bands, split_alpha
from multibox.images.bit_depth import (
    FEWEST_BITS,
    DeepPixels,
    IntensityRange,
    compute_intensity_range,
    compute_object_range,
    merge_intensity_ranges,
    to_filterable,
)
from multibox.images.jpeg import MinSize, decode_jpeg, get_jpeg_factor, read_plain_jpeg_size
from multibox.images.pillow_decoder import (
    MAX_PIXELS,
    PILLOW_FORMATS,
    check_pixel_limit,
    decode_16_bit_png,
    decode_with_pillow,
    get_orientation,
    is_16_bit_color,
    is_high_bit_depth,
    open_image,
)
from multibox.images.transforms import (
    ORIENTATION_TRANSFORMS,
    STRIP_PIXELS,
    orient_pixels,
)
from multibox.utils.errors import MultiboxError
from multibox.utils.parallel import map_ordered
from multibox.utils.paths import StrPath
from multibox.utils.system import get_cpu_count

if TYPE_CHECKING:
    from multibox.images.heif import HeifImage
    from multibox.images.tiff import Page

logger = logging.getLogger(__name__)

JPEG_SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif"})
TIFF_SUFFIXES = frozenset({".tif", ".tiff"})
IMAGE_SUFFIXES = JPEG_SUFFIXES.union(
    TIFF_SUFFIXES, {".png", ".bmp", ".webp", ".avif", ".heic", ".heif"}
)

EncodedImage = StrPath | bytes  # the path or the content of an image file

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # the last two are BigTIFF
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1")
_INTENSITY_SAMPLE_COUNT, _CLASS_SAMPLE_COUNT = 32, 7  # images per dataset, and per class
_BYTES_PER_PIXEL = {"WEBP": 18, "AVIF": 20, "JPEG": 16}  # peak, for decoders with extra buffers
_logged_warnings: set[str] = set()


class DecodedImage(NamedTuple):
    pixels: np.ndarray  # (H, W, 3) RGB uint8, upright; smaller than `size` if downscaled
    size: Size  # upright, at full resolution


class ImageHeader(NamedTuple):
    size: Size  # after applying `orientation`
    stored_size: Size  # before applying `orientation`
    orientation: int  # EXIF orientation, from 1 to 8


class LabeledImage(Protocol):
    @property
    def path(self) -> Path: ...
    @property
    def boxes(self) -> np.ndarray: ...  # (N, 4), in the upright image
    @property
    def labels(self) -> np.ndarray: ...  # (N,) class indices


def read_header(source: EncodedImage) -> ImageHeader:
    """Read the size and orientation of an image without decoding its pixels."""
    with _open_source(source) as file:
        if size := read_plain_jpeg_size(file):
            return ImageHeader(size, size, 1)
        if _is_tiff(file):
            page = next(_iter_tiff_pages(file))
            return _make_header(page.size, page.orientation)
        if heif := _open_heif(file):  # its rotation is not optional, unlike that of EXIF
            return ImageHeader(heif.size, heif.size, 1)
        image = open_image(file)
        return _make_header(image.size, get_orientation(image))


def read_image(
    source: EncodedImage, min_size: MinSize = None, deep_pixels: DeepPixels = FEWEST_BITS
) -> DecodedImage:
    """Decode an image file, or its first page.

    Args:
        source: The path or the content of the file.
        min_size: Allow the JPEG decoder to save time by downscaling, to no less than this size.
        deep_pixels: How to scale an image with more than 8 bits per channel.
    """
    with _open_source(source) as file:
        if size := read_plain_jpeg_size(file):
            return DecodedImage(decode_jpeg(file, size, get_jpeg_factor(size, min_size)), size)
        if _is_tiff(file):
            if count_pages(source, limit=2) > 1:
                _warn_once(source, "only the first page is used. `multibox predict` searches all.")
            bands = _decode_tiff_page(file, next(_iter_tiff_pages(file)), source)
        elif heif := _open_heif(file):
            bands = split_alpha(heif.decode())
        elif (image := open_image(file)).format in ("JPEG", "MPO") and image.mode != "CMYK":
            size, stored_size, orientation = _make_header(image.size, get_orientation(image))
            pixels = decode_jpeg(file, stored_size, get_jpeg_factor(size, min_size))
            return DecodedImage(orient_pixels(pixels, orientation), size)
        else:
            if is_animated(image):
                _warn_once(source, "only the first frame is used. `multibox predict` searches all.")
            bands = decode_16_bit_png(file, image) or decode_with_pillow(image)
            del image  # frees Pillow's copy of the pixels
        return from_array(render_bands(bands, deep_pixels))


def estimate_decode_bytes(source: EncodedImage, min_size: MinSize = None) -> int:
    """Return an upper bound on the memory that `read_image` allocates, from the header alone."""
    with _open_source(source) as file:
        if _is_tiff(file):
            page = next(_iter_tiff_pages(file))
            size, buffer_bytes = page.size, page.estimate_buffer_bytes()
            bytes_per_pixel = 9 if page.orientation > 1 else 3
        elif heif := _open_heif(file):
            size, buffer_bytes, bytes_per_pixel = heif.coded_size, heif.estimate_buffer_bytes(), 8
        elif (image := open_image(file)).format in ("JPEG", "MPO") and image.mode != "CMYK":
            # A progressive or multi-scan JPEG buffers all 16-bit coefficients at full size.
            buffer_bytes = 2 * len(image.getbands()) * image.width * image.height
            size = _make_header(image.size, get_orientation(image)).size
            factor = get_jpeg_factor(size, min_size)
            size, bytes_per_pixel = (size[0] // factor, size[1] // factor), 9
        else:
            size, buffer_bytes = image.size, 0
            if image.format == "PNG" and is_16_bit_color(image):
                bytes_per_pixel = 20
            else:
                bytes_per_pixel = _BYTES_PER_PIXEL.get(image.format or "", 13)
    pixel_count = size[0] * size[1]
    # A strip is at least one row, and has up to five float RGB copies.
    strip_bytes = 60 * min(pixel_count, max(STRIP_PIXELS, 3 * max(size)))
    return buffer_bytes + bytes_per_pixel * pixel_count + strip_bytes


def is_tiff_file(path: Path) -> bool:
    """Detect a TIFF by its content. A pipe is not read, because that would consume its data."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return _is_tiff(file)
    return False


def count_pages(source: EncodedImage, limit: int | None = None) -> int:
    """Count an animation's frames, or a TIFF's pages up to `limit`. Other files count as 1."""
    page_count = 0
    try:
        with _open_source(source) as file:
            if not _is_tiff(file):
                return count_frames(open_image(file))
            for _ in islice(_iter_tiff_pages(file), limit):
                page_count += 1
    except MultiboxError:
        page_count += 1  # `read_pages` reports the error
    return max(page_count, 1)


def read_pages(
    path: Path, stride: int, deep_pixels: DeepPixels
) -> Generator[tuple[np.ndarray, float | None]]:
    """Yield one in every `stride` pages, as (H, W, 3) upright RGB uint8, with its time if any."""
    with _open_source(path) as file:
        if not _is_tiff(file):
            yield from decode_frames(open_image(file), stride, deep_pixels)
            return
        for page in islice(_iter_tiff_pages(file), 0, None, stride):
            yield render_bands(_decode_tiff_page(file, page, path), deep_pixels), None


def from_pillow(image: Image.Image, deep_pixels: DeepPixels = FEWEST_BITS) -> DecodedImage:
    """Convert a PIL image by the same rules as `read_image`."""
    path = getattr(image, "filename", "")
    if path and is_16_bit_color(image) and image.tell() == 0:
        return read_image(path, deep_pixels=deep_pixels)
    with _wrap_decode_errors(path or "The PIL image"):
        return from_array(render_bands(decode_with_pillow(image), deep_pixels))


def from_array(pixels: np.ndarray) -> DecodedImage:
    """Validate and wrap an (H, W, 3) RGB uint8 array."""
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
        raise MultiboxError(
            "An array must be RGB uint8 of shape (height, width, 3), "
            f"not {pixels.dtype} of shape {pixels.shape}."
        )
    return DecodedImage(pixels, (pixels.shape[1], pixels.shape[0]))


def fit_intensity_range(images: Sequence[LabeledImage | Path]) -> DeepPixels:
    """Estimate the black and white levels of a high-bit-depth dataset from a sample of `images`.

    The range covers the labeled objects of every class, however small or rare they are. For an
    8-bit dataset, this reads at most a few headers and returns `FEWEST_BITS`.
    """
    paths, regions_by_class = [], defaultdict(list)
    for image in images:
        path = image if isinstance(image, Path) else image.path
        if path.suffix.lower() not in JPEG_SUFFIXES:
            paths.append(path)
            if not isinstance(image, Path):
                for label in np.unique(image.labels):
                    regions_by_class[label].append((path, image.boxes[image.labels == label]))
    image_ranges = _read_ranges([(path, None) for path in _sample(paths, _INTENSITY_SAMPLE_COUNT)])
    if not image_ranges:
        return FEWEST_BITS
    class_ranges = [
        _read_ranges(_sample(regions, _CLASS_SAMPLE_COUNT)) for regions in regions_by_class.values()
    ]
    return merge_intensity_ranges(image_ranges, class_ranges)


def _sample[T](items: list[T], max_count: int) -> list[T]:
    return items[:: len(items) // max_count + 1]


def _read_ranges(regions: Sequence[tuple[Path, np.ndarray | None]]) -> list[IntensityRange]:
    """Measure each (path, boxes) region that has over 8 bits. `None` means the whole image."""

    def read_range(region: tuple[Path, np.ndarray | None]) -> IntensityRange | None:
        path, boxes = region
        with suppress(MultiboxError), _open_source(path) as file:  # errors are reported elsewhere
            if bands := _decode_high_bit_depth(file, path):
                pixels = np.atleast_3d(orient_pixels(to_filterable(bands.color), bands.orientation))
                return (
                    compute_intensity_range(pixels)
                    if boxes is None
                    else compute_object_range(pixels, boxes)
                )
        return None

    return list(filter(None, map_ordered(read_range, regions, get_cpu_count())))


def _decode_high_bit_depth(file: BinaryIO, source: EncodedImage) -> Bands | None:
    """Decode an image only if it has more than 8 bits per channel."""
    if _is_tiff(file):
        page = next(_iter_tiff_pages(file))
        return _decode_tiff_page(file, page, source) if page.is_high_bit_depth else None
    image = open_image(file)
    return decode_with_pillow(image) if is_high_bit_depth(image) else decode_16_bit_png(file, image)


def _warn_once(source: EncodedImage, message: str) -> None:
    """Log `message` for the first file only, because all files of a dataset usually share it."""
    if message not in _logged_warnings:
        _logged_warnings.add(message)
        name = "The image" if isinstance(source, bytes) else source
        logger.warning("%s: %s This is not repeated for other files.", name, message)


@contextmanager
def _open_source(source: EncodedImage) -> Iterator[BinaryIO]:
    if isinstance(source, bytes):
        with _wrap_decode_errors("The image"):
            yield BytesIO(source)
    else:
        with _wrap_decode_errors(source), open(source, "rb") as file:  # noqa: PTH123
            yield file


@contextmanager
def _wrap_decode_errors(name: StrPath) -> Iterator[None]:
    """Convert decoder exceptions to a `MultiboxError` that starts with `name`."""
    try:
        yield
    except FileNotFoundError as error:
        raise MultiboxError(f"{name}: no such file.") from error
    except UnidentifiedImageError as error:
        formats = ", ".join([*PILLOW_FORMATS, "HEIC"])
        raise MultiboxError(
            f"{name}: not a readable image (empty, damaged, or none of {formats})."
        ) from error
    except Image.DecompressionBombError as error:
        raise MultiboxError(f"{name}: over the limit of {MAX_PIXELS:,} pixels.") from error
    except MemoryError as error:
        raise MultiboxError(f"{name}: there is not enough memory to decode it.") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, cv2.error) as error:
        raise MultiboxError(f"{name}: not a readable image ({error}).") from error


def _read_signature(file: BinaryIO) -> bytes:
    file.seek(0)
    return file.read(64)


def _is_tiff(file: BinaryIO) -> bool:
    return _read_signature(file).startswith(_TIFF_SIGNATURES)


def _iter_tiff_pages(file: BinaryIO) -> Iterator[Page]:
    from multibox.images.tiff import iter_pages

    for page in iter_pages(file):
        check_pixel_limit(page.size)
        yield page


def _open_heif(file: BinaryIO) -> HeifImage | None:
    """Open `file` if it is a HEIF image other than AVIF, which Pillow decodes."""
    signature = _read_signature(file)
    brands = signature[8 : int.from_bytes(signature[:4])]
    if signature[4:8] != b"ftyp" or b"avi" in brands or not any(b in brands for b in _HEIF_BRANDS):
        return None
    from multibox.images.heif import HeifImage

    file.seek(0)
    image = HeifImage(file.read())
    check_pixel_limit(image.coded_size)
    return image


def _make_header(stored_size: Size, orientation: int) -> ImageHeader:
    is_transposed = ORIENTATION_TRANSFORMS[orientation].transpose
    return ImageHeader(
        stored_size[::-1] if is_transposed else stored_size, stored_size, orientation
    )


def _decode_tiff_page(file: BinaryIO, page: Page, source: EncodedImage) -> Bands:
    if page.needs_pillow:
        try:
            image = open_image(file, page.index)
        except UnidentifiedImageError as error:
            raise ValueError(f"TIFF with {page.describe_encoding()} is unsupported") from error
        return decode_with_pillow(image)
    if page.has_unused_bands:
        numbers = ", ".join(str(band + 1) for band in page.color_bands)
        _warn_once(source, f"of {page.band_count} bands, only these are used: {numbers}.")
    return Bands(*page.read_bands(), page.orientation)
