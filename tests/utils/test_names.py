from pathlib import Path

import pytest

from multibox.utils.names import PathAllocator, replace_unsafe_characters, sanitize_file_name


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("café 1", "café 1"),
        ("../a\\b", "_._a_b"),
        ("a:b?\n", "a_b__"),
        ("end.", "end_"),
        ("", "_"),
        ("NUL.txt", "_NUL.txt"),
        ("猫" * 100, "猫" * 66),
    ],
)
def test_sanitize_file_name(text, expected):
    assert sanitize_file_name(text) == expected


def test_replace_unsafe_characters_keeps_characters_that_only_windows_reserves():
    assert replace_unsafe_characters(" 12:30\u2028.") == "_12:30_."


def test_allocator_skips_allocated_reserved_and_unusable_paths_ignoring_case():
    allocator = PathAllocator(reserved=[Path("A-2.jpg")])
    names = [
        allocator.allocate(Path(name), lambda path: path.stem != "a-3").name
        for name in ("a.jpg", "a.jpg", "b.jpg", "B.JPG")
    ]
    assert names == ["a.jpg", "a-4.jpg", "b.jpg", "B-2.JPG"]
