"""Single-line text rendering with Pillow, with font fallback for any script.

ASCII text uses Pillow's built-in font, which is identical on every machine. Other characters use
the first font that has them: `MULTIBOX_FONT`, the `fonts` extra, then common system fonts.
"""

import os
import re
import unicodedata
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from threading import Lock

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from multibox.utils.errors import MultiboxError
from multibox.utils.terminal import escape_control_characters

_DEFAULT_FONT = ""  # Pillow's built-in font
_FONT_PACKAGES = ("manimgx_fonts", "manimgx_fonts_cjk")
# Pillow looks these up in the platform's font directories.
_SYSTEM_FONTS = (
    *("NotoSans-Regular.ttf", "NotoSansCJK-Regular.ttc", "DejaVuSans.ttf"),  # Linux
    "Arial Unicode.ttf",  # macOS
    *("segoeui.ttf", "msyh.ttc", "malgun.ttf", "Nirmala", "LeelawUI.ttf"),  # Windows
)
_FONT_WEIGHT = 600  # semi-bold, for variable fonts
_FONT_SIZE = 0.7  # relative to the line height, which leaves space for stacked diacritics
_BASELINE = 0.78  # relative to the line height
_ZERO_WIDTH_JOINERS = "\u200c\u200d"
_UNASSIGNED_CHARACTER = "\U0010fffd"
_font_lock = Lock()  # FreeType faces are not thread-safe


@lru_cache(maxsize=1024)
def render_text(text: str, height: int) -> np.ndarray:
    """Render `text` as a (height, width) uint8 alpha mask. The result is cached: do not modify."""
    text = unicodedata.normalize("NFC", escape_control_characters(text))
    with _font_lock:
        masks = [_render_run(run, font_file, height) for font_file, run in _split_by_font(text)]
    if _is_right_to_left(text):
        masks.reverse()
    return np.hstack([np.zeros((height, 0), np.uint8), *masks])


def _split_by_font(text: str) -> list[tuple[str, str]]:
    """Split `text` into (font file, run) pairs, since Pillow has no font fallback."""
    if text.isascii():
        return [(_DEFAULT_FONT, text)]
    runs: list[tuple[str, str]] = []
    for character in text:
        if unicodedata.name(character, "").startswith("VARIATION"):  # selects a color emoji
            continue
        previous_file = runs[-1][0] if runs else None
        if previous_file is not None and _continues_run(previous_file, character):
            font_file = previous_file
        elif (match := _find_font(character)) is not None:
            font_file = match
        else:
            font_file, character = _DEFAULT_FONT, _transliterate(character)
        runs.append((font_file, (runs.pop()[1] if font_file == previous_file else "") + character))
    return runs


def _continues_run(font_file: str, character: str) -> bool:
    """Keep spaces, digits and combining marks in the font of the preceding letter, if possible."""
    return character in _ZERO_WIDTH_JOINERS or (
        not character.isalpha() and _has_glyph(font_file, character)
    )


@cache
def _find_font(character: str) -> str | None:
    """Return the preferred font file that has a glyph for `character`, if there is one."""
    script = unicodedata.name(character, "?").split()[0].title()
    candidates = [*_list_installed_fonts(script), _DEFAULT_FONT]
    if custom_font := os.environ.get("MULTIBOX_FONT"):
        if _load_basic_font(custom_font) is None:
            raise MultiboxError(f"MULTIBOX_FONT={custom_font} is not a readable font file.")
        candidates.insert(0, custom_font)
    return next((file for file in candidates if _has_glyph(file, character)), None)


@cache
def _list_installed_fonts(script: str) -> list[str]:
    """List the fonts of the `fonts` extra, then the system fonts, in order of preference."""
    specs = filter(None, map(find_spec, _FONT_PACKAGES))
    directories = [Path(path) for spec in specs for path in spec.submodule_search_locations or ()]
    paths = [path for directory in directories for path in sorted(directory.glob("*.tt[fc]"))]
    # Noto fonts are named after their script. Trying that one first avoids opening the others.
    paths.sort(key=lambda path: (script not in path.name, "Italic" in path.name, len(path.name)))
    return [*map(str, paths), f"NotoSans{script}-Regular.ttf", *_SYSTEM_FONTS]


@cache
def _has_glyph(font_file: str, character: str) -> bool:
    """Compare `character` with the placeholder that the font draws for any missing glyph."""
    if (font := _load_basic_font(font_file)) is None:
        return False
    mask, placeholder = font.getmask(character), font.getmask(_UNASSIGNED_CHARACTER)
    return (mask.size, bytes(mask)) != (placeholder.size, bytes(placeholder))


@cache
def _load_basic_font(font_file: str) -> ImageFont.FreeTypeFont | None:
    """Load a font without shaping, which would draw a missing lone mark as a dotted circle."""
    if font_file == _DEFAULT_FONT:
        return _load_font(font_file, 24)
    try:
        return ImageFont.truetype(font_file, 24, layout_engine=ImageFont.Layout.BASIC)
    except OSError:  # not installed, or damaged
        return None


@lru_cache(maxsize=64)
def _load_font(font_file: str, size: int) -> ImageFont.FreeTypeFont:
    if font_file == _DEFAULT_FONT:
        font = ImageFont.load_default(size)
        assert isinstance(font, ImageFont.FreeTypeFont)
        return font
    font = ImageFont.truetype(font_file, size)
    try:
        axes = font.get_variation_axes()
    except OSError:  # not a variable font
        return font
    font.set_variation_by_axes(
        [_FONT_WEIGHT if axis["name"] == b"Weight" else axis["default"] or 0 for axis in axes]
    )
    return font


def _transliterate(character: str) -> str:
    """Convert `character` to ASCII, or else to an escape, which still keeps names distinct."""
    from anyascii import anyascii

    is_modifier = unicodedata.category(character) in ("Mn", "Cf")
    return anyascii(character) or ("" if is_modifier else ascii(character)[1:-1])


def _render_run(text: str, font_file: str, height: int) -> np.ndarray:
    font = _load_font(font_file, round(height * _FONT_SIZE))
    if font.layout_engine == ImageFont.Layout.BASIC and _is_right_to_left(text):
        # Pillow shapes and reorders right-to-left text only if the system has FriBiDi.
        from arabic_reshaper import reshape

        text = re.sub(r"[\dA-Za-z]+", lambda match: match[0][::-1], reshape(text)[::-1])
    mask = Image.new("L", (max(1, round(font.getlength(text))), height))
    stroke_width = height / 64 if font_file == _DEFAULT_FONT else 0  # it has no bold weight
    origin = (0, round(height * _BASELINE))
    ImageDraw.Draw(mask).text(origin, text, 255, font, "ls", stroke_width=stroke_width)
    return np.asarray(mask)


def _is_right_to_left(text: str) -> bool:
    """Return whether the first strongly directional character of `text` is right-to-left."""
    directions = map(unicodedata.bidirectional, text)
    return next((code for code in directions if code in ("L", "R", "AL")), "L") != "L"
