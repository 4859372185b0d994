"""`multibox.import_checkpoint`."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from multibox.models.config import ModelCard
from multibox.models.metadata import check_model_suffix
from multibox.utils.files import check_output_file
from multibox.utils.paths import StrPath

logger = logging.getLogger(__name__)


def import_checkpoint(
    checkpoint: StrPath,
    *,
    out: StrPath,
    classes: StrPath | Sequence[str] | None = None,
    size: int | None = None,
    priors: Literal["voc", "coco"] | None = None,
) -> ModelCard:
    """Convert another project's checkpoint to a multibox model. No code in the file is run.

    Args:
        checkpoint: A file from torchvision, amdegroot, lufficc, sgrvinod, Jittor, RFBNet,
            RefineDet.PyTorch or M2Det.
        out: The `.safetensors` file to write. It must not exist yet.
        classes: `voc`, `coco` or a file of class names. Python also accepts a list of names.
            Defaults to the dataset with the same class count, or else to numbered classes.
        size: The input size for RefineDet and M2Det: 320 or 512. Defaults to the size in the
            file name, or else 320.
        priors: The dataset whose prior sizes the checkpoint was trained with. Defaults to the
            one with this class count. Required for other counts if the project has both.
    """
    output_path = Path(out)
    check_model_suffix(output_path)
    check_output_file(output_path)

    from multibox.importing.conversion import convert_checkpoint
    from multibox.models.onnx_graph import save_with_graph

    network = convert_checkpoint(Path(checkpoint), classes, size, priors)
    save_with_graph(network, output_path)
    if assumptions := network.card.notes.get("assumed"):
        logger.warning("Assumed settings that the checkpoint does not record: %s.", assumptions)
    return network.card
