"""Video locations and the reader interface. This module does not import PyAV."""

import re
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Protocol

import numpy as np

from multibox.utils.errors import MultiboxError

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".f4v", ".mov", ".qt", ".3gp", ".3g2", ".mkv", ".webm", ".ogv", ".avi", ".flv"}
    | {".mpg", ".mpeg", ".vob", ".ts", ".mts", ".m2ts", ".wmv", ".asf", ".mxf", ".dv", ".dav"}
    | {".h264", ".264", ".h265", ".265", ".hevc", ".m2v", ".mjpeg", ".mjpg", ".y4m"}  # raw streams
)
SCHEMES = ("rtsp", "rtsps", "http", "https", "rtmp", "rtmps")
DEFAULT_FRAME_RATE = Fraction(30)  # for a source that reports none

# `pathlib` collapses `//` to `/`. A single letter before the colon is a Windows drive.
_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+):/+", re.IGNORECASE)
_SECRET_FIELD = re.compile(
    r"((?:pass|pw|loginpas|token|key|secret|auth|sig|credential)[\w-]*=)[^&]*", re.IGNORECASE
)


@dataclass(frozen=True)
class StreamUrl:
    """The URL of a stream. `str` and `repr` omit user names, passwords and tokens."""

    url: str = field(repr=False)

    def __post_init__(self) -> None:
        if self.scheme not in SCHEMES or not self.url.startswith("://", len(self.scheme)):
            prefixes = ", ".join(f"{scheme}://" for scheme in SCHEMES)
            raise MultiboxError(f"{self}: a URL must be a string that starts with {prefixes}.")

    @property
    def scheme(self) -> str:
        return self.url.partition(":")[0].lower()

    def __str__(self) -> str:
        # Split at the last `@`, because passwords often contain an unescaped `@`, `/` or `#`.
        user_info, _, remainder = self.url.partition(":")[2].lstrip("/").rpartition("@")
        if _SECRET_FIELD.search(user_info):  # the `@` may be inside a secret: redact both sides
            return f"{self.scheme}://***"
        return f"{self.scheme}://" + _SECRET_FIELD.sub(r"\1***", remainder)


Location = Path | StreamUrl | int  # a file, a stream, or a camera index


def is_url(text: str) -> bool:
    return _SCHEME.match(text) is not None


def format_location(location: Location) -> str:
    """Format `location` for messages and records, without credentials."""
    return f"camera {location}" if isinstance(location, int) else str(location)


class TruncatedVideoError(MultiboxError):
    """A video failed after at least one frame was read."""


@dataclass(frozen=True)
class DecodedFrame:
    index: int  # from 0, including skipped frames
    time: float  # seconds since the first frame
    # Returns (H, W, 3) upright RGB uint8. Color conversion is deferred, so that it runs on the
    # worker thread, and not at all for dropped frames.
    get_pixels: Callable[[], np.ndarray]


class Video(Protocol):
    """An open file, stream or camera, which can be read once."""

    name: str  # for messages and records
    is_live: bool
    frame_count: int | None  # None if unknown

    def read_frames(self, stride: int = 1) -> Generator[DecodedFrame]:
        """Yield the frames whose index is a multiple of `stride`."""

    def close(self) -> None: ...
