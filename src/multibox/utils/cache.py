"""Size limits for the directories of the disk cache."""

from collections.abc import Iterable
from pathlib import Path


def evict_cache_files(paths: Iterable[Path], max_bytes: int) -> None:
    """Delete the least recently modified of `paths` that exceed `max_bytes` in total."""
    entries = [(path.stat(), path) for path in paths]
    total_bytes = 0
    for stat, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        total_bytes += stat.st_size
        if total_bytes > max_bytes:
            path.unlink(missing_ok=True)
