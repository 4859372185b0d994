"""Chart geometry in pixel coordinates, which the templates render as SVG."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import ceil, floor, log10
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

BLUE, ORANGE, GREEN = "var(--blue)", "var(--orange)", "var(--green)"
FOREGROUND = "var(--foreground)"


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: Sequence[float]  # ascending; the first and the last are the axis limits
    logarithmic: bool = False

    @classmethod
    def from_max(cls, title: str, max_value: float, *, integer: bool = False) -> Self:
        """Return an axis from 0 to at least `max_value`, in at most five round intervals."""
        min_step = max(max_value / 5, 1) if integer else max_value / 5 or 0.2
        unit = 10 ** floor(log10(min_step))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= min_step * 0.999)
        interval_count = max(ceil(max_value / step - 1e-9), 1)
        return cls(title, [step * index for index in range(interval_count + 1)])

    def normalize(self, values: ArrayLike) -> np.ndarray:
        """Map `values` to positions in [0, 1] along the axis, clipping them to its limits."""
        scale = np.log if self.logarithmic else np.asarray
        start, end = self.ticks[0], self.ticks[-1]
        return (scale(np.clip(values, start, end)) - scale(start)) / (scale(end) - scale(start))

    @property
    def tick_labels(self) -> list[tuple[float, str]]:
        """(position, text) of each tick."""
        return [(float(self.normalize(tick)), f"{tick:,.10g}") for tick in self.ticks]


class Line(NamedTuple):
    points: str
    color: str
    name: str
    style: str  # CSS class: "", "bold", "faint" or "dotted"


class Rectangle(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    color: str
    opacity: float
    tooltip: str


@dataclass
class Chart:
    title: str
    x: Axis
    y: Axis
    lines: list[Line] = field(default_factory=list)
    rectangles: list[Rectangle] = field(default_factory=list)
    vertical_lines: list[tuple[float, str]] = field(default_factory=list)  # (x, label)
    width, height = 420, 240  # of the plot area

    def add_line(
        self, xs: ArrayLike, ys: ArrayLike, color: str, name: str, style: str = ""
    ) -> None:
        self.lines.append(Line(format_points(*self._to_pixels(xs, ys)), color, name, style))

    def add_rectangle(
        self, xs: ArrayLike, ys: ArrayLike, tooltip: str, color: str = BLUE, opacity: float = 1
    ) -> None:
        """Add a rectangle that spans the (min, max) ranges `xs` and `ys`."""
        (left, right), (bottom, top) = self._to_pixels(xs, ys)
        bounds = np.round([left, top, right - left, bottom - top], 1).tolist()
        self.rectangles.append(Rectangle._make([*bounds, color, round(opacity, 2), tooltip]))

    def add_vertical_line(self, x: float, label: str) -> None:
        self.vertical_lines.append((round(float(self.x.normalize(x)) * self.width, 1), label))

    def _to_pixels(self, xs: ArrayLike, ys: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        return self.x.normalize(xs) * self.width, (1 - self.y.normalize(ys)) * self.height


def format_points(xs: np.ndarray, ys: np.ndarray) -> str:
    """Format an SVG `points` attribute, omitting the interior points of horizontal segments."""
    xs, ys = xs.round(1), ys.round(1)
    keep = (np.diff(ys, prepend=np.inf) != 0) | (np.diff(ys, append=np.inf) != 0)
    return " ".join(map("{:g},{:g}".format, xs[keep].tolist(), ys[keep].tolist(), strict=True))
