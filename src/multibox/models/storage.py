"""Reading and writing networks as `.safetensors` files."""

from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import load, save
from torch import Tensor

from multibox.models.config import CHECKSUM_PLACEHOLDER, ModelCard
from multibox.models.metadata import (
    embed_checksum,
    get_export_format,
    read_metadata,
    read_verified_bytes,
)
from multibox.models.network import Network
from multibox.models.registry import build_uninitialized_network
from multibox.utils.errors import MultiboxError
from multibox.utils.files import Overwrite, write_file


def save_tensors(
    tensors: Mapping[str, Tensor],
    metadata: dict[str, str],
    path: Path,
    overwrite: Overwrite = False,
) -> None:
    """Write `tensors` and `metadata` atomically, with a checksum."""
    cpu_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    content = save(cpu_tensors, metadata | {"checksum": CHECKSUM_PLACEHOLDER})
    write_file(path, embed_checksum(content), overwrite)


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return a file's verified tensors and metadata. The file does not stay open or mapped."""
    metadata = read_metadata(path)
    return load(read_verified_bytes(path)), metadata


def save_network(network: Network, path: Path, overwrite: Overwrite = False) -> None:
    """Save the weights and card only, which is fast. Use `save_with_graph` for a final model."""
    save_tensors(network.state_dict(), network.card.to_metadata(), path, overwrite)


def read_network(path: Path) -> Network:
    """Read a network from a `.safetensors` file, on the CPU in float32 and `eval` mode."""
    if get_export_format(path):
        raise MultiboxError(f"{path}: the file is an export. Use the .safetensors model instead.")
    tensors, metadata = load_tensors(path)
    network = build_uninitialized_network(ModelCard.from_metadata(metadata, path))
    try:
        network.load_state_dict(tensors)
    except RuntimeError as error:
        raise MultiboxError(f"{path}: the weights do not match {network.card.arch}.") from error
    return network.eval()
