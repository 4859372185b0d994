"""Multi-page TIFF files and animated images, read as videos."""

from collections.abc import Generator
from contextlib import closing
from pathlib import Path

from multibox.images.bit_depth import DeepPixels
from multibox.images.decode import count_pages, read_pages
from multibox.images.video.base import DEFAULT_FRAME_RATE, DecodedFrame, TruncatedVideoError
from multibox.utils.errors import MultiboxError


class PageSequence:
    """Yields each page as a frame. Pages without a duration have the default frame rate."""

    is_live = False

    def __init__(self, path: Path, deep_pixels: DeepPixels) -> None:
        self.name = str(path)
        self.frame_count: int | None = count_pages(path)
        self._path, self._deep_pixels = path, deep_pixels

    def read_frames(self, stride: int = 1) -> Generator[DecodedFrame]:
        index = 0
        try:
            with closing(read_pages(self._path, stride, self._deep_pixels)) as pages:
                for pixels, time in pages:
                    seconds = float(index / DEFAULT_FRAME_RATE) if time is None else time
                    yield DecodedFrame(index, seconds, pixels.view)
                    index += stride
        except MultiboxError as error:
            if not index:
                raise
            raise TruncatedVideoError(f"{error} Pages read: {index // stride}.") from error

    def close(self) -> None:
        pass  # `read_frames` owns the file
