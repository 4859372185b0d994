"""Replacement of the card in a `.safetensors` file, without PyTorch and for any tensor type.

The file is an 8-byte header length, a JSON header, and the tensor data. The header's offsets are
relative to the data, so the data is copied unchanged.
"""

import json
from pathlib import Path

from multibox.models.config import ModelCard
from multibox.models.metadata import embed_checksum, read_verified_bytes
from multibox.utils.files import Overwrite, write_file

_LENGTH_BYTES = 8  # also the alignment of the tensor data


def copy_with_card(source: Path, path: Path, card: ModelCard, overwrite: Overwrite) -> None:
    """Write the weights and graph of the model `source` to `path`, with `card`."""
    header_bytes, tensor_data = _split_file(read_verified_bytes(source))
    header = json.loads(header_bytes)
    header["__metadata__"] |= card.to_metadata()
    header_bytes = json.dumps(header, separators=(",", ":")).encode()
    header_bytes += b" " * (-len(header_bytes) % _LENGTH_BYTES)
    content = len(header_bytes).to_bytes(_LENGTH_BYTES, "little") + header_bytes + tensor_data
    write_file(path, embed_checksum(content), overwrite)


def have_same_weights(path: Path, other_path: Path) -> bool:
    return _split_file(path.read_bytes())[1] == _split_file(other_path.read_bytes())[1]


def _split_file(content: bytes) -> tuple[bytes, bytes]:
    """Return the header and the tensor data."""
    header_end = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
    return content[_LENGTH_BYTES:header_end], content[header_end:]
