"""`multibox.load`."""

from multibox.inference.detector import Detector
from multibox.inference.engines.base import Engine
from multibox.inference.engines.factory import open_engine
from multibox.loading import open_hub_model, resolve_model
from multibox.utils.class_names import Classes
from multibox.utils.errors import MultiboxError
from multibox.utils.options import Model, Precision, SizeOption, parse_size


def load(
    model: Model | None = None,
    *,
    classes: Classes | None = None,
    size: SizeOption | None = None,
    device: str = "auto",
    precision: Precision = "auto",
) -> Detector:
    """Load a model for prediction.

    Args:
        model: A model file, an export, a run directory, `hf:OWNER/NAME` for a detector on the
            Hugging Face Hub, or a network, whose current weights are copied. Defaults to the
            bundled model.
        classes: The prompts of a text-prompted model, such as OWLv2. Other models ignore it: pass
            `classes` to `Detector.predict` to filter their detections.
        size: The input size of a transformers model, as in 640 or 640x480.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. Defaults to a GPU if one is available.
        precision: Defaults to fp16 on a GPU, bf16 on a capable CPU, and fp32 for transformers.
    """
    return Detector(load_engine(model, device, precision, classes, size))


def load_engine(
    model: Model | None,
    device: str,
    precision: Precision,
    classes: Classes | None = None,
    size: SizeOption | None = None,
) -> Engine:
    """Return the engine for `model`. The arguments are those of `load`."""
    if hub_model := open_hub_model(model, None if size is None else parse_size(size)):
        return hub_model.open_engine(device, precision, classes)
    if size is not None:
        raise MultiboxError(
            "--size applies only to transformers models (hf:OWNER/NAME). "
            "A multibox model runs at the size that it was trained with."
        )
    return open_engine(resolve_model(model), device, precision)
