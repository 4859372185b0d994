"""torchvision's COCO detectors, which can be named wherever a model path is accepted."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from multibox.models.metadata import read_metadata, read_verified_bytes
from multibox.utils.errors import MultiboxError
from multibox.utils.files import compute_sha256
from multibox.utils.paths import get_cache_directory

logger = logging.getLogger(__name__)

TORCHVISION_WEIGHTS = {
    "ssd300-coco": "SSD300_VGG16_Weights.COCO_V1",
    "ssdlite320-coco": "SSDLite320_MobileNet_V3_Large_Weights.COCO_V1",
}
_LICENSE = (
    "torchvision's weights (BSD-3-Clause), trained on COCO from a backbone trained on ImageNet"
)


def fetch_torchvision_model(name: str) -> Path:
    """Return the cached model file. Creating it needs PyTorch and, possibly, a download."""
    path = get_cache_directory() / "models" / f"{name}.safetensors"
    if not _has_valid_checksum(path):
        from multibox.importing.conversion import convert_checkpoint
        from multibox.models.onnx_graph import save_with_graph

        network = convert_checkpoint(_fetch_checkpoint(name), classes="coco")
        network.card = replace(network.card, terms=(_LICENSE,))
        save_with_graph(network, path, overwrite=True)
    return path


def _has_valid_checksum(path: Path) -> bool:
    with suppress(FileNotFoundError, MultiboxError):
        read_verified_bytes(path)
        return "checksum" in read_metadata(path)
    return False


def _fetch_checkpoint(name: str) -> Path:
    """Return the checkpoint in torchvision's cache, downloading it if it is missing or corrupt."""
    from http.client import HTTPException

    from torch import hub
    from torchvision.models import get_weight

    url = get_weight(TORCHVISION_WEIGHTS[name]).url
    path = Path(hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    hash_prefix = path.stem.rpartition("-")[2]  # the file name ends with a prefix of its SHA-256
    if path.is_file():
        if compute_sha256(path).hex().startswith(hash_prefix):
            return path
        logger.warning("%s is corrupt and will be replaced.", path)
    logger.info("Downloading %s from %s", name, url)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        hub.download_url_to_file(url, str(path), hash_prefix=hash_prefix)
    except (OSError, RuntimeError, HTTPException) as error:
        raise MultiboxError(
            f"Could not download {name} ({error}). Save {url} as {path}, and try again."
        ) from error
    return path
