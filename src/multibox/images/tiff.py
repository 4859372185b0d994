"""TIFF pages and bands, read with tifffile.

Pillow and OpenCV truncate or misread most TIFFs from microscopes, drones and satellites: 16-bit
color, floats, separate planes, and bands that are neither color nor alpha.
"""

import logging
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import prod
from typing import Any, BinaryIO

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, FILETYPE, PHOTOMETRIC, TiffFile, TiffPage

from multibox.boxes.ops import Size
from multibox.images.transforms import ORIENTATION_TRANSFORMS, iter_strips

# Without a handler, tifffile prints about the damage that this module raises an error for.
logging.getLogger("tifffile").addHandler(logging.NullHandler())

# An allowlist: tifffile supports many more codecs, and `serve` passes it untrusted files.
_COMPRESSIONS = frozenset(
    COMPRESSION[name]
    for name in (
        "NONE",
        "LZW",
        "ADOBE_DEFLATE",
        "DEFLATE",
        "PACKBITS",
        "LZMA",
        "ZSTD",
        "LERC",
        "JPEG",
    )
)
_PHOTOMETRICS = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
_GDAL_BAND_ROLE = re.compile(r'sample="(\d+)" role="(?:colorinterp|description)">(\w+)<')
# For these formats, tifffile would load all pages on opening, without their tags.
_PLAIN_TIFF: dict[str, Any] = {"is_lsm": False, "is_ndpi": False, "is_scanimage": False}
_MAX_PAGE_BYTES = 4 * 2**30  # all bands, decompressed
_MAX_TILE_PADDING_BYTES = 2**27  # by which a tile may be larger than its page


class Page:
    """One image of a TIFF file. The constructor reads only tags."""

    def __init__(self, page: TiffPage) -> None:
        self._page = page
        self.index: int = page.index  # among all of the file's images, including thumbnails
        self.size: Size = int(page.imagewidth), int(page.imagelength)  # before `orientation`
        if min(self.size) < 1:
            raise ValueError("its size is zero")
        orientation = int(page.tags.valueof("Orientation", 1))
        self.orientation = orientation if orientation in ORIENTATION_TRANSFORMS else 1
        self.is_high_bit_depth = page.dtype is not None and page.dtype.itemsize > 1
        self._has_nodata = self.is_high_bit_depth and "GDAL_NODATA" in page.tags
        self.band_count: int = page.samplesperpixel
        self.color_bands, self._alpha_band = _select_bands(page)
        self.has_unused_bands = self.band_count > len(self.color_bands) + bool(self._alpha_band)
        is_8_bit_jpeg = page.compression == COMPRESSION.JPEG and page.bitspersample == 8
        # Palettes, CMYK, YCbCr, bilevel images and their codecs are left to Pillow.
        self.needs_pillow = (
            page.photometric not in _PHOTOMETRICS
            or page.compression not in _COMPRESSIONS
            or not isinstance(page.bitspersample, int)
            or page.bitspersample < 8
            or (is_8_bit_jpeg and self.band_count in (1, 3))
        )

    def describe_encoding(self) -> str:
        page = self._page
        color, codec = (getattr(tag, "name", tag) for tag in (page.photometric, page.compression))
        return f"{page.bitspersample}-bit {color} samples and {codec} compression"

    def estimate_buffer_bytes(self) -> int:
        """Return an upper bound on the memory for the decoded bands, and for one segment."""
        with _wrap_parser_errors():
            item_bytes = self._page.dtype.itemsize if self._page.dtype else 1
            segment_bytes = prod(map(int, self._page.chunks)) * item_bytes
        pixel_bytes = item_bytes * (len(self.color_bands) + bool(self._alpha_band)) + 1
        if self._has_nodata:
            pixel_bytes += 5 * len(self.color_bands)  # a mask and a float32 copy
        # A predictor or a byte swap copies the segment.
        return 2 * segment_bytes + (9 if self.needs_pillow else pixel_bytes) * prod(self.size)

    def read_bands(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the (H, W, 1 or 3) color bands, with NaN for no data, and any uint8 alpha."""
        page, alpha_bands = self._page, [self._alpha_band] if self._alpha_band else []
        with _wrap_parser_errors():
            bands = self._decode_bands(self.color_bands + alpha_bands)
        color = bands[..., : len(self.color_bands)]
        is_premultiplied = EXTRASAMPLE.ASSOCALPHA in page.extrasamples
        alpha = _extract_alpha(bands, is_premultiplied) if alpha_bands else None
        if self._has_nodata and (is_missing := color == page.nodata).any():
            color = color.astype(np.float32)
            np.copyto(color, np.nan, where=is_missing)
        if page.photometric == PHOTOMETRIC.MINISWHITE:
            white = -1 if bands.dtype.kind == "i" else 2**page.bitspersample - 1
            np.subtract(1 if bands.dtype.kind == "f" else white, color, out=color)
        return color, alpha

    def _decode_bands(self, bands: list[int]) -> np.ndarray:
        """Decode one strip or tile at a time, so that unused bands are never all in memory."""
        page, (width, height) = self._page, self.size
        if page.dtype is None or page.dtype.kind not in "uif":
            raise ValueError("its samples are neither integers nor real numbers")
        if page.imagedepth > 1:
            raise ValueError("it is a volume; save its slices as pages")
        segment_bytes = prod(map(int, page.chunks)) * page.dtype.itemsize
        if page.nbytes > _MAX_PAGE_BYTES:
            raise ValueError(f"its {self.band_count} bands exceed {_MAX_PAGE_BYTES // 2**30} GiB")
        if segment_bytes > page.nbytes + _MAX_TILE_PADDING_BYTES:
            raise ValueError("its tiles are much larger than the image")
        segment_ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
        if max(segment_ends) > page.parent.filehandle.size:
            raise ValueError("it is truncated")
        pixels = np.full((height, width, len(bands)), page.nodata, page.dtype)
        for segment, (plane, _, top, left, _), _ in page.segments(maxworkers=1, buffersize=2**22):
            if segment is None:  # a sparse file omits empty tiles
                continue
            _, rows, columns, sample_count = segment.shape  # a plane has one sample
            target = pixels[top : top + rows, left : left + columns]
            for channel, band in enumerate(bands):
                if 0 <= band - plane < sample_count:
                    target[..., channel] = segment[0, : height - top, : width - left, band - plane]
        return pixels


def iter_pages(file: BinaryIO) -> Iterator[Page]:
    """Yield the full-resolution images of `file`, and then raise if any are missing."""
    file.seek(0)
    with _wrap_parser_errors(), TiffFile(file, name="image.tif", **_PLAIN_TIFF) as tiff:
        has_full_resolution = False
        for page in (frame.aspage() for frame in tiff.pages):
            if not page.subfiletype & (FILETYPE.REDUCEDIMAGE | FILETYPE.MASK):
                has_full_resolution = True
                yield Page(page)
        if not has_full_resolution:
            yield Page(tiff.pages.first)
        # tifffile stops silently at a broken link. A complete file ends with a null link.
        file.seek(tiff.pages.next_page_offset or 0)
        if any(file.read(tiff.tiff.offsetsize)):
            raise ValueError("it is truncated")
        if (tiff.imagej_metadata or {}).get("images", 0) > len(
            tiff.pages
        ) * tiff.pages.first.samplesperpixel:
            raise ValueError("this ImageJ stack has no page index; save it as BigTIFF")


@contextmanager
def _wrap_parser_errors() -> Iterator[None]:
    """Convert the exceptions that malformed tags cause in tifffile to `ValueError`."""
    try:
        yield
    except (LookupError, TypeError, ArithmeticError, struct.error) as error:
        raise ValueError("its TIFF tags are damaged") from error


def _select_bands(page: TiffPage) -> tuple[list[int], int | None]:
    """Return the indices of the RGB bands or of the gray band, and the index of any alpha band."""
    count, extras = page.samplesperpixel, page.extrasamples
    if (
        not extras
        and count == 4
        and page.photometric == PHOTOMETRIC.RGB
        and page.bitspersample == 8
    ):
        extras = (EXTRASAMPLE.UNASSALPHA,)  # older writers omit the tag
    extra_bands = enumerate(extras, count - len(extras))
    alpha = next((band for band, kind in extra_bands if kind != EXTRASAMPLE.UNSPECIFIED), None)
    roles = _GDAL_BAND_ROLE.findall(str(page.tags.valueof("GDAL_METADATA", "")))
    named_bands = {name.lower(): int(band) for band, name in roles if int(band) < count}
    with suppress(KeyError):
        color = [named_bands[name] for name in ("red", "green", "blue")]
        return color, None if alpha in color else alpha
    bands = [band for band in range(min(count, 4)) if band != alpha]
    # GDAL tags every image as gray unless it has three or four 8-bit bands.
    return bands[:3] if len(bands) >= 3 else [0], alpha


def _extract_alpha(bands: np.ndarray, is_premultiplied: bool) -> np.ndarray | None:
    """Return the last band as uint8 alpha, and undo any premultiplication of the others in place.

    Return `None` if its values are not opacities. Some writers tag any fourth band as alpha,
    including 12-bit infrared data.
    """
    color, band = bands[..., :-1], bands[..., -1:]
    max_value = None if band.dtype.kind == "f" else np.iinfo(band.dtype).max
    opaque = max_value or 1
    if (peak := band.max()) == 255:  # GDAL's masks have 8-bit values in any data type
        opaque = 255
    elif band.dtype != np.uint8 and not opaque / 4 < peak <= opaque:
        return None
    alpha = np.empty(band.shape, np.uint8)
    for rows in iter_strips(band.shape):
        opacity = (band[rows].astype(np.float32) / opaque).clip(0, 1)
        alpha[rows] = (255 * opacity).round()
        if is_premultiplied:
            color[rows] = (color[rows] / np.where(opacity > 0, opacity, 1)).clip(None, max_value)
    return alpha
