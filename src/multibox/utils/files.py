"""Safe file output, overwrite protection, directory locks and JSON files.

All output follows these rules:

- Writes are atomic, so a failure leaves the previous file intact.
- An existing file is replaced only if the `overwrite` argument allows it.
- Symlinks, pipes and devices are written through, not replaced.
- Incomplete output that is worth keeping has `.partial` in its name.
"""

import json
import os
import re
import shutil
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from hashlib import file_digest
from pathlib import Path
from time import sleep
from typing import BinaryIO
from uuid import uuid4

import msgspec

from multibox.utils.errors import MultiboxError
from multibox.utils.names import iter_numbered_names

# Whether an existing file may be replaced. Use True only inside a directory that multibox owns,
# such as a run or the cache. For a path that the user chose, use False, or a predicate that
# recognizes a previous output of the same kind by its content.
Overwrite = bool | Callable[[Path], bool]

# Appended to annotated images and videos. It is an empty box in MP4, and image decoders ignore it.
OUTPUT_MARKER = b"\0\0\0\x10freemultibox"

_MAX_HEADER_BYTES = 32 << 10
_MAX_JSON_BYTES = 256 << 20  # larger than any JSON output, so a larger file need not be parsed
_TEMPORARY_PREFIX = ".partial-"
# Windows cannot replace a file while a virus scanner or a viewer has it open.
_RETRY_DELAYS_SECONDS = (0.05, 0.2, 0.5, 1.0)


def has_output_marker(path: Path) -> bool:
    """Return whether `path` ends with `OUTPUT_MARKER`. Pipes and devices are not opened."""
    if path.is_file():
        with suppress(OSError), path.open("rb", buffering=0) as file:
            file.seek(-len(OUTPUT_MARKER), os.SEEK_END)
            return file.read() == OUTPUT_MARKER
    return False


def make_header_matcher(pattern: bytes) -> Callable[[Path], bool]:
    """Build an `overwrite` predicate for files that start with the regular expression `pattern`."""

    def has_header(path: Path) -> bool:
        with path.open("rb") as file:
            return re.match(pattern, file.read(_MAX_HEADER_BYTES), re.DOTALL) is not None

    return has_header


def make_json_matcher(*keys: str) -> Callable[[Path], bool]:
    """Build an `overwrite` predicate for files that contain a JSON object with all of `keys`."""

    def has_keys(path: Path) -> bool:
        try:
            content = path.stat().st_size <= _MAX_JSON_BYTES and json.loads(path.read_bytes())
        except ValueError, RecursionError:
            return False
        return isinstance(content, dict) and content.keys() >= set(keys)

    return has_keys


def check_output_file(path: Path, overwrite: Overwrite = False) -> None:
    """Raise if `open_output_file` would reject `path`. Call this before expensive work."""
    if path.is_dir():
        raise MultiboxError(f"{path}: is a directory. Specify a file name.")
    if overwrite is True or not path.is_file() or not path.stat().st_size or _is_stream(path):
        return
    if overwrite is False:
        raise MultiboxError(f"{path}: already exists. Choose another name, or remove it.")
    if not overwrite(path):
        raise MultiboxError(f"{path}: exists, and is not an earlier result. Choose another name.")


@contextmanager
def open_output_file(
    path: Path, overwrite: Overwrite = False, *, keep_partial: bool = False, sync: bool = True
) -> Iterator[BinaryIO]:
    """Open a temporary file that atomically replaces `path` if the block succeeds.

    Args:
        path: The destination. Missing parent directories are created.
        overwrite: Whether an existing, non-empty file may be replaced.
        keep_partial: Write to `name.partial.suffix`, and keep that file if the block fails.
            Its path is the `name` attribute of the yielded file.
        sync: Call fsync before the rename, so that a power failure cannot lose both versions.
    """
    check_output_file(path, overwrite)
    if _is_stream(path):
        with _wrap_io_errors(path), path.open("ab") as stream:
            yield stream
        return
    target = path.resolve() if path.is_symlink() else path
    target.parent.mkdir(parents=True, exist_ok=True)
    with _wrap_io_errors(path):
        file = _open_partial(target) if keep_partial else _make_temp_path(target.parent).open("xb")
        temp_path = Path(file.name)
        try:
            with file:
                with suppress(OSError):  # preserve the permissions of an existing file
                    shutil.copymode(target, temp_path)
                yield file
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
            check_output_file(path, overwrite)  # another process may have created it by now
            _replace_with_retries(temp_path, target)
        except BaseException:
            with suppress(FileNotFoundError):
                if not (keep_partial and temp_path.stat().st_size):
                    temp_path.unlink()
            raise


def write_file(path: Path, content: bytes, overwrite: Overwrite = False) -> None:
    with open_output_file(path, overwrite) as file:
        file.write(content)


def check_output_directory(path: Path) -> None:
    """Raise if `stage_output_directory` would reject `path`. Call this before expensive work."""
    if path.exists() and not (
        path.is_dir() and all(entry.name.startswith(_TEMPORARY_PREFIX) for entry in path.iterdir())
    ):
        raise MultiboxError(f"{path}: exists already, and is not an empty directory.")


@contextmanager
def stage_output_directory(path: Path) -> Iterator[Path]:
    """Yield a staging directory whose entries move into the new or empty `path` on success."""
    check_output_directory(path)
    staging_directory = _make_temp_path(path)
    staging_directory.mkdir(parents=True)
    try:
        yield staging_directory
        check_output_directory(path)
        for entry in list(staging_directory.iterdir()):
            entry.rename(path / entry.name)
        for stale_directory in path.glob(f"{_TEMPORARY_PREFIX}*"):  # left by a killed process
            shutil.rmtree(stale_directory, ignore_errors=True)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


@contextmanager
def lock_directory(directory: Path, command: str, lock_name: str = ".lock") -> Iterator[None]:
    """Create `directory` and lock it exclusively, or raise if another process holds the lock.

    The operating system releases the lock if the process is killed.

    Args:
        directory: The directory to lock.
        command: The multibox command that takes this lock, for the error message.
        lock_name: The path of the lock file, relative to `directory`.
    """
    from filelock import FileLock, Timeout

    lock_path = directory / lock_name
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(lock_path).acquire(blocking=False)
    except Timeout as error:
        raise MultiboxError(f"{directory} is in use by another `multibox {command}`.") from error
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):
                lock_path.unlink()


def compute_sha256(path: Path) -> bytes:
    with path.open("rb", buffering=0) as file:
        return file_digest(file, "sha256").digest()


def parse_json[T](content: bytes | str, schema: type[T], source: object) -> T:
    """Parse `content` as `schema`, accepting quoted numbers. Errors start with `source`."""
    try:
        return msgspec.json.decode(content, type=schema, strict=False)
    except msgspec.ValidationError as error:
        raise MultiboxError(f"{source}: {error}.") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise MultiboxError(f"{source}: broken JSON, or not in UTF-8 ({error}).") from error
    except RecursionError as error:
        raise MultiboxError(f"{source}: nested deeper than Python's stack allows.") from error


def read_json[T](path: Path, schema: type[T]) -> T:
    return parse_json(path.read_bytes().removeprefix(BOM_UTF8), schema, path)


def write_json(path: Path, value: object, overwrite: Overwrite) -> None:
    """Write `value`, which may contain dataclasses and paths, as indented JSON."""
    text = json.dumps(msgspec.to_builtins(value, enc_hook=str), indent=2)
    write_file(path, f"{text}\n".encode(), overwrite)


def _is_stream(path: Path) -> bool:
    """Return whether `path` is a device, a pipe, or an alias of stdout such as /dev/stdout."""
    if not path.is_file():
        return path.exists()
    with suppress(OSError):
        return os.path.samestat(path.stat(), os.fstat(1))
    return False


def _make_temp_path(directory: Path) -> Path:
    return directory / f"{_TEMPORARY_PREFIX}{uuid4().hex[:8]}"


def _open_partial(target: Path) -> BinaryIO:
    """Create a new partial file. An existing one may be in use, or hold an interrupted result."""
    infixes = iter_numbered_names(".partial")
    while True:
        with suppress(FileExistsError):
            return target.with_name(target.stem + next(infixes) + target.suffix).open("xb")


def _replace_with_retries(source: Path, target: Path) -> None:
    for delay in _RETRY_DELAYS_SECONDS:
        with suppress(PermissionError):
            source.replace(target)
            return
        sleep(delay)
    source.replace(target)


@contextmanager
def _wrap_io_errors(path: Path) -> Iterator[None]:
    """Attach `path` to errors that name no file (such as ENOSPC) or only the temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or _TEMPORARY_PREFIX in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
