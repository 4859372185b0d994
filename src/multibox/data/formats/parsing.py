"""Parsers for text, XML, JSON and YAML, with resource limits and errors that name the file."""

import re
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from io import BytesIO, FileIO
from math import isfinite
from os import PathLike, fstat
from typing import Any
from xml.etree import ElementTree

import msgspec
import yaml

from multibox.utils.errors import MultiboxError
from multibox.utils.files import parse_json

YAML_SUFFIXES = (".yaml", ".yml")
MAX_SIDECAR_BYTES = 16 << 20  # the labels of one image, or a class list
MAX_MANIFEST_BYTES = 2 << 30  # the labels or the image list of a whole split
MAX_YAML_BYTES = 1 << 20

_MAX_DEPTH = 64
_MAX_YAML_ALIASES = 16
_UTF16_BOMS = (BOM_UTF16_LE, BOM_UTF16_BE)
_XML_ERRORS = (ElementTree.ParseError, LookupError, ValueError)
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
_THOUSANDS_COMMA = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_STRING_OR_NON_FINITE = re.compile(rb'("(?:[^"\\]|\\.)*+"?)|NaN|-?Infinity', re.DOTALL)
_UNESCAPED_AMPERSAND = re.compile(rb"&(?!#?\w{1,32};)")


def read_head(file: PathLike[str], byte_count: int = 4096) -> bytes:
    """Return the first bytes of `file` without BOM or leading whitespace, for format detection.

    NUL bytes are removed, so that a UTF-16 file is detected and its reader reports the encoding.
    """
    with FileIO(file) as stream:
        return stream.read(byte_count).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff \t\r\n")


def read_text(file: PathLike[str], max_bytes: int) -> str:
    return _decode_utf8(file, _read_bytes(file, max_bytes))


def read_lines(file: PathLike[str], max_bytes: int = MAX_SIDECAR_BYTES) -> list[str]:
    """Return all lines of `file`, including blank ones so that line numbers are preserved."""
    return read_text(file, max_bytes).replace("\r\n", "\n").replace("\r", "\n").split("\n")


def parse_number(text: str | None, field: str, is_fraction: bool = False) -> float:
    """Parse a finite number with a decimal point or comma, or raise a ValueError naming `field`.

    `1,234` is rejected as ambiguous, unless `is_fraction` rules out a thousands separator.
    """
    if text is None:
        raise ValueError(f"has no {field}")
    try:
        if isfinite(value := float(text)):
            return value
    except ValueError:
        if _THOUSANDS_COMMA.fullmatch(text.strip()) and not is_fraction:
            raise ValueError(
                f"has {text!r} in {field}, whose comma may be a decimal or a thousands separator. "
                "Use a decimal point and no thousands separator"
            ) from None
        if _DECIMAL_COMMA.fullmatch(text.strip()):
            return parse_number(text.replace(",", "."), field)
    raise ValueError(f"has {text[:80]!r} in {field}; expected a number")


def parse_declared_size(width: str | None, height: str | None) -> tuple[float, float]:
    """Parse a declared image size. It is only used for a check, so an invalid one gives (0, 0)."""
    try:
        return parse_number(width, "width"), parse_number(height, "height")
    except ValueError:
        return 0, 0


def read_xml(file: PathLike[str]) -> ElementTree.Element:
    data = _read_xml_bytes(file, MAX_SIDECAR_BYTES)
    try:
        root = ElementTree.fromstring(data)
    except _XML_ERRORS as error:
        raise _make_xml_error(file, data, error) from error
    level = [root]
    for _ in range(_MAX_DEPTH):
        if not (level := [child for parent in level for child in parent if len(child)]):
            return root
    raise _make_depth_error(file)


def stream_xml(file: PathLike[str]) -> Iterator[ElementTree.Element]:
    """Yield the children of the root element. Each is cleared when the next is requested."""
    data, depth = _read_xml_bytes(file, MAX_MANIFEST_BYTES), 0
    try:
        for event, element in ElementTree.iterparse(BytesIO(data), ("start", "end")):
            depth += 1 if event == "start" else -1
            if depth > _MAX_DEPTH:
                raise _make_depth_error(file)
            if depth == 1 and event == "end":
                yield element
                element.clear()
    except _XML_ERRORS as error:
        raise _make_xml_error(file, data, error) from error


def read_json[T](file: PathLike[str], schema: type[T]) -> T:
    data = _read_bytes(file, MAX_MANIFEST_BYTES)
    try:
        return parse_label_json(data, schema, file)
    except MultiboxError:
        _check_is_text(file, data)
        raise


def parse_label_json(data: bytes | str | msgspec.Raw, schema: Any, location: object) -> Any:
    """Parse JSON as `schema`. NaN and Infinity, which Python and pandas write, are read as null."""
    data = data.encode() if isinstance(data, str) else bytes(data)
    try:
        return parse_json(data, schema, location)
    except MultiboxError:
        if b"NaN" not in data and b"Infinity" not in data:
            raise
    data = _STRING_OR_NON_FINITE.sub(lambda match: match[1] or b"null", data)
    return parse_json(data, schema, location)


def read_json_lines(file: PathLike[str]) -> Iterator[tuple[int, str]]:
    """Return the line number and text of each non-blank line."""
    lines = read_lines(file, MAX_MANIFEST_BYTES)
    if (first_line := next(filter(str.strip, lines), None)) is None:
        raise MultiboxError(f"{file}: is empty.")
    if first_line.lstrip().startswith("["):
        raise MultiboxError(f"{file}: is a JSON array; expected one object per line.")
    return ((line_number, line) for line_number, line in enumerate(lines, 1) if line.strip())


def read_yaml[T](file: PathLike[str], schema: type[T]) -> T:
    """Read YAML as `schema`. Scalars such as `no` stay strings unless `schema` requires numbers."""
    text = read_text(file, MAX_YAML_BYTES)
    check_yaml(file, text)
    try:
        return msgspec.convert(
            yaml.load(text, yaml.BaseLoader), schema, strict=False, str_keys=True
        )
    except yaml.YAMLError as error:
        raise _make_yaml_error(file, error) from error
    except msgspec.ValidationError as error:
        raise MultiboxError(f"{file}: {error}.") from error


def check_yaml(file: PathLike[str], text: str) -> None:
    """Raise if `text` has a syntax error, or nesting or aliases that would exhaust a loader."""
    depth = alias_count = 0
    try:
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            alias_count += isinstance(event, yaml.AliasEvent)
            if depth > _MAX_DEPTH:
                raise _make_depth_error(file)
            if alias_count > _MAX_YAML_ALIASES:
                raise MultiboxError(f"{file}: has more than {_MAX_YAML_ALIASES} YAML aliases.")
    except yaml.YAMLError as error:
        raise _make_yaml_error(file, error) from error


def _make_yaml_error(file: PathLike[str], error: yaml.YAMLError) -> MultiboxError:
    detail = " ".join(str(error).split())
    if isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark):
        detail = f"line {mark.line + 1}, column {mark.column + 1}: {error.problem}"
    return MultiboxError(f"{file}: invalid YAML ({detail}).")


def _read_bytes(file: PathLike[str], max_bytes: int) -> bytes:
    with FileIO(file) as stream:
        if fstat(stream.fileno()).st_size > max_bytes:
            raise MultiboxError(f"{file}: exceeds the size limit of {max_bytes >> 20:,} MB.")
        return stream.read().removeprefix(BOM_UTF8)


def _decode_utf8(file: PathLike[str], data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        line_number = data.count(b"\n", 0, error.start) + 1
        detail = "it is UTF-16" if data.startswith(_UTF16_BOMS) else f"see line {line_number}"
        raise MultiboxError(f"{file}: not UTF-8 text ({detail}). Save it as UTF-8.") from error


def _check_is_text(file: PathLike[str], data: bytes) -> None:
    """Raise if `data` is empty or not UTF-8, two causes that parser errors do not reveal."""
    if not _decode_utf8(file, data).strip():
        raise MultiboxError(f"{file}: is empty.")


def _read_xml_bytes(file: PathLike[str], max_bytes: int) -> bytes:
    data = _read_bytes(file, max_bytes)
    if b"<!ENTITY" in data.replace(b"\0", b""):  # removing NUL bytes also covers UTF-16
        raise MultiboxError(f"{file}: declares XML entities, which are not allowed in label files.")
    return data.lstrip()


def _make_xml_error(file: PathLike[str], data: bytes, error: Exception) -> MultiboxError:
    if not data.startswith(_UTF16_BOMS):
        _check_is_text(file, data)
    if match := _UNESCAPED_AMPERSAND.search(data):
        line = data.count(b"\n", 0, match.start()) + 1
        return MultiboxError(f"{file}: invalid XML: line {line} has an unescaped &. Use &amp;.")
    return MultiboxError(f"{file}: invalid XML ({error}).")


def _make_depth_error(file: PathLike[str]) -> MultiboxError:
    return MultiboxError(f"{file}: exceeds the nesting limit of {_MAX_DEPTH} levels.")
