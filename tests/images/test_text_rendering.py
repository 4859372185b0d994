import shutil
import sys

import numpy as np
import pytest
from PIL import ImageFont

from multibox import MultiboxError
from multibox.images import text_rendering
from multibox.images.text_rendering import _find_font, _has_glyph, render_text


def clear_caches():
    for function in vars(text_rendering).values():
        if hasattr(function, "cache_clear"):
            function.cache_clear()


@pytest.fixture(autouse=True)
def isolated_caches(monkeypatch):
    monkeypatch.delenv("MULTIBOX_FONT", raising=False)
    clear_caches()
    yield
    clear_caches()


def hide_fonts(monkeypatch):
    """Simulate a machine that has neither the `fonts` extra nor system fonts."""
    monkeypatch.setattr(text_rendering, "_list_installed_fonts", lambda _: [])
    clear_caches()


@pytest.mark.parametrize(
    "letters",
    ["éệ", "жщ", "λω", "犬猫", "ねこ", "개말", "كب", "אש", "कख", "กข", "কখ", "கச", "ძღ", "🐕🐈"],
)
def test_every_script_is_rendered_with_distinct_glyphs(letters):
    first, second, missing = (render_text(text, 32) for text in (*letters, "?"))
    assert 5 < first.shape[1] < 40  # one glyph, not an escape sequence
    assert _find_font(letters[0]) is not None  # and not a transliteration
    assert not np.array_equal(first, second)
    assert not np.array_equal(first, missing)


@pytest.mark.parametrize("has_fribidi", [True, False])
def test_arabic_is_joined_and_right_to_left(monkeypatch, has_fribidi):
    if not has_fribidi:
        monkeypatch.setattr(ImageFont.core, "HAVE_RAQM", False)
    assert render_text("ببب", 32).shape[1] < 0.7 * 3 * render_text("ب", 32).shape[1]
    latin, alef = render_text("é", 32), render_text("ا", 32)
    assert np.array_equal(render_text("كلبé", 32)[:, : latin.shape[1]], latin)
    assert np.array_equal(render_text("اب", 32)[:, -alef.shape[1] + 1 :] > 127, alef[:, 1:] > 127)


@pytest.mark.parametrize(("text", "expected"), [("e\u0301", "é"), ("a\n\udcff", "a\\n\\udcff")])
def test_text_is_normalized_and_escaped(text, expected):
    assert np.array_equal(render_text(text, 20), render_text(expected, 20))


def test_text_is_transliterated_if_no_font_has_it(monkeypatch):
    hide_fonts(monkeypatch)
    assert np.array_equal(render_text("кошка", 20), render_text("koshka", 20))
    assert np.array_equal(render_text("猫", 20), render_text("Mao", 20))


def test_custom_font_is_loaded_from_a_non_ascii_path(tmp_path, monkeypatch):
    expected = render_text("กข", 20)
    monkeypatch.setenv("MULTIBOX_FONT", str(shutil.copy(_find_font("ก"), tmp_path / "ü猫.ttf")))
    hide_fonts(monkeypatch)
    assert np.array_equal(render_text("กข", 20), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="sets Linux's font directory")
def test_system_font_is_found_without_the_extra(tmp_path, monkeypatch):
    expected = render_text("กข", 20)
    (tmp_path / "fonts").mkdir()
    shutil.copy(_find_font("ก"), tmp_path / "fonts" / "NotoSansThai-Regular.ttf")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setattr(text_rendering, "_FONT_PACKAGES", ())
    clear_caches()
    assert np.array_equal(render_text("กข", 20), expected)


def test_damaged_custom_font_is_reported(tmp_path, monkeypatch):
    (path := tmp_path / "damaged.ttf").write_text("not a font")
    monkeypatch.setenv("MULTIBOX_FONT", str(path))
    with pytest.raises(MultiboxError, match=r"damaged\.ttf is not a readable font"):
        render_text("é", 20)


def test_missing_combining_mark_is_detected():
    assert _has_glyph(_find_font("é"), "\u0301")
    assert not _has_glyph(_find_font("é"), "\u0f72")
