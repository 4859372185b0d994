"""The input images of `label`: still images and video frames, identified by their content."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from multibox.data.naming import make_fuzzy_key
from multibox.images.decode import is_tiff_file, read_image
from multibox.images.encode import encode_image
from multibox.images.video.sampling import (
    compute_signature,
    drop_near_duplicates,
    is_near_duplicate,
    sample_frames,
)
from multibox.inference.predictor import capture_error
from multibox.inference.sources import Source, find_sources
from multibox.utils.errors import MultiboxError
from multibox.utils.files import compute_sha256, has_output_marker
from multibox.utils.names import truncate_file_name
from multibox.utils.parallel import map_chunked
from multibox.utils.paths import StrPath, format_path

logger = logging.getLogger(__name__)

THUMBNAIL_SHAPE = (8, 8, 3)
_MAX_THUMBNAIL_DIFFERENCE = 4  # levels out of 255 that re-encoding may change a pixel by


class InputImage(NamedTuple):
    path: Path
    source: str  # the value of `JournalEntry.source`
    sha256: str = ""
    thumbnail: bytes = b""
    file_name: str = ""  # the value of `JournalEntry.file_name`, if it is in the output directory


def find_inputs(
    names: StrPath | Sequence[StrPath], out: Path
) -> tuple[list[Source], list[MultiboxError]]:
    """Return the distinct image and video files of `names`, and an error for each other name."""
    sources, errors = find_sources([names] if isinstance(names, str | PathLike) else names, [out])
    files: dict[Path, Source] = {}
    skipped_count = 0
    for source in sources:
        if not isinstance(path := source.location, Path):
            errors.append(MultiboxError(f"{path}: save a stream or camera as a video file first."))
        elif source.is_discovered and has_output_marker(path):
            skipped_count += 1
        else:
            files.setdefault(path.resolve(), source)
    if skipped_count:
        logger.info("Skipped files annotated by `predict`: %d.", skipped_count)
    return list(files.values()), errors


def extract_images(
    sources: Sequence[Source], interval: float, frame_directory: Path, errors: list[MultiboxError]
) -> Iterator[InputImage]:
    """Yield the still images of `sources`, and a video frame for every `interval` seconds.

    Frames are saved under `frame_directory`. A video that fails is appended to `errors`, and
    contributes the frames before the failure.
    """
    for index, source in enumerate(sources):
        path, name = Path(str(source.location)), format_path(source.name.as_posix())
        if not source.is_video:
            yield InputImage(path, name)
            continue
        try:
            for frame_path in _save_frames(path, interval, frame_directory / str(index)):
                yield InputImage(frame_path, name)
        except MultiboxError as error:
            errors.append(error)


def hash_images(images: Iterable[InputImage], errors: list[MultiboxError]) -> list[InputImage]:
    """Return `images` with their `sha256`. An unreadable one is appended to `errors` instead."""
    return _collect_results(map_chunked(_add_hash, images), errors)


def add_thumbnails(images: Iterable[InputImage], errors: list[MultiboxError]) -> list[InputImage]:
    """Return `images` with their `thumbnail`. A corrupt one is appended to `errors` instead."""
    results = map_chunked(lambda image: capture_error(_add_thumbnail, image), images)
    return _collect_results(results, errors)


class DuplicateIndex:
    """Finds the known image of which another is a copy.

    A copy has the same bytes under any name, or the same name and nearly the same pixels, as
    after a metadata edit or a conversion. Similar pixels alone are not enough, because distinct
    images from a fixed camera have those too.
    """

    def __init__(self, images: Iterable[InputImage]) -> None:
        self._by_hash: dict[str, InputImage] = {}
        self._by_name: dict[str, list[InputImage]] = defaultdict(list)
        for image in images:
            self.add_image(image)

    def add_image(self, image: InputImage) -> None:
        self._by_hash.setdefault(image.sha256, image)
        for key in {make_fuzzy_key(Path(name).stem) for name in (image.path, image.source)}:
            self._by_name[key].append(image)

    def find_identical(self, image: InputImage) -> InputImage | None:
        return self._by_hash.get(image.sha256)

    def find_original(self, image: InputImage) -> InputImage | None:
        """Return the known image of which `image`, which must have a thumbnail, is a copy."""
        candidates = self._by_name.get(make_fuzzy_key(image.path.stem), ())
        originals = (other for other in candidates if _is_reencoding(image, other))
        return self.find_identical(image) or next(originals, None)


def _save_frames(path: Path, interval: float, directory: Path) -> Iterator[Path]:
    from multibox.images.video.reader import open_video

    directory.mkdir(parents=True)
    logger.info("Extracting frames from %s.", path)
    with closing(open_video(path)) as video:
        # The pages of a TIFF have no timestamps.
        frames = sample_frames(video.read_frames(), 0 if is_tiff_file(path) else interval)
        for index, pixels in drop_near_duplicates(frames):
            frame_path = directory / f"{truncate_file_name(path.stem)}-{index:06}.jpg"
            frame_path.write_bytes(encode_image(pixels, ".jpg"))
            yield frame_path


def _collect_results(
    results: list[InputImage | MultiboxError], errors: list[MultiboxError]
) -> list[InputImage]:
    errors += [result for result in results if isinstance(result, MultiboxError)]
    return [result for result in results if isinstance(result, InputImage)]


def _add_hash(image: InputImage) -> InputImage | MultiboxError:
    try:
        return image._replace(sha256=compute_sha256(image.path).hex())
    except OSError as error:
        return MultiboxError(f"{image.path}: cannot be read ({error.strerror}).")


def _add_thumbnail(image: InputImage) -> InputImage:
    pixels = read_image(image.path, min_size=(256, 256)).pixels
    thumbnail = cv2.resize(pixels, THUMBNAIL_SHAPE[:2], interpolation=cv2.INTER_AREA)
    return image._replace(thumbnail=thumbnail.tobytes())


def _is_reencoding(image: InputImage, other: InputImage) -> bool:
    if len(other.thumbnail) != len(image.thumbnail):
        return False
    first, second = (np.frombuffer(item.thumbnail, np.uint8) for item in (image, other))
    if cv2.absdiff(first, second).max() > _MAX_THUMBNAIL_DIFFERENCE:
        return False
    try:
        pixels, other_pixels = read_image(image.path).pixels, read_image(other.path).pixels
    except MultiboxError:  # `other` was deleted, so only its thumbnail can be compared
        return True
    return is_near_duplicate(compute_signature(pixels), compute_signature(other_pixels))
