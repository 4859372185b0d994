"""An LRU disk cache for traced and compiled graphs. It is safe to delete at any time."""

import logging
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import numpy as np

from multibox.utils.cache import evict_cache_files
from multibox.utils.files import open_output_file
from multibox.utils.paths import get_cache_directory

logger = logging.getLogger(__name__)

MAX_BYTES = 2 * 2**30
_SUFFIX = ".cached"


def get_or_create_entry(key: tuple[str, ...], create: Callable[[], bytes]) -> bytes | memoryview:
    """Return the cached value of `key`. On a miss, call `create` and store its result if possible.

    Writes are atomic, so no lock is needed: at worst, two processes create the same entry.
    """
    path = get_cache_directory() / "engines" / (sha256(repr(key).encode()).hexdigest() + _SUFFIX)
    with suppress(OSError), path.open("rb", buffering=0) as file:
        # NumPy allocates huge pages, which halves the read time of a large entry.
        checksum, content = file.read(4), np.fromfile(file, np.uint8).data
        if content and checksum == _compute_checksum(content):
            with suppress(OSError):
                path.touch()
            return content
    logger.debug("Cache miss: creating %s.", path)
    value = create()
    with suppress(OSError):
        with open_output_file(path, overwrite=True) as entry:
            entry.writelines([_compute_checksum(value), value])
        evict_cache_files(path.parent.glob(f"*{_SUFFIX}"), MAX_BYTES)
    return value


def hash_source_files(paths: Iterable[Path]) -> str:
    """Return a digest of the files, to invalidate entries when the code that made them changes."""
    return sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()


def _compute_checksum(content: bytes | memoryview) -> bytes:
    return zlib.crc32(content).to_bytes(4)
