"""`multibox.predict`: detection on files and streams, with results written to disk."""

from collections.abc import Callable, Sequence
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any

from multibox.inference import Regions
from multibox.utils.errors import MultiboxError
from multibox.utils.options import Model, Precision, SizeOption
from multibox.utils.paths import StrPath

if TYPE_CHECKING:
    from multibox.inference.counting import Event
    from multibox.inference.pipeline import Result, Summary

# The bundled model processes this many images on a CPU in the time it takes to start PyTorch.
MAX_IMAGES_FOR_CPU = 200

_NO_SOURCE_MESSAGE = "No source given. Pass an image, directory, video, stream URL or camera index."
_ORDER_HINT = " Put it before --classes or --blur, which consume all following arguments."


def predict(
    source: StrPath | int | Sequence[StrPath | int],
    *,
    model: Model | None = None,
    out: StrPath | None = None,
    json: StrPath | None = None,
    csv: StrPath | None = None,
    crops: StrPath | None = None,
    score: float | None = None,
    iou: float | None = None,
    agnostic_nms: bool | None = None,
    max_detections: int | None = None,
    classes: Sequence[str] | None = None,
    stride: int = 1,
    track: bool = False,
    line: Regions | None = None,
    zone: Regions | None = None,
    events: StrPath | None = None,
    blur: Sequence[str] | None = None,
    show: bool = False,
    tile: bool | int = False,
    tile_size: int | None = None,
    size: SizeOption | None = None,
    device: str = "auto",
    precision: Precision = "auto",
    on_result: "Callable[[Result], None] | None" = None,
    on_event: "Callable[[Event], None] | None" = None,
) -> "Summary":
    """Detect objects in images, videos and streams. Unreadable files are reported and skipped.

    Args:
        source: Images, directories, globs, videos, stream URLs or camera indices.
        model: A model file, an export, a run directory, `hf:OWNER/NAME`, or the faster bundled
            model `pico`. Defaults to `bundled`.
        out: The directory for annotated images and videos.
        json: A JSON Lines file with one record per image or frame; `-` is standard output.
        csv: A CSV file with one row per detection; `-` is standard output.
        crops: The directory for a crop of each detection, with one subdirectory per class.
        score: One score threshold for all classes. Defaults to the model's thresholds.
        iou: The IoU threshold for NMS; 1 disables NMS. Defaults to the model's.
        agnostic_nms: Apply NMS across classes, for one label per object. Defaults to the model's
            setting.
        max_detections: The maximum number of detections per image. Defaults to the model's.
        classes: Detect only these classes. For a text-prompted model, these are the prompts.
        stride: Process every Nth video frame.
        track: Assign a track id to each object in a video, and count the distinct objects.
        line: Count crossings of the line `[NAME=]X0,Y0,X1,Y1`, in pixels. Repeatable. For a line
            drawn from left to right, `in` is upward. Implies `track`.
        zone: Count entries and exits of the polygon `[NAME=]X,Y,X,Y,X,Y...`, and their dwell
            time. Repeatable. Implies `track`.
        events: A JSON Lines file for line and zone events; `-` is standard output.
        blur: Blur these classes in annotated images, videos, crops and the window.
        show: Display the annotated images and frames in a window. Q or Esc stops.
        tile: Use tiled inference to find small objects in large images.
        tile_size: The minimum tile width in pixels. Implies `tile`.
        size: The input size of a transformers model, as in 640 or 640x480.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. Defaults to a GPU if one is available.
        precision: Defaults to fp16 on a GPU, bf16 on a capable CPU, and fp32 for transformers.
        on_result: Called in order with the `Result` of each image or frame, which has the fields
            `image`, `found`, `frame` and `time`.
        on_event: Called with each line or zone `Event`.
    """
    from multibox.api.load import load_engine
    from multibox.images.inputs import is_single_image
    from multibox.inference.pipeline import Outputs, Pipeline, run_pipeline
    from multibox.inference.predictor import Predictor
    from multibox.inference.sources import find_sources
    from multibox.inference.video import VideoOptions

    out, json, csv, crops, events = (
        None if path is None else Path(path) for path in (out, json, csv, crops, events)
    )
    tile = tile if tile_size is None else tile_size
    options = VideoOptions(stride, track, line, zone, blur or ())
    files = {"--json": json, "--csv": csv, "--events": events}
    for (option, path), (other_option, other_path) in combinations(files.items(), 2):
        if path and other_path and path.resolve() == other_path.resolve():
            raise MultiboxError(f"{path}: {option} and {other_option} must be different files.")
    if (events or on_event) and not options.has_regions:
        raise MultiboxError("--events requires --line or --zone.")

    names: Any = [source] if isinstance(source, int) or is_single_image(source) else source
    sources, errors = find_sources(names, [directory for directory in (out, crops) if directory])
    if not sources:
        message = _NO_SOURCE_MESSAGE + (_ORDER_HINT if classes or blur else "")
        raise MultiboxError("\n".join(map(str, errors)) or message)
    has_video = any(source.is_video for source in sources)
    if options.is_tracking and not has_video:
        option = "--track" if track else "--zone" if line is None else "--line"
        raise MultiboxError(f"{option} requires a video source, but only images were given.")
    if blur and not (out or crops or show):
        raise MultiboxError("--blur requires --out, --crops or --show. Inputs are never modified.")
    writer = None
    if out or crops:
        from multibox.inference.annotated_output import AnnotatedOutputWriter

        writer = AnnotatedOutputWriter(sources, out, crops)

    is_small_job = len(sources) <= MAX_IMAGES_FOR_CPU and not has_video and not tile
    if is_small_job and (model, device, precision) == (None, "auto", "auto"):
        device = "cpu"
    engine = load_engine(model, device, precision, [*(classes or ()), *(blur or ())], size)
    predictor = Predictor.from_options(
        engine, score, iou, max_detections, classes, tile, agnostic_nms
    )
    options.get_blur_labels(predictor)  # an unknown class fails before any output is opened
    pipeline = Pipeline(predictor, sources, writer, options, show)
    return run_pipeline(pipeline, errors, Outputs(json, csv, events, on_result, on_event))
