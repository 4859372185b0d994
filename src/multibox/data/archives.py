"""Extraction of zip files into the cache, with limits on their size and entry count."""

import logging
import shutil
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from hashlib import sha256
from io import BufferedReader, FileIO
from pathlib import Path, PureWindowsPath
from tempfile import TemporaryDirectory
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from multibox.utils.errors import MultiboxError, summarize_error
from multibox.utils.names import PathAllocator, sanitize_file_name
from multibox.utils.paths import MAX_DIRECTORY_DEPTH, get_cache_directory

logger = logging.getLogger(__name__)

ARCHIVE_SUFFIX = ".zip"
MAX_ENTRY_COUNT = 500_000
MAX_EXTRACTED_BYTES = 200 << 30
# Images barely compress. Output below the minimum size is accepted at any compression ratio.
MAX_COMPRESSION_RATIO, _MIN_LIMITED_BYTES = 100, 256 << 20

_MAX_ENTRY_TABLE_BYTES = 128 << 20
_ENTRY_SIGNATURE = b"PK\1\2"
_ENCRYPTED_FLAG = 1
_ZIP_ERRORS = (BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError)


class _LimitedReader(BufferedReader):
    """Applies the entry limits before `ZipFile` parses the entry table, which it reads at once."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or size <= _MAX_ENTRY_TABLE_BYTES:
            data = super().read(size)
            if data.count(_ENTRY_SIGNATURE) <= MAX_ENTRY_COUNT:
                return data
        raise MultiboxError(
            f"{self.name}: exceeds the limit of {MAX_ENTRY_COUNT:,} entries, or of "
            f"{_MAX_ENTRY_TABLE_BYTES >> 20} MB for their names. Extract it first."
        )


def is_archive(path: Path) -> bool:
    return path.suffix.lower() == ARCHIVE_SUFFIX and path.is_file()


def extract_archives(paths: Sequence[Path]) -> Path:
    """Return a cached directory with the contents of one zip file, or a subdirectory for each.

    All archives are validated before any file is written.
    """
    allocator, digest = PathAllocator(), sha256()
    names = [allocator.allocate(Path(sanitize_file_name(path.stem))) for path in paths]
    with ExitStack() as stack:
        archives = [stack.enter_context(_open_archive(path)) for path in paths]
        for path, name, archive in zip(paths, names, archives, strict=True):
            _check_entries(path, archive.infolist())
            for entry in archive.infolist():
                digest.update(
                    repr((str(name), entry.filename, entry.CRC, entry.file_size)).encode()
                )

        def extract_all(directory: Path) -> None:
            for path, name, archive in zip(paths, names, archives, strict=True):
                _extract_entries(path, archive, directory / name)

        directory = populate_cache(digest.hexdigest(), extract_all)
    return directory / names[0] if len(paths) == 1 else directory


def get_cache_path(key: str) -> Path:
    """Return the cache location of the dataset content that `key` identifies."""
    return get_cache_directory().absolute() / "datasets" / sha256(key.encode()).hexdigest()[:16]


def populate_cache(key: str, write_content: Callable[[Path], None]) -> Path:
    """Return the cache directory for `key`. If absent, `write_content` fills it atomically."""
    if not (directory := get_cache_path(key)).is_dir():
        directory.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".partial-", dir=directory.parent) as staging:
            write_content(Path(staging))
            try:
                Path(staging).rename(directory)
            except OSError:
                if not directory.is_dir():  # otherwise, another process finished first
                    raise
    return directory


def check_extracted_size(path: Path, byte_count: int) -> None:
    """Raise if `byte_count` is more than the compressed file `path` may expand to."""
    ratio_limit = max(MAX_COMPRESSION_RATIO * path.stat().st_size, _MIN_LIMITED_BYTES)
    if byte_count > min(ratio_limit, MAX_EXTRACTED_BYTES):
        raise MultiboxError(
            f"{path}: expands to {byte_count >> 20:,} MB, which exceeds the limit of "
            f"{MAX_COMPRESSION_RATIO} times its size, or of {MAX_EXTRACTED_BYTES >> 30} GB."
        )


@contextmanager
def _open_archive(path: Path) -> Iterator[ZipFile]:
    with _LimitedReader(FileIO(path)) as stream:
        try:
            try:  # macOS and Linux write UTF-8 names without setting the UTF-8 flag
                archive = ZipFile(stream, metadata_encoding="utf-8")
            except UnicodeDecodeError:
                archive = ZipFile(stream)
        except _ZIP_ERRORS as error:
            raise MultiboxError(
                f"{path}: not a zip file, or truncated ({summarize_error(error)})."
            ) from error
        with archive:
            yield archive


def _split_name(entry: ZipInfo) -> list[str]:
    return [part for part in entry.filename.replace("\\", "/").split("/") if part not in ("", ".")]


def _check_entries(path: Path, entries: list[ZipInfo]) -> None:
    # `ZipFile` never returns more than the declared size of an entry.
    check_extracted_size(path, sum(entry.file_size for entry in entries))
    for entry in entries:
        parts = _split_name(entry)
        has_drive = any(":" in part and PureWindowsPath(part).drive for part in parts)
        if entry.filename.startswith(("/", "\\")) or ".." in parts or has_drive:
            cause = "has a path outside the archive"
        elif len(parts) > MAX_DIRECTORY_DEPTH:
            cause = f"is nested over the limit of {MAX_DIRECTORY_DEPTH} directories"
        elif entry.flag_bits & _ENCRYPTED_FLAG:
            cause = "is encrypted. Extract the archive first"
        elif entry.compress_type not in (ZIP_STORED, ZIP_DEFLATED):  # others need unbounded memory
            cause = "is compressed with a method other than Deflate. Extract the archive first"
        else:
            continue
        raise MultiboxError(f"{path}: the entry {entry.filename[:200]!r} {cause}.")


def _extract_entries(path: Path, archive: ZipFile, directory: Path) -> None:
    """Write each entry as a regular file, so that no link can lead outside `directory`."""
    directory.mkdir()
    byte_count = sum(entry.file_size for entry in archive.infolist())
    if byte_count > shutil.disk_usage(directory).free:
        raise MultiboxError(
            f"{path}: needs {byte_count >> 20:,} MB in {get_cache_directory()}, which has too "
            "little free space. Set MULTIBOX_CACHE to another directory."
        )
    logger.info("Extracting %s into %s.", path, get_cache_directory())
    for entry in archive.infolist():
        if entry.filename.endswith(("/", "\\")) or not (parts := _split_name(entry)):
            continue
        target = directory.joinpath(*parts)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with archive.open(entry) as source, target.open("xb") as output:
                shutil.copyfileobj(source, output)
        except (*_ZIP_ERRORS, OSError) as error:
            cause = getattr(error, "strerror", None) or summarize_error(error)
            raise MultiboxError(f"{path}: cannot extract {entry.filename!r} ({cause}).") from error
