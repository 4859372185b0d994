import errno
import os
import threading
from pathlib import Path

import pytest

from multibox import MultiboxError
from multibox.utils import files
from multibox.utils.files import (
    has_output_marker,
    lock_directory,
    make_header_matcher,
    make_json_matcher,
    open_output_file,
    stage_output_directory,
    write_file,
)

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs symlinks, pipes and permissions")

MATCH_JSON = make_json_matcher("metric", "map")
MATCH_HEADER = make_header_matcher(rb"image,label\r\n")


@pytest.fixture
def existing_file(tmp_path):
    (tmp_path / "a.txt").write_text("old")
    return tmp_path / "a.txt"


def read_directory(directory):
    return {path.name: path.read_text() for path in directory.iterdir()}


def write_then_fail(path, content, **options):
    with open_output_file(path, overwrite=True, **options) as file:
        file.write(content)
        raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("content", "keep_partial", "partial_files"),
    [(b"half", False, {}), (b"", True, {}), (b"half", True, {"a.partial.txt": "half"})],
)
def test_failed_write_names_the_path_and_keeps_the_old_file(
    existing_file, content, keep_partial, partial_files
):
    with pytest.raises(OSError, match=r"No space left.*a\.txt"):
        write_then_fail(existing_file, content, keep_partial=keep_partial)
    assert read_directory(existing_file.parent) == {"a.txt": "old"} | partial_files


def test_concurrent_writers_use_separate_partial_files(existing_file):
    with open_output_file(existing_file, overwrite=True, keep_partial=True) as first:
        with open_output_file(existing_file, overwrite=True, keep_partial=True) as second:
            first.write(b"first")
            second.write(b"the second")
            assert Path(second.name).name == "a.partial-2.txt"
        assert existing_file.read_text() == "the second"
    assert read_directory(existing_file.parent) == {"a.txt": "first"}


def test_file_created_during_the_write_is_not_replaced(tmp_path):
    with pytest.raises(MultiboxError, match="already exists"), open_output_file(tmp_path / "a"):
        (tmp_path / "a").write_text("user data")
    assert read_directory(tmp_path) == {"a": "user data"}


@pytest.mark.parametrize(
    ("overwrite", "content"),
    [
        (MATCH_JSON, b'{"metric": "mine"}'),
        (MATCH_JSON, b'{"metric": 1, "map": 1} and'),
        (MATCH_JSON, b"[1]"),
        (MATCH_HEADER, b"image,label,comment\r\n"),
        (MATCH_HEADER, b"title\r\nimage,label\r\n"),
        (has_output_marker, b"short"),
        (has_output_marker, b"\0\0\0\x10freemultibox, then edited"),
    ],
)
def test_file_that_only_resembles_an_output_is_not_replaced(existing_file, overwrite, content):
    existing_file.write_bytes(content)
    with pytest.raises(MultiboxError, match="not an earlier result"):
        write_file(existing_file, b"new", overwrite)
    assert existing_file.read_bytes() == content


@pytest.mark.parametrize(
    ("overwrite", "content"),
    [
        (MATCH_JSON, b'{"metric": "voc", "map": 0.5, "images": 1}'),
        (MATCH_HEADER, b"image,label\r\na.jpg,dog\r\n"),
        (has_output_marker, b"pixels\0\0\0\x10freemultibox"),  # as version 0.2.0 writes it
        (False, b""),
    ],
)
def test_previous_output_or_empty_file_is_replaced(existing_file, overwrite, content):
    existing_file.write_bytes(content)
    write_file(existing_file, b"new", overwrite)
    assert existing_file.read_bytes() == b"new"


@posix_only
def test_symlink_and_permissions_are_preserved(existing_file, tmp_path):
    existing_file.chmod(0o600)
    (tmp_path / "link").symlink_to(existing_file)
    write_file(tmp_path / "link", b"new", overwrite=True)
    assert (tmp_path / "link").is_symlink()
    assert (existing_file.read_text(), existing_file.stat().st_mode & 0o777) == ("new", 0o600)


@posix_only
def test_pipe_is_written_through(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=write_file, args=(pipe, b"new"))
    writer.start()
    assert pipe.read_bytes() == b"new"
    writer.join()
    assert pipe.is_fifo()


def test_replace_is_retried_after_permission_errors(existing_file, monkeypatch):
    replace, errors = Path.replace, [PermissionError(), PermissionError()]

    def fail_then_replace(*paths):
        if errors:
            raise errors.pop()
        return replace(*paths)

    monkeypatch.setattr(Path, "replace", fail_then_replace)
    monkeypatch.setattr(files, "sleep", lambda _: None)
    write_file(existing_file, b"new", overwrite=True)
    assert read_directory(existing_file.parent) == {"a.txt": "new"}


def test_stale_staging_directory_is_removed(tmp_path):
    (abandoned := stage_output_directory(tmp_path)).__enter__().joinpath("half").touch()
    with stage_output_directory(tmp_path) as staging_directory:
        (staging_directory / "a.txt").write_text("complete")
    assert read_directory(tmp_path) == {"a.txt": "complete"}
    del abandoned


def test_directory_lock_is_exclusive_until_released(tmp_path):
    directory = tmp_path / "run"
    for _ in range(2):
        with (
            lock_directory(directory, "train"),
            pytest.raises(MultiboxError, match="run is in use by another `multibox train`"),
            lock_directory(directory, "train"),
        ):
            pytest.fail("The lock was acquired twice.")
