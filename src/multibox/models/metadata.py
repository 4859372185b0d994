"""Metadata and checksums of model files, readable without PyTorch or an inference runtime.

- `.safetensors` stores the metadata in its header, and `.onnx` in `metadata_props`.
- `.tflite` ends with a zip archive, which is LiteRT's convention for attaching files to a model.
- `.param` (NCNN) ends with one `# key value` line per entry, after the last layer that NCNN reads.

The checksum does not depend on the format. A file is serialized with `CHECKSUM_PLACEHOLDER` in its
metadata, and the CRC-32 of all other bytes then overwrites the dashes, so no offsets change.
"""

import json
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO
from pathlib import Path

from safetensors import SafetensorError, safe_open

from multibox.models.config import CHECKSUM_PLACEHOLDER, ModelCard
from multibox.utils.errors import MultiboxError

BUNDLED_MODEL_PATH = Path(__file__).parents[1] / "bundled" / "nano.safetensors"
BUNDLED_MODELS = {"bundled": BUNDLED_MODEL_PATH, "pico": BUNDLED_MODEL_PATH.with_stem("pico")}
EXPORT_FORMATS = {".onnx": "ONNX", ".tflite": "LiteRT", ".param": "NCNN"}

_CRC_PREFIX, _UNSET_CRC = CHECKSUM_PLACEHOLDER[:-8].encode(), CHECKSUM_PLACEHOLDER[-8:].encode()
_LITERT_CARD_FILE = "card.json"
_METADATA_PROPS, _KEY, _VALUE = 14, 1, 2  # field numbers in onnx.proto
_VARINT, _LENGTH_DELIMITED = 0, 2  # the only protobuf wire types that these messages use


def read_card(path: Path) -> ModelCard:
    """Read the card of a `.safetensors` model or an export."""
    return ModelCard.from_metadata(read_metadata(path), path)


def read_metadata(path: Path) -> dict[str, str]:
    if export_format := get_export_format(path):
        return _EXPORT_PARSERS[export_format](path.read_bytes(), path)
    try:
        with safe_open(path, "numpy") as file:
            return file.metadata() or {}
    except SafetensorError as error:
        raise MultiboxError(
            f"{path}: not a multibox model, or truncated ({error}). "
            "Convert another project's checkpoint with `multibox import` first."
        ) from error


def get_export_format(path: Path) -> str | None:
    """Return the export format for the suffix of `path`, or `None` if it is not an export."""
    return EXPORT_FORMATS.get(path.suffix.lower())


def get_ncnn_weights_path(param_path: Path) -> Path:
    return param_path.with_suffix(".bin")


def check_model_suffix(path: Path) -> None:
    if path.suffix != ".safetensors":
        raise MultiboxError(f"{path}: a model's file name must end in .safetensors.")


def encode_graph_metadata(graph: bytes) -> dict[str, str]:
    """Return the metadata entry in which a `.safetensors` file stores its weightless ONNX graph."""
    return {"graph": b64encode(zlib.compress(graph)).decode()}


def decode_graph_metadata(metadata: dict[str, str]) -> bytes | None:
    return zlib.decompress(b64decode(metadata["graph"])) if "graph" in metadata else None


def embed_checksum(content: bytes, sidecar: bytes = b"") -> bytes:
    """Fill in the checksum of `content`. It also covers `sidecar`, such as NCNN's `.bin` file."""
    head, _, tail = _split_at_crc(content)
    return b"".join([head, _compute_crc(head, tail, sidecar), tail])


def verify_checksum(path: Path, content: bytes, sidecar: bytes = b"") -> None:
    """Raise `MultiboxError` if `content` has a checksum that does not match."""
    if _CRC_PREFIX not in content:
        return
    head, stored_crc, tail = _split_at_crc(content)
    if stored_crc not in (_UNSET_CRC, _compute_crc(head, tail, sidecar)):
        raise MultiboxError(
            f"{path}: the file is corrupt (checksum mismatch). Copy or create it again. "
            "If you edited it on purpose, remove `checksum` from its metadata."
        )


def read_verified_bytes(path: Path) -> bytes:
    verify_checksum(path, content := path.read_bytes())
    return content


def _split_at_crc(content: bytes) -> tuple[memoryview, memoryview, memoryview]:
    """Return views of the bytes before the CRC, the CRC, and the bytes after it."""
    start = content.index(_CRC_PREFIX) + len(_CRC_PREFIX)
    view, end = memoryview(content), start + len(_UNSET_CRC)
    return view[:start], view[start:end], view[end:]


def _compute_crc(head: memoryview, tail: memoryview, sidecar: bytes) -> bytes:
    return b"%08x" % zlib.crc32(sidecar, zlib.crc32(tail, zlib.crc32(head)))


def append_litert_metadata(model: bytes, metadata: dict[str, str]) -> bytes:
    """Append a zip archive with the card as a file and the other entries as its comment."""
    from zipfile import ZipFile, ZipInfo

    entries = dict(metadata)
    with ZipFile(buffer := BytesIO(model), "a") as archive:
        archive.writestr(ZipInfo(_LITERT_CARD_FILE), entries.pop("multibox"))
        # The zip format has no CRC for the comment, so `embed_checksum` can edit it.
        archive.comment = json.dumps(entries).encode()
    return buffer.getvalue()


def parse_litert_metadata(content: bytes, path: Path) -> dict[str, str]:
    from zipfile import BadZipFile, ZipFile

    metadata = {}
    with suppress(BadZipFile, KeyError, ValueError), ZipFile(BytesIO(content)) as archive:
        card = archive.read(_LITERT_CARD_FILE).decode()
        metadata = json.loads(archive.comment) | {"multibox": card}
    return _require_card(metadata, path)


def append_ncnn_metadata(param: bytes, metadata: dict[str, str]) -> bytes:
    return param + "".join(f"# {key} {value}\n" for key, value in metadata.items()).encode()


def parse_ncnn_metadata(content: bytes, path: Path) -> dict[str, str]:
    entries = [line[2:].partition(b" ") for line in content.splitlines() if line.startswith(b"# ")]
    metadata = {key.decode("latin-1"): value.decode(errors="replace") for key, _, value in entries}
    return _require_card(metadata, path)


def parse_onnx_metadata(content: bytes, path: Path) -> dict[str, str]:
    """Read `metadata_props` from a serialized ONNX model without parsing its graph.

    The base install has no `onnx` package. OpenVINO exposes the metadata only after it has parsed
    the whole model, which would slow down every load from the compiled-graph cache.
    """
    try:
        fields = _iter_protobuf_fields(memoryview(content))
        entries = [dict(_iter_protobuf_fields(data)) for n, data in fields if n == _METADATA_PROPS]
        metadata = {
            str(entry.get(_KEY, b""), "utf-8"): str(entry.get(_VALUE, b""), "utf-8")
            for entry in entries
        }
    except ValueError as error:
        raise MultiboxError(f"{path}: not an ONNX model, or corrupt, or truncated.") from error
    return _require_card(metadata, path)


def _iter_protobuf_fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yield the field number and payload of each string or nested message."""
    while message:
        tag, message = _read_varint(message)
        value, message = _read_varint(message)
        number, wire_type = divmod(tag, 8)
        if wire_type == _LENGTH_DELIMITED and value <= len(message):
            yield number, message[:value]
            message = message[value:]
        elif wire_type != _VARINT or not number:
            raise ValueError("invalid protobuf field")


def _read_varint(message: memoryview) -> tuple[int, memoryview]:
    """Return the varint at the start of `message` and the remaining bytes."""
    value = 0
    for index, byte in enumerate(message[:10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, message[index + 1 :]
    raise ValueError("invalid protobuf varint")


def _require_card(metadata: dict[str, str], path: Path) -> dict[str, str]:
    if "multibox" not in metadata:
        raise MultiboxError(f"{path}: not written by `multibox export`, or truncated.")
    return metadata


_EXPORT_PARSERS = {
    "ONNX": parse_onnx_metadata,
    "LiteRT": parse_litert_metadata,
    "NCNN": parse_ncnn_metadata,
}
