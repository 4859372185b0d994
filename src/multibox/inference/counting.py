"""Counting lines and zones: their geometry, the events that tracks cause, and the totals."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import hypot
from numbers import Real
from typing import Any, ClassVar, Literal

import cv2
import msgspec
import numpy as np

from multibox.boxes.ops import Size
from multibox.detections import format_counts
from multibox.inference import Regions
from multibox.inference.motion import Box
from multibox.utils.errors import MultiboxError
from multibox.utils.names import INVALID_CHARACTERS

Point = tuple[float, float]

# Hysteresis: a box's center must move this far from a boundary before it can cross it again.
MARGIN_FRACTION = 0.3  # of the box's extent
MIN_MARGIN = 4.0  # pixels

_MAX_COORDINATE = 1e6


class Event(msgspec.Struct, kw_only=True, omit_defaults=True):
    """An object crossed a line, or entered or exited a zone. One line of `predict --events`."""

    event: Literal["cross", "enter", "exit"]
    name: str  # of the line or zone
    direction: Literal["in", "out"] | None = None  # for `cross`
    id: int  # the track id
    label: str  # the track's class name
    source: str | None = None  # the video's path, or the name of the stream or camera
    frame: int | None = None  # the frame index
    time: float  # the frame's time in seconds
    seconds: float | None = None  # for `exit`: the dwell time


@dataclass(frozen=True, eq=False)
class Region:
    """A line or a zone. Its boundary separates an inner from an outer side."""

    kind: ClassVar[str]
    syntax: ClassVar[str]

    name: str
    points: np.ndarray  # (N, 2) float32, in pixels

    def locate(self, center: Point, width: float, height: float) -> tuple[float, float]:
        """Return the signed distance of a box's center (positive inside), and the box's extent."""
        raise NotImplementedError

    def is_crossed(self, start: Point, end: Point) -> bool:
        """Return whether a step between the two sides passes through the boundary."""
        return True

    def check_visible(self, size: Size) -> None:
        if (self.points.max(0) <= 0).any() or (self.points.min(0) >= size).any():
            raise MultiboxError(
                f"The {self.kind} {self.name!r} is outside the {size[0]} x {size[1]} frame."
            )


class Line(Region):
    """A segment. Its inner side is on the left when facing from the first point to the second."""

    kind, syntax = "line", "X0,Y0,X1,Y1 with two distinct points"

    def locate(self, center: Point, width: float, height: float) -> tuple[float, float]:
        (x0, y0), (x1, y1) = self.points.tolist()
        length = hypot(x1 - x0, y1 - y0)
        extent = width * abs(y1 - y0) + height * abs(x1 - x0)
        return _cross_product((x0, y0), center, (x1, y1)) / length, extent / length

    def is_crossed(self, start: Point, end: Point) -> bool:
        first, second = self.points.tolist()
        return _cross_product(start, end, first) * _cross_product(start, end, second) <= 0


class Zone(Region):
    """A polygon, which may be concave."""

    kind, syntax = "zone", "X,Y,X,Y,X,Y... with three or more corners that enclose an area"

    def locate(self, center: Point, width: float, height: float) -> tuple[float, float]:
        return cv2.pointPolygonTest(self.points, center, measureDist=True), (width + height) / 2


def parse_regions(line: Regions | None, zone: Regions | None) -> list[Region]:
    """Parse the `line` and `zone` options. Unnamed regions become `line1`, `zone1` and so on."""
    regions = [
        _parse_region(region_type, name, coordinates)
        for region_type, option in ((Line, line), (Zone, zone))
        for name, coordinates in _split_option(option, region_type.kind)
    ]
    for name, count in Counter(region.name for region in regions).items():
        if count > 1:
            raise MultiboxError(f"Lines and zones must have unique names, but {name!r} repeats.")
    return regions


def _split_option(option: Any, kind: str) -> list[tuple[str, Any]]:
    """Return the name and the unparsed coordinates of each region in `option`."""
    if isinstance(option, Mapping):
        return [(str(name), coordinates) for name, coordinates in option.items()]
    if option is None:
        return []
    is_single = isinstance(option, str | Real) or any(map(_is_number_or_point, option))
    regions = []
    for number, item in enumerate([option] if is_single else option, 1):
        name, _, coordinates = item.rpartition("=") if isinstance(item, str) else ("", "", item)
        regions.append((name.strip() or f"{kind}{number}", coordinates))
    return regions


def _is_number_or_point(item: Any) -> bool:
    return isinstance(item, Real) or (
        isinstance(item, Sequence | np.ndarray) and len(item) == 2 and isinstance(item[0], Real)
    )


def _parse_region(region_type: type[Region], name: str, coordinates: Any) -> Region:
    option = f"--{region_type.kind}"
    if re.search(INVALID_CHARACTERS, name):
        raise MultiboxError(f"{option}: the name {name!r} has control characters.")
    try:
        values = coordinates.split(",") if isinstance(coordinates, str) else coordinates
        points = np.array(values, float).reshape(-1, 2)
    except TypeError, ValueError:
        points = np.zeros((0, 2))
    is_valid = len(points) >= 2 and bool((abs(points) < _MAX_COORDINATE).all())
    if is_valid:
        rank = np.linalg.matrix_rank(points - points[0])
        is_valid = (rank, len(points)) == (1, 2) if region_type is Line else rank == 2
    if not is_valid:
        raise MultiboxError(f"{option} takes [NAME=]{region_type.syntax}, not {coordinates!r}.")
    if abs(points).max() <= 1:
        raise MultiboxError(f"{option} takes pixels, but {coordinates!r} is from 0 to 1.")
    return region_type(name, points.astype(np.float32))


def _cross_product(origin: Sequence[float], a: Sequence[float], b: Sequence[float]) -> float:
    return (a[0] - origin[0]) * (b[1] - origin[1]) - (a[1] - origin[1]) * (b[0] - origin[0])


@dataclass(slots=True)
class _Position:
    """The state of one track relative to one region."""

    is_inside: bool  # the side of the last detection
    is_counted_inside: bool  # the side after hysteresis
    entry_time: float
    crossing_time: float  # of the last change of `is_inside`
    is_armed: bool = False  # has been beyond the margin on the counted side
    passed_boundary: bool = True  # False if the last change of side went around a line's end


class RegionMonitor:
    """Detects the crossings, entries and exits of one track.

    A crossing is reported as soon as the center changes sides. The reverse crossing then requires
    the center to leave the margin, so a box that jitters on a boundary counts once.
    """

    def __init__(self, regions: Sequence[Region]) -> None:
        self._regions = regions
        self._positions: dict[Region, _Position] = {}
        self._center = (0.0, 0.0)
        self._pending: list[dict[str, Any]] = []

    def update(self, box: Box, time: float) -> None:
        x0, y0, x1, y1 = box
        previous_center, self._center = self._center, ((x0 + x1) / 2, (y0 + y1) / 2)
        for region in self._regions:
            distance, extent = region.locate(self._center, x1 - x0, y1 - y0)
            is_inside = distance > 0
            is_beyond_margin = abs(distance) > max(MARGIN_FRACTION * extent, MIN_MARGIN)
            if not (position := self._positions.get(region)):
                position = self._positions[region] = _Position(is_inside, is_inside, time, time)
                if is_inside and isinstance(region, Zone):
                    self._add_event(region, position)
            if is_inside != position.is_inside:
                position.is_inside, position.crossing_time = is_inside, time
                position.passed_boundary = region.is_crossed(previous_center, self._center)
            if is_inside == position.is_counted_inside:
                position.is_armed |= is_beyond_margin
            elif position.is_armed or is_beyond_margin:
                position.is_counted_inside, position.is_armed = is_inside, is_beyond_margin
                if position.passed_boundary:
                    self._add_event(region, position)

    def exit_zones(self, time: float) -> None:
        """Exit each zone that contains the track, which was last detected at `time`."""
        for region, position in self._positions.items():
            if isinstance(region, Zone) and position.is_counted_inside:
                position.is_counted_inside = False
                if position.is_inside:
                    position.crossing_time = time
                self._add_event(region, position)

    def pop_events(self, track_id: int, label: str, time: float) -> list[Event]:
        pending, self._pending = self._pending, []
        return [Event(id=track_id, label=label, time=round(time, 6), **item) for item in pending]

    def _add_event(self, region: Region, position: _Position) -> None:
        fields: dict[str, Any]
        if isinstance(region, Line):
            fields = {"event": "cross", "direction": "in" if position.is_counted_inside else "out"}
        elif position.is_counted_inside:
            fields, position.entry_time = {"event": "enter"}, position.crossing_time
        else:
            dwell_seconds = position.crossing_time - position.entry_time
            fields = {"event": "exit", "seconds": round(dwell_seconds, 6)}
        self._pending.append(fields | {"name": region.name})


@dataclass
class RegionCounts:
    """The totals of one line or zone in one source."""

    name: str
    kind: str  # `line` or `zone`
    source: str
    inward: Counter[str] = field(default_factory=Counter)  # `in` crossings or entries, per class
    outward: Counter[str] = field(default_factory=Counter)  # `out` crossings or exits, per class
    seconds: float = 0.0  # for a zone: the total dwell time of the exits

    def add_event(self, event: Event) -> None:
        is_inward = event.event == "enter" or event.direction == "in"
        (self.inward if is_inward else self.outward)[event.label] += 1
        self.seconds += event.seconds or 0.0

    def format_caption(self) -> str:
        inward, outward = self.inward.total(), self.outward.total()
        if self.kind == "line":
            return f"{inward:,} in, {outward:,} out"
        return f"{inward - outward:,} inside, {inward:,} entered"

    def __str__(self) -> str:
        inward, outward = map(_format_total, (self.inward, self.outward))
        if self.kind == "line":
            return f"Line {self.name}: in {inward}, out {outward}"
        exit_count = self.outward.total()
        dwell = f", mean dwell time {self.seconds / exit_count:.1f} s" if exit_count else ""
        return f"Zone {self.name}: entered {inward}, exited {outward}{dwell}"


def _format_total(class_counts: Counter[str]) -> str:
    return f"{class_counts.total():,} ({format_counts(class_counts)})" if class_counts else "0"
