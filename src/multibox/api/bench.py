"""`multibox.bench`: latency and throughput of a model on this machine."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from multibox.utils.errors import MultiboxError
from multibox.utils.options import Model, Precision
from multibox.utils.paths import StrPath
from multibox.utils.system import measure_median_seconds

if TYPE_CHECKING:
    from multibox.inference.detector import Detector

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Timing:
    """The speed of a model at one precision."""

    device: str
    precision: str
    network_ms: float  # time per image in the network only
    latency_ms: float  # time for one image, from file to detections
    pictures_per_second: float  # throughput on all cores, from files to detections


def bench(
    model: Model | None = None,
    *,
    pictures: StrPath | None = None,
    device: str = "auto",
    precision: Precision = "auto",
    seconds: float = 1.0,
) -> list[Timing]:
    """Benchmark a model at each precision that the device supports.

    Args:
        model: A model file, an export, a run directory, `hf:OWNER/NAME`, or an architecture from
            `multibox models`, which gets random weights. Defaults to `bundled`.
        pictures: An image or a directory to use as input. Defaults to a synthetic 640x480 JPEG.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. Defaults to a GPU if one is available.
        precision: Benchmark only this precision.
        seconds: The approximate duration of each measurement.
    """
    from multibox.api.load import load, load_engine
    from multibox.images.encode import encode_image
    from multibox.images.inputs import generate_test_image
    from multibox.inference.engines.compiled_graph import get_cpu_precisions
    from multibox.inference.sources import find_images

    model, precisions = _build_if_architecture(model), [precision]
    if precision == "auto":
        engine = load_engine(model, device, precision)
        precisions = ["fp32", "bf16", "fp16"]
        if engine.device == "cpu":  # LiteRT and NCNN run only in fp32, even if the CPU has bf16
            precisions = ["fp32"] if engine.precision == "fp32" else get_cpu_precisions()
    with TemporaryDirectory() as directory:
        if pictures is None:
            pictures = Path(directory, "synthetic.jpg")
            pictures.write_bytes(encode_image(generate_test_image((640, 480)), ".jpg"))
        paths = find_images(pictures)
        detectors = (load(model, device=device, precision=name) for name in precisions)
        return [_measure_speed(detector, paths, seconds) for detector in detectors]


def _build_if_architecture(model: Model | None) -> Model | None:
    """Return an untrained network if `model` names an architecture and no model, else `model`."""
    from multibox.loading import resolve_model_path
    from multibox.models.registry import list_architectures

    if not isinstance(model, str) or model not in list_architectures():
        return model
    with suppress(MultiboxError):
        return resolve_model_path(model)
    from multibox.api.networks import build
    from multibox.importing.labels import VOC_CLASSES

    logger.info("Timing %s with random weights and %d classes.", model, len(VOC_CLASSES))
    return build(model, VOC_CLASSES).eval()


def _measure_speed(detector: Detector, paths: list[Path], seconds: float) -> Timing:
    from multibox.inference.predictor import preprocess_image

    engine, inputs = detector.engine, cycle(paths)
    pixels = preprocess_image(paths[0], detector.card).pixels[None].copy()
    network_time = measure_median_seconds(lambda: engine.run(pixels), seconds)
    latency = measure_median_seconds(lambda: detector.predict(next(inputs)), seconds)
    count = max(2 * engine.workers * engine.batch_size, round(seconds / 3 / latency))
    list_time = measure_median_seconds(lambda: detector.predict([*islice(inputs, count)]), seconds)
    precision = f"int8 + {engine.precision}" if detector.card.int8 else engine.precision
    return Timing(engine.device, precision, 1e3 * network_time, 1e3 * latency, count / list_time)
