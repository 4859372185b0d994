"""Image thumbnails, whose computation also verifies that each image decodes.

Those of a large dataset are stored in the cache directory, so that only new and modified files are
decoded again.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from hashlib import sha256
from os import fsencode, utime
from pathlib import Path

import cv2
import msgspec
import numpy as np

from multibox import __version__
from multibox.data.dataset import Dataset, Sample
from multibox.images.decode import DecodedImage, read_image
from multibox.utils.cache import evict_cache_files
from multibox.utils.errors import MultiboxError
from multibox.utils.files import open_output_file
from multibox.utils.parallel import map_chunked, map_in_processes
from multibox.utils.paths import get_cache_directory
from multibox.utils.system import get_cpu_count

THUMBNAIL_SIDE = 16
_MIN_STORED_COUNT = 1000  # images; fewer decode in about a second
_MAX_STORED_BYTES = 2**30  # of all datasets: about three million images
_MIN_PROCESS_IMAGE_COUNT = 10_000  # repays starting processes, which do not contend for the GIL

_FileStamp = tuple[int, int, int]  # size, and modification and change times in nanoseconds
_StoredThumbnails = dict[bytes, tuple[_FileStamp, bytes]]  # by image path


def cache_thumbnails(dataset: Dataset, samples: Iterable[Sample]) -> dict[Sample, MultiboxError]:
    """Add the missing `samples` to `dataset.thumbnails`, and return the decoding errors."""
    thumbnails = dataset.thumbnails
    missing = [sample for sample in samples if sample not in thumbnails]
    if len(missing) < _MIN_STORED_COUNT:
        return _decode_thumbnails(missing, thumbnails)

    name = sha256(fsencode(f"{__version__}:{dataset.root}")).hexdigest()[:32]
    stored = _read_stored(path := get_cache_directory() / "thumbnails" / f"{name}.msgpack")
    stamps = {}  # of the samples to decode, taken first in case a file changes meanwhile
    for sample in missing:
        stamp, entry = _get_file_stamp(sample.path), stored.get(fsencode(sample.path))
        if entry and entry[0] == stamp:
            thumbnails[sample] = entry[1]
        else:
            stamps[sample] = stamp
    errors = _decode_thumbnails(list(stamps), thumbnails)
    if decoded := [(s, stamp) for s, stamp in stamps.items() if stamp and s not in errors]:
        stored |= {fsencode(s.path): (stamp, thumbnails[s]) for s, stamp in decoded}
        # The cache directory may be read-only or full.
        with suppress(OSError), open_output_file(path, overwrite=True) as file:
            file.write(msgspec.msgpack.encode(stored))
    with suppress(OSError):
        utime(path)  # marks it as recently used
        evict_cache_files(path.parent.glob("*.msgpack"), _MAX_STORED_BYTES)
    return errors


def downscale_to_gray(image: DecodedImage, side: int) -> np.ndarray:
    """Return the (side, side) uint8 area averages of `image`."""
    gray = cv2.cvtColor(image.pixels, cv2.COLOR_RGB2GRAY)
    # A JPEG decoded at reduced scale may end in a partial row and column. Scaling by the original
    # size keeps the thumbnails of an image and of its resized copy aligned.
    scale = side * round(image.size[0] / gray.shape[1])
    fx, fy = scale / image.size[0], scale / image.size[1]
    return cv2.resize(gray, None, fx=fx, fy=fy, interpolation=cv2.INTER_AREA)[:side, :side]


def _decode_thumbnails(
    samples: Sequence[Sample], thumbnails: dict[Sample, bytes]
) -> dict[Sample, MultiboxError]:
    errors, paths = {}, [str(sample.path) for sample in samples]
    if len(paths) >= _MIN_PROCESS_IMAGE_COUNT:
        results = map_in_processes(_make_thumbnail, paths)
    else:
        chunk_size = min(1 + len(paths) // (4 * get_cpu_count()), 64)
        results = map_chunked(_make_thumbnail, paths, chunk_size)
    for sample, result in zip(samples, results, strict=True):
        if isinstance(result, bytes):
            thumbnails[sample] = result
        else:
            errors[sample] = result
    return errors


def _make_thumbnail(path: str) -> bytes | MultiboxError:
    """Return the grayscale thumbnail's pixels, followed by the image's mean R, G and B."""
    try:
        image = read_image(path, min_size=(2 * THUMBNAIL_SIDE, 2 * THUMBNAIL_SIDE))
    except MultiboxError as error:
        return error
    mean_color = bytes(map(round, cv2.mean(image.pixels)[:3]))
    return downscale_to_gray(image, THUMBNAIL_SIDE).tobytes() + mean_color


def _get_file_stamp(path: Path) -> _FileStamp | None:
    try:
        stat = path.stat()
    except OSError:  # decoding reports the cause
        return None
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _read_stored(path: Path) -> _StoredThumbnails:
    try:
        return msgspec.msgpack.decode(path.read_bytes(), type=_StoredThumbnails)
    except OSError, msgspec.DecodeError:
        return {}
