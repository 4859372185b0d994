"""`Detections`, the result type of prediction."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self, overload

import numpy as np

from multibox.boxes.ops import Size
from multibox.utils.class_names import find_classes
from multibox.utils.errors import MultiboxError
from multibox.utils.terminal import escape_control_characters

if TYPE_CHECKING:
    from PIL.Image import Image

    from multibox.images.bit_depth import DeepPixels
    from multibox.images.inputs import PictureLike

NO_ID = -1  # the value in `Detections.ids` of a detection without a confirmed track
_MAX_HTML_ROWS = 20


class Detection(NamedTuple):
    """One row of `Detections`, as built-in Python types."""

    box: tuple[float, float, float, float]  # x0, y0, x1, y1 in pixels
    score: float  # from 0 to 1
    label: int  # index into `Detections.classes`
    name: str  # the class name
    id: int | None  # the track id, if tracked


class Names(list[str]):
    """A list of class names. Comparing it with a string returns a boolean mask, as in NumPy."""

    def __eq__(self, other: object) -> Any:
        if isinstance(other, str):
            return np.array([name == other for name in self], bool)
        return super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return ~(self == other) if isinstance(other, str) else super().__ne__(other)


@dataclass(frozen=True, eq=False, repr=False)
class Detections:
    """The detections of one image, in descending order of score.

    Indexing with an integer, a slice or a mask returns a `Detections`. Iteration yields
    `Detection` rows.
    """

    boxes: np.ndarray  # (N, 4) x0, y0, x1, y1 in pixels of the upright image
    scores: np.ndarray  # (N,) from 0 to 1
    labels: np.ndarray  # (N,) indices into `classes`
    classes: tuple[str, ...]
    size: Size  # width and height of the image
    ids: np.ndarray | None = None  # (N,) track ids from 1, or `NO_ID`; None without tracking
    path: str | None = None  # the image's path, if it was read from a file
    deep_pixels: "DeepPixels" = "fewest-bits"  # the model's scaling of images with over 8 bits

    @property
    def names(self) -> Names:
        return Names([self.classes[label] for label in self.labels.tolist()])

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: int | slice | list[int] | np.ndarray) -> Self:
        if isinstance(index, bool | np.bool_ | str):  # NumPy would select all rows or none
            raise TypeError(f'Invalid index {index!r}. To select a class, use `.only("person")`.')
        rows = np.atleast_1d(np.arange(len(self))[index])
        return replace(
            self,
            boxes=self.boxes[rows],
            scores=self.scores[rows],
            labels=self.labels[rows],
            ids=None if self.ids is None else self.ids[rows],
        )

    def __iter__(self) -> Iterator[Detection]:
        """Yield rows, rounded to float32 precision so that 0.9 does not print as 0.8999999."""
        boxes = map(tuple, self.boxes.astype(float).round(3).tolist())
        scores = self.scores.astype(float).round(6).tolist()
        track_ids = [NO_ID] * len(self) if self.ids is None else self.ids.tolist()
        ids = [None if track_id == NO_ID else track_id for track_id in track_ids]
        return map(Detection, boxes, scores, self.labels.tolist(), self.names, ids, strict=True)

    def __repr__(self) -> str:
        description = f"{self.size[0]} x {self.size[1]}"
        description = (
            f"{escape_control_characters(self.path)}, {description}" if self.path else description
        )
        return f"<Detections in {description}: {format_counts(Counter(self.names))}>"

    def _repr_html_(self) -> str:
        from html import escape

        records = self[:_MAX_HTML_ROWS].records()
        rows = [[*records[0]], *([*record.values()] for record in records)] if records else []
        cells = ("".join(f"<td>{escape(str(cell))}</td>" for cell in row) for row in rows)
        table = "".join(f"<tr>{row}</tr>" for row in cells)
        footer = f"<p>and {len(self) - len(records)} more</p>" if len(self) > len(records) else ""
        return f"<p>{escape(repr(self)[1:-1])}</p><table>{table}</table>{footer}"

    def only(self, *names: str | Iterable[str]) -> Self:
        """Return the detections of the classes `names`. An unknown name raises an error."""
        requested = [name for item in names for name in ([item] if isinstance(item, str) else item)]
        return select_labels(self, find_classes(requested, self.classes))

    def records(self) -> list[dict[str, Any]]:
        """Return one dict per detection, for `pandas.DataFrame`. The keys are `--csv` columns."""
        return [
            ({} if self.ids is None else {"id": row.id})
            | {"label": row.name, "score": row.score}
            | dict(zip(("x0", "y0", "x1", "y1"), row.box, strict=True))
            for row in self
        ]

    @overload
    def draw(self, picture: np.ndarray) -> np.ndarray: ...  # type: ignore[overload-overlap]
    @overload
    def draw(self, picture: "PictureLike | None" = None) -> "Image": ...
    def draw(self, picture: "PictureLike | None" = None) -> "np.ndarray | Image":
        """Return an annotated copy of the image: an array for an array, otherwise a PIL image.

        `picture` defaults to the file at `path`.
        """
        from multibox.images.drawing import draw_detections

        return _match_input_type(picture, draw_detections(self._load_pixels(picture), self))

    @overload
    def blur(self, picture: np.ndarray) -> np.ndarray: ...  # type: ignore[overload-overlap]
    @overload
    def blur(self, picture: "PictureLike | None" = None) -> "Image": ...
    def blur(self, picture: "PictureLike | None" = None) -> "np.ndarray | Image":
        """Return a copy of the image with each box blurred. The types are as for `draw`."""
        from multibox.images.drawing import blur_boxes

        pixels = self._load_pixels(picture)
        scale = np.tile(np.divide(pixels.shape[1::-1], self.size), 2)
        return _match_input_type(picture, blur_boxes(pixels, self.boxes * scale))

    @overload
    def crops(self, picture: np.ndarray) -> list[np.ndarray]: ...  # type: ignore[overload-overlap]
    @overload
    def crops(self, picture: "PictureLike | None" = None) -> "list[Image]": ...
    def crops(self, picture: "PictureLike | None" = None) -> list[Any]:
        """Return a copy of each box's region, at least 1x1. The types are as for `draw`."""
        pixels = self._load_pixels(picture)
        extent = np.array(pixels.shape[1::-1])
        corners = self.boxes.reshape(-1, 2, 2) * (extent / self.size)
        starts = corners[:, 0].round().clip(0, extent - 1).astype(int)
        ends = corners[:, 1].round().clip(starts + 1, extent).astype(int)
        return [
            _match_input_type(picture, pixels[y0:y1, x0:x1].copy())
            for (x0, y0), (x1, y1) in zip(starts, ends, strict=True)
        ]

    def to_supervision(self) -> Any:
        """Convert to `supervision.Detections`, for its zones, line counters and annotators."""
        try:
            import supervision
        except ModuleNotFoundError as error:
            raise MultiboxError("to_supervision requires `pip install supervision`.") from error
        return supervision.Detections(
            xyxy=self.boxes.astype(np.float32),
            confidence=self.scores.astype(np.float32),
            class_id=self.labels.astype(int),
            tracker_id=None if self.ids is None else self.ids.copy(),
            data={"class_name": np.array(self.names, str)},
        )

    def _load_pixels(self, image: "PictureLike | None") -> np.ndarray:
        from multibox.images.inputs import load_image

        source = self.path if image is None else image
        return load_image(source, deep_pixels=self.deep_pixels).pixels


def select_labels[T: Detections](detections: T, labels: Sequence[int] | None) -> T:
    """Return the rows whose class index is in `labels`, or all rows for None."""
    return detections if labels is None else detections[np.isin(detections.labels, labels)]


def format_counts(class_counts: Counter[str]) -> str:
    """Format counts as `2 car, 1 dog`, most frequent first."""
    counts = [
        f"{count:,} {escape_control_characters(name)}" for name, count in class_counts.most_common()
    ]
    return ", ".join(counts) or "no detections"


def _match_input_type(image: object, pixels: np.ndarray) -> "np.ndarray | Image":
    from PIL import Image

    return pixels if isinstance(image, np.ndarray) else Image.fromarray(pixels)
