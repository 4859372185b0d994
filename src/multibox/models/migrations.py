"""Support for models and runs that earlier releases wrote.

The layouts described here are frozen, so this module does not depend on the current ones.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from os import PathLike
from pathlib import Path
from typing import Any

from multibox.utils.dependencies import import_openvino
from multibox.utils.files import read_json
from multibox.utils.paths import split_path

MAX_SAFE_INT8_WEIGHT = 64

_DIGEST_BYTES = 6
# Stored among a card's image hashes if some of them are hashes of paths instead of content.
_PATH_HASH_MARKER = bytes(_DIGEST_BYTES)


@dataclass(frozen=True)
class _V1SplitFile:
    seen: list[tuple[str, int]] | None = None  # relative path and file size of each training image


def migrate_v1_notes(notes: Mapping[str, str]) -> dict[str, Any]:
    """Return the `ModelCard` fields that format version 1 stored in `notes`."""
    notes = dict(notes)
    terms = tuple(notes.pop(key) for key in ("data", "backbone") if key in notes)
    int8 = notes.pop("weights", None) == "int8"
    return {"notes": notes, "terms": terms, "int8": int8}


def read_v1_image_hashes(model: object) -> bytes:
    """Return `ModelCard.seen` for the path of a version 1 run or of a file in it, or else `b""`.

    Version 1 listed the training images by path in the run's `split.json`, not in the card.
    """
    if not isinstance(model, str | PathLike) or not (path := Path(model)).exists():
        return b""
    directory = path if path.is_dir() else path.parent
    if not all((directory / name).is_file() for name in ("model.safetensors", "split.json")):
        return b""
    images = read_json(directory / "split.json", _V1SplitFile).seen or []
    digests = {_hash_path(split_path(name), size) for name, size in images}
    return b"".join(sorted({_PATH_HASH_MARKER, *digests})) if digests else b""


def matches_v1_image_hash(path: Path, digests: Collection[bytes]) -> bool:
    """Return whether `digests` contains a hash of `path` from `read_v1_image_hashes`."""
    if _PATH_HASH_MARKER not in digests:
        return False
    # The hashed paths are relative to the dataset root, which may have moved: try every suffix.
    parts, size = split_path(path.absolute()), path.stat().st_size
    return any(_hash_path(parts[start:], size) in digests for start in range(len(parts)))


def _hash_path(parts: Sequence[str], file_size: int) -> bytes:
    return sha256(f"{'/'.join(parts)}\0{file_size}".encode()).digest()[:_DIGEST_BYTES]


def migrate_int8_graph(graph: Any, has_int8_saturation: Callable[[], bool]) -> None:
    """Convert the INT8 kernels of a version 1 export to float32 if they saturate on this CPU.

    Version 1 quantized weights to 127. Without VNNI, x86 sums pairs of products in 16 bits, which
    2 * 255 * 127 overflows. `graph` is an `openvino.Model`, and is modified in place.
    """
    openvino = import_openvino()
    for node in graph.get_ordered_ops():
        if node.get_type_name() == "Constant" and node.get_element_type() == openvino.Type.i8:
            kernel = node.get_data().astype("float32")
            is_unsafe = kernel.ndim == 4 and abs(kernel).max() > MAX_SAFE_INT8_WEIGHT
            if is_unsafe and has_int8_saturation():
                node.output(0).replace(openvino.opset13.constant(kernel).output(0))


def migrate_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Move `variant.backbone` of a run's settings.json (format versions 1 and 2) to `backbone`."""
    variant = dict(settings.get("variant") or {})
    if "backbone" not in variant:
        return settings
    backbone = variant.pop("backbone")
    return settings | {"backbone": backbone, "variant": variant}


def has_reading_options(settings: Mapping[str, Any]) -> bool:
    """Return whether a run's settings record its `Reading`, which format version 1 did not."""
    return "reading" in settings
