import os

import pytest

from multibox.inference.engines import cache
from multibox.inference.engines.cache import get_or_create_entry


@pytest.fixture(autouse=True)
def use_temporary_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MULTIBOX_CACHE", str(tmp_path))


def test_entry_is_created_once_per_key():
    assert get_or_create_entry(("a",), lambda: b"first") == b"first"
    assert get_or_create_entry(("a",), lambda: b"second") == b"first"
    assert get_or_create_entry(("b",), lambda: b"second") == b"second"


def test_corrupt_entry_is_recreated(tmp_path):
    get_or_create_entry(("a",), lambda: b"first")
    [entry] = tmp_path.rglob("*.cached")
    entry.write_bytes(entry.read_bytes()[:-1])
    assert get_or_create_entry(("a",), lambda: b"second") == b"second"


def test_least_recently_used_entry_is_evicted(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 250)
    for key in "ab":
        get_or_create_entry((key,), lambda: bytes(100))
    for entry in tmp_path.rglob("*.cached"):
        os.utime(entry, (0, 0))
    for key in "ac":
        get_or_create_entry((key,), lambda: bytes(100))
    assert [len(get_or_create_entry((key,), lambda: b"new")) for key in "acb"] == [100, 100, 3]


def test_unwritable_cache_is_not_an_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MULTIBOX_CACHE", str(tmp_path / "file"))
    assert get_or_create_entry(("a",), lambda: b"value") == b"value"
