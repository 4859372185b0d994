"""Annotated images, annotated videos and per-detection crops (`--out` and `--crops`)."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager
from functools import cache, partial
from itertools import filterfalse, takewhile
from pathlib import Path

import numpy as np

from multibox.detections import Detections
from multibox.images.drawing import RegionOverlay, draw_detections
from multibox.images.encode import MAX_JPEG_SIDE, encode_image, get_writable_suffix
from multibox.images.video.base import Video
from multibox.inference.previous_outputs import (
    UNKNOWN_SOURCE,
    PreviousCrops,
    compute_source_id,
    get_file_id,
    make_trailer,
    read_source_id,
)
from multibox.inference.sources import Source
from multibox.inference.video import Frame
from multibox.inference.writers import open_incremental_output
from multibox.utils.errors import MultiboxError
from multibox.utils.files import has_output_marker, open_output_file
from multibox.utils.names import (
    PathAllocator,
    iter_numbered_paths,
    sanitize_file_name,
    truncate_file_name,
)
from multibox.utils.parallel import run_in_background

logger = logging.getLogger(__name__)


class AnnotatedOutputWriter:
    """Writes the outputs of each source, which is identified by its index in `sources`.

    Only the previous outputs of the same input file are replaced. A camera or a stream never
    replaces a file, because its previous recording cannot be reproduced.
    """

    def __init__(
        self, sources: Sequence[Source], output_directory: Path | None, crop_directory: Path | None
    ) -> None:
        self._sources = sources
        input_paths = [source.location for source in sources if isinstance(source.location, Path)]
        read_id = partial(read_source_id, input_ids=set(map(get_file_id, input_paths)))
        self._outputs: list[tuple[Path, bytes]] = []  # the path and source id for each source
        self._crop_writer = None
        if output_directory:
            _check_directory(output_directory, "--out", sources)
            self._outputs = _allocate_outputs(sources, output_directory, read_id)
        if crop_directory:
            _check_directory(crop_directory, "--crops", sources)
            self._crop_writer = _CropWriter(sources, crop_directory, read_id)

    def write_image(self, index: int, pixels: np.ndarray, detections: Detections) -> None:
        if self._outputs:
            _write_marked_image(*self._outputs[index], draw_detections(pixels, detections))
        if self._crop_writer:
            self._crop_writer.write_crops(index, pixels, detections)

    @contextmanager
    def open_video(
        self, index: int, video: Video, stride: int
    ) -> Iterator[Callable[[tuple[Frame, list[RegionOverlay]]], None]]:
        """Yield a function that queues a frame and its overlays for a background thread."""

        def write_crops(item: tuple[Frame, list[RegionOverlay]]) -> None:
            frame, _ = item
            if self._crop_writer:
                frame_tag = f"_frame{frame.index:06}"
                self._crop_writer.write_crops(index, frame.pixels, frame.detections, frame_tag)

        if not self._outputs:
            with run_in_background(write_crops) as submit:
                yield submit
            return
        from multibox.images.video.writer import VideoWriter

        def write_frame(item: tuple[Frame, list[RegionOverlay]]) -> None:
            frame, overlays = item
            pixels = frame.pixels
            if frame.detections or overlays:
                pixels = draw_detections(pixels, frame.detections, overlays)
            writer.write(pixels, frame.time)
            write_crops(item)

        def is_complete(_path: Path, error: BaseException | None) -> bool:
            # A live source has no end, so its recording is complete however it was stopped.
            return is_finalized and (video.is_live or error is None)

        is_finalized = has_all_frames = False
        overwrite = has_output_marker if self._sources[index].is_file else False
        path, source_id = self._outputs[index]
        with open_incremental_output(path, overwrite, is_complete) as file:
            writer = VideoWriter(file, video, stride)
            try:
                with run_in_background(write_frame) as submit:
                    yield submit
                has_all_frames = True
            finally:
                writer.close(is_complete=has_all_frames)
                if file.seek(0, os.SEEK_END):
                    file.write(make_trailer(source_id))
                    is_finalized = True


class _CropWriter:
    """Writes the crops of each source, in place of all those from its previous run."""

    def __init__(
        self, sources: Sequence[Source], directory: Path, read_id: Callable[[Path], bytes | None]
    ) -> None:
        self._sources, self._directory = sources, directory
        stems = [truncate_file_name(source.name.stem) for source in sources]
        self._previous = PreviousCrops(directory, stems, read_id)
        self._source_ids = [compute_source_id(source.location, directory) for source in sources]
        paths = [s.name.with_name(f"{stem}.jpg") for s, stem in zip(sources, stems, strict=True)]
        paths = _allocate_paths(
            sources,
            self._source_ids,
            paths,
            lambda path: self._previous.get_source_ids(path.with_suffix("")),
        )
        self._stems = [path.with_suffix("") for path in paths]

    def write_crops(
        self, index: int, pixels: np.ndarray, detections: Detections, frame_tag: str = ""
    ) -> None:
        source_id, stem = self._source_ids[index], self._stems[index]
        # Not before the source is read, so that a failed run keeps the previous crops.
        if self._sources[index].is_file:
            self._previous.remove_crops(source_id, stem)
        crops = detections.crops(pixels)
        for rank, (detection, crop) in enumerate(zip(detections, crops, strict=True), 1):
            track_tag = "" if detection.id is None else f"_id{detection.id}"
            suffix = ".jpg" if max(crop.shape) <= MAX_JPEG_SIDE else ".png"
            name = f"{stem}{frame_tag}_{rank}{track_tag}{suffix}"
            paths = iter_numbered_paths(self._directory / sanitize_file_name(detection.name) / name)
            _write_marked_image(next(filterfalse(os.path.lexists, paths)), source_id, crop)


def _allocate_outputs(
    sources: Sequence[Source], directory: Path, read_id: Callable[[Path], bytes | None]
) -> list[tuple[Path, bytes]]:
    """Return the path of each source's annotated image or video, and its source id."""
    source_ids = [compute_source_id(source.location, directory) for source in sources]
    suffixes = (".mp4" if s.is_video else get_writable_suffix(s.name.suffix) for s in sources)
    requested = [directory / s.name.with_suffix(x) for s, x in zip(sources, suffixes, strict=True)]
    paths = _allocate_paths(
        sources, source_ids, requested, lambda p: {read_id(p)} if os.path.lexists(p) else set()
    )
    if renamed := [(s, p) for s, p, r in zip(sources, paths, requested, strict=True) if p != r]:
        message = "Outputs numbered because their names are taken: %d, such as %s for %s."
        logger.info(message, len(renamed), renamed[0][1], renamed[0][0].location)
    return list(zip(paths, source_ids, strict=True))


def _allocate_paths(
    sources: Sequence[Source],
    source_ids: Sequence[bytes],
    requested_paths: Sequence[Path],
    get_owners: Callable[[Path], Set[bytes | None]],
) -> list[Path]:
    """Return the path that each source had in an earlier run, or else a free numbered one.

    `get_owners` returns the source ids of the files that use a path, and None for other files.
    """
    get_owners = cache(get_owners)
    previous_paths = defaultdict(list)
    for requested in dict.fromkeys(requested_paths):
        for path in takewhile(get_owners, iter_numbered_paths(requested)):
            for owner in get_owners(path):
                previous_paths[requested, owner].append(path)

    def is_usable(replaceable_ids: Set[bytes], path: Path) -> bool:
        return get_owners(path) <= replaceable_ids

    allocator, paths = PathAllocator(), []
    for source, source_id, requested in zip(sources, source_ids, requested_paths, strict=True):
        replaceable = {source_id, UNKNOWN_SOURCE} if source.is_file else set()
        own_paths = previous_paths[requested, source_id] if source.is_file else []
        start = own_paths.pop(0) if own_paths else requested
        paths.append(allocator.allocate(start, partial(is_usable, replaceable)))
    return paths


def _check_directory(directory: Path, option: str, sources: Sequence[Source]) -> None:
    if not directory.exists():
        return
    if not directory.is_dir():
        raise MultiboxError(f"{directory}: {option} must be a directory, but this is a file.")
    input_directories = {  # the ancestors of each source, up to the root of its search
        parent
        for source in sources
        if source.is_discovered and isinstance(source.location, Path)
        for parent in source.location.parents[: len(source.name.parts)]
    }
    if get_file_id(directory) in map(get_file_id, input_directories):
        raise MultiboxError(
            f"{directory}: {option} is also an input directory, where the outputs would be "
            "mistaken for input images. Choose another directory."
        )


def _write_marked_image(path: Path, source_id: bytes, pixels: np.ndarray) -> None:
    encoded = encode_image(pixels, path.suffix)
    # No fsync: the output can be regenerated.
    with open_output_file(path, overwrite=has_output_marker, sync=False) as file:
        file.writelines([encoded, make_trailer(source_id)])
