"""Batched, multithreaded prediction: an engine combined with the options of one call."""

import logging
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from math import ceil, prod
from os import PathLike, fspath
from typing import NamedTuple, Self

import numpy as np

from multibox.boxes.ops import Size, clip_boxes
from multibox.detections import Detections, select_labels
from multibox.images.decode import DecodedImage
from multibox.images.inputs import load_image, wrap_memory_errors
from multibox.images.transforms import get_min_decode_size, pad_image, resize_image
from multibox.images.video.base import Location, Video
from multibox.inference.engines.base import Engine, SparseEngine
from multibox.inference.input_layout import (
    InputLayout,
    get_decode_size,
    get_fixed_layout,
    list_candidate_layouts,
)
from multibox.inference.postprocess import (
    filter_detections,
    override_nms_config,
    postprocess_batch,
    restrict_classes,
    suppress_across_classes,
)
from multibox.inference.scale_selection import MIN_EVIDENCE_SCORE, select_scale
from multibox.inference.tiling import (
    Tile,
    generate_tiles,
    get_max_object_length,
    get_min_tile_size,
    merge_tile_detections,
)
from multibox.models.config import ModelCard, Suppression
from multibox.utils.class_names import find_classes
from multibox.utils.errors import MultiboxError
from multibox.utils.parallel import batched, map_ordered, map_streaming, split_guided

logger = logging.getLogger(__name__)

MAX_SERIAL_IMAGES = 3  # up to this count, the calling thread is faster than a thread pool


class NetworkInput(NamedTuple):
    pixels: np.ndarray  # (H, W, 3) RGB uint8, including any padding
    size: Size  # of the original image
    resized_size: Size  # of the image within `pixels`


def preprocess_image(source: object, card: ModelCard) -> NetworkInput:
    """Decode `source`, and fit the whole image into one input of `card.size`."""
    with wrap_memory_errors(source):
        image = load_image(source, get_min_decode_size(card.size), card.normalisation.deep_pixels)
        return _make_input(image, card, get_fixed_layout(card, image.size))


def _make_input(image: DecodedImage, card: ModelCard, layout: InputLayout) -> NetworkInput:
    if card.own_resize:
        return NetworkInput(image.pixels, image.size, card.size)
    pixels = resize_image(image.pixels, layout.resized_size, card.normalisation.antialias)
    return NetworkInput(pad_image(pixels, layout.input_size), image.size, layout.resized_size)


@dataclass(frozen=True)
class Predictor:
    """Runs preprocessing, an engine and postprocessing with fixed options."""

    engine: Engine
    suppression: Suppression  # applied to each network input, which may be a tile
    labels: list[int] | None  # indices of the requested classes; None for all classes
    min_tile_size: Size | None  # None disables tiling
    max_detections: int | None  # per image, after its tiles are merged
    has_default_limit: bool  # the caller did not set `max_detections`

    @classmethod
    def from_options(
        cls,
        engine: Engine,
        score: float | None = None,
        iou: float | None = None,
        max_detections: int | None = None,
        classes: str | Iterable[str] | None = None,
        tile: bool | int = False,
        agnostic_nms: bool | None = None,
    ) -> Self:
        """Validate the options of `Detector.predict`, and apply the model's defaults."""
        card = engine.card
        suppression = override_nms_config(card, score, iou, max_detections, agnostic_nms)
        has_graph_threshold = card.nms_in_graph or card.layout != "native"
        if has_graph_threshold and score is not None and score < card.suppression.score_threshold:
            logger.warning(
                "This export's graph returns nothing below %g, "
                "so score=%g has no effect in other runtimes.",
                card.suppression.score_threshold,
                score,
            )
        labels = None if classes is None else _resolve_labels(classes, card.classes)
        is_default = max_detections is None
        if not tile:
            return cls(engine, suppression, labels, None, suppression.max_detections, is_default)
        # The model's default limits are per network input, so they do not cap the merged result.
        min_tile_size = get_min_tile_size(card, tile)
        return cls(engine, suppression, labels, min_tile_size, max_detections, is_default)

    def with_score_threshold(self, score: float) -> Self:
        """Return a predictor that uses `score` for every class."""
        suppression = self.suppression.replace(score_threshold=score, class_thresholds=())
        return replace(self, suppression=suppression)

    def with_blur_labels(self, labels: Sequence[int]) -> Self:
        """Return a predictor that also detects the classes `labels`, each in its own NMS group.

        A box of another class then cannot suppress an object that must be blurred. Pass the
        results to `select_reported` of this predictor.
        """
        if not labels:
            return self
        groups = self.suppression.get_class_groups(len(self.engine.card.classes))
        groups = tuple(max(groups) + 1 + i if i in labels else g for i, g in enumerate(groups))
        return replace(
            self,
            suppression=self.suppression.with_class_groups(groups),
            labels=self.labels and sorted({*self.labels, *labels}),
        )

    def select_reported(self, detections: Detections) -> Detections:
        """Apply this predictor's NMS groups and classes to a result of `with_blur_labels`."""
        return select_labels(suppress_across_classes(detections, self.suppression), self.labels)

    def decode(self, source: object) -> DecodedImage:
        """Decode `source` at full resolution, with the model's scaling of high bit depths."""
        return load_image(source, deep_pixels=self.engine.card.normalisation.deep_pixels)

    def open_video(self, location: Location) -> Video:
        """Open `location`, with the model's scaling of high bit depths."""
        from multibox.images.video.reader import open_video

        return open_video(location, self.engine.card.normalisation.deep_pixels)

    def detect(self, sources: Sequence[object]) -> list[Detections | MultiboxError]:
        """Return the detections of each image in a batch, or the error if it cannot be read."""
        if self.min_tile_size:
            results = [capture_error(self._detect_tiled, source) for source in sources]
        else:
            results = self._detect_batch(sources)
        return list(map(self._attach_source, results, sources, strict=True))

    def map[Item, Result](
        self,
        process_batch: Callable[[Self, list[Item]], list[Result]],
        items: Iterable[Item],
        *,
        full_resolution: bool = False,
        may_block: bool = False,
    ) -> Generator[Result]:
        """Process `items` in batches on a thread pool, and yield the results in input order.

        Args:
            process_batch: Takes a predictor and a batch, and returns one result per item.
            items: Consumed lazily, with a bounded prefetch.
            full_resolution: `process_batch` holds full-resolution images, so the batch size on a
                CPU is 1 to limit memory use.
            may_block: Iterating `items` may block, which must not delay finished results.
        """
        if self.min_tile_size:  # the tiles of one image already occupy every core
            for item in items:
                yield from process_batch(self, [item])
            return
        if isinstance(items, Sequence) and len(items) <= MAX_SERIAL_IMAGES:
            yield from process_batch(self, list(items))
            return
        engine = self.engine.optimize_for_throughput()
        task = partial(process_batch, replace(self, engine=engine))
        batch_size = 1 if full_resolution and engine.device == "cpu" else engine.batch_size
        if may_block:
            yield from map_streaming(task, items, engine.workers, batch_size)
            return
        if not isinstance(items, Sequence):
            batches = batched(items, batch_size)
        elif engine.device == "cpu":
            batches = split_guided(items, batch_size, engine.workers)
        else:  # a GPU takes nearly as long for a small batch as for a large one
            batches = batched(items, min(batch_size, ceil(len(items) / engine.workers)))
        with closing(map_ordered(task, batches, engine.workers)) as outputs:
            for results in outputs:
                yield from results

    def _attach_source(
        self, result: Detections | MultiboxError, source: object
    ) -> Detections | MultiboxError:
        """Set the fields with which `draw` and `crops` decode the image again."""
        if isinstance(result, MultiboxError):
            return result
        path = fspath(source) if isinstance(source, str | PathLike) else None
        return replace(result, path=path, deep_pixels=self.engine.card.normalisation.deep_pixels)

    def _detect_batch(self, sources: Sequence[object]) -> list[Detections | MultiboxError]:
        items = [capture_error(self._preprocess_or_detect, source) for source in sources]
        results = iter(self._run_engine([item for item in items if isinstance(item, NetworkInput)]))
        return [next(results) if isinstance(item, NetworkInput) else item for item in items]

    def _preprocess_or_detect(self, source: object) -> NetworkInput | Detections:
        """Return the input for `source` or, if it needs several inputs, its detections."""
        card = self.engine.card
        with wrap_memory_errors(source):
            min_size = partial(get_decode_size, card)
            image = load_image(source, min_size, card.normalisation.deep_pixels)
            layouts = list_candidate_layouts(card, image.size)
            if len(layouts) == 1 and not layouts[0].is_tiled:
                return _make_input(image, card, layouts[0])
            return self._detect_at_best_scale(image, layouts)

    def _run_engine(self, inputs: Sequence[NetworkInput]) -> list[Detections]:
        """Return the detections of each of `inputs`, in as few batches as the engine allows."""
        engine, card = self.engine, self.engine.card
        run_sparse = engine.run_sparse if isinstance(engine, SparseEngine) else None
        groups = defaultdict(list)
        for index, item in enumerate(inputs):
            height, width, _ = shape = item.pixels.shape
            config = self._get_nms_config(None if card.own_resize else (width, height))
            is_filled = item.resized_size == card.size
            groups[config, is_filled if run_sparse else shape].append(index)
        results: dict[int, Detections] = {}
        for (config, _), indices in groups.items():
            pixels, sizes, resized_sizes = zip(*(inputs[index] for index in indices), strict=True)
            if run_sparse:
                boxes, scores = run_sparse(pixels, config.score_threshold)
            else:
                boxes, scores = engine.run(np.stack(pixels))
            is_filled = all(size == card.size for size in resized_sizes)
            batch = postprocess_batch(
                boxes, scores, sizes, card, config, None if is_filled else resized_sizes
            )
            results.update(zip(indices, batch, strict=True))
        return [results[index] for index in range(len(inputs))]

    def _get_nms_config(self, input_size: Size | None) -> Suppression:
        """Return the settings for the requested classes, in an image resized to `input_size`."""
        card, config = self.engine.card, self.suppression
        if self.labels is not None:
            config = restrict_classes(config, self.labels, len(card.classes))
        # The model's limit is for the area of `card.size`, and a larger input holds more objects.
        if input_size and self.has_default_limit and config.max_detections:
            factor = ceil(prod(input_size) / prod(card.size))
            config = config.replace(max_detections=factor * config.max_detections)
        return config

    def _detect_at_best_scale(self, image: DecodedImage, layouts: list[InputLayout]) -> Detections:
        card = self.engine.card
        # The choice of scale must not depend on the requested classes, threshold and limit.
        threshold = min(self.suppression.score_threshold, MIN_EVIDENCE_SCORE)
        limit = card.suppression.max_detections
        limit = limit and max(limit, self.suppression.max_detections or 0)
        probe_config = self.suppression.replace(
            score_threshold=threshold, class_thresholds=(), max_detections=limit, agnostic=False
        )
        probe = replace(self, suppression=probe_config, labels=None)
        candidates = ((probe._detect_in_layout(image, layout), layout) for layout in layouts)
        detections, layout = select_scale(candidates, card)
        return filter_detections(detections, self._get_nms_config(layout.resized_size))

    def _detect_in_layout(self, image: DecodedImage, layout: InputLayout) -> Detections:
        card = self.engine.card
        if not layout.is_tiled:
            return self._run_engine([_make_input(image, card, layout)])[0]
        pixels = resize_image(image.pixels, layout.resized_size, card.normalisation.antialias)
        tiles = list(generate_tiles(layout.resized_size, card.size, get_max_object_length(card)))
        results = [
            result
            for batch in batched(tiles, self.engine.batch_size)
            for result in self._detect_tiles(pixels, batch)
        ]
        merged = merge_tile_detections(
            tiles, results, layout.resized_size, self._get_merge_config()
        )
        scales = np.tile(np.divide(image.size, layout.resized_size, dtype=np.float32), 2)
        return replace(merged, boxes=clip_boxes(merged.boxes * scales, image.size), size=image.size)

    def _detect_tiled(self, source: object) -> Detections:
        assert self.min_tile_size
        pixels, size = self.decode(source)
        tiles = list(generate_tiles(size, self.min_tile_size))
        untiled = replace(self, min_tile_size=None)
        with wrap_memory_errors(source):
            results = list(
                untiled.map(lambda task, batch: task._detect_tiles(pixels, batch), tiles)
            )
        config = self._get_merge_config().replace(max_detections=self.max_detections)
        return merge_tile_detections(tiles, results, size, config)

    def _detect_tiles(self, pixels: np.ndarray, tiles: Sequence[Tile]) -> list[Detections]:
        images = (DecodedImage(tile.crop(pixels), (tile.width, tile.height)) for tile in tiles)
        return self._run_engine([preprocess_image(image, self.engine.card) for image in images])

    def _get_merge_config(self) -> Suppression:
        """Return the settings that remove the duplicates of overlapping tiles."""
        groups = self.suppression.get_class_groups(len(self.engine.card.classes))
        config = Suppression(top_k=None, max_detections=None).with_class_groups(groups)
        # Overlapping tiles produce duplicates, so an NMS-free model keeps the default IoU here.
        if min(self.suppression.iou, self.engine.card.suppression.iou) < 1:
            return config.replace(iou=self.suppression.iou)
        return config


def capture_error[T](function: Callable[..., T], *args: object) -> T | MultiboxError:
    """Return `function(*args)`, or the `MultiboxError` that it raises."""
    try:
        return function(*args)
    except MultiboxError as error:
        return MultiboxError(*error.args)  # without the traceback, which references image buffers


def raise_if_error[T](result: T | MultiboxError) -> T:
    if isinstance(result, MultiboxError):
        raise result
    return result


def _resolve_labels(names: str | Iterable[str], classes: Sequence[str]) -> list[int]:
    if labels := find_classes([names] if isinstance(names, str) else [*map(str, names)], classes):
        return sorted(labels)
    raise MultiboxError("classes must contain at least one class name.")
