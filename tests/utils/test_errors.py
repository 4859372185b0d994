import pytest

from multibox.utils.errors import summarize_error


@pytest.mark.parametrize(
    ("error", "expected"),
    [(OSError("\nNo device.\nDetails."), "No device"), (MemoryError(), "MemoryError")],
)
def test_summarize_error(error, expected):
    assert summarize_error(error) == expected
