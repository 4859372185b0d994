"""Multi-object tracking by motion, overlap and class.

As in ByteTrack (Zhang et al., 2022, arXiv:2110.06864), low-score detections extend tracks but never
start one. Association by IoU alone loses small and fast objects, whose consecutive boxes do not
overlap, so the cost here is a Kalman filter's likelihood, with time in seconds.

A new object has no velocity yet, so a neighbor may be closer to its first detection than its own
second one is. New detections therefore form several hypotheses, until one of them fits a steady
motion and becomes a track.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from math import isfinite
from time import monotonic
from typing import NamedTuple

import numpy as np

from multibox.detections import NO_ID, Detections
from multibox.inference import Regions
from multibox.inference.counting import Event, RegionMonitor, parse_regions
from multibox.inference.motion import Box, BoxFilter, compute_iou
from multibox.utils.errors import MultiboxError
from multibox.utils.options import check_unit_interval

DEFAULT_TIMEOUT_SECONDS = 2.0
MIN_TIMEOUT_FRAMES = 3.5  # extends the timeout at low frame rates, as in a time-lapse video
MAX_TENTATIVE_MISSES = 3  # consecutive frames that a hypothesis may miss
MAX_HYPOTHESES = 4  # per detection
CONFIRMATION_HITS = 4  # detections needed to confirm a track
CONFIRMATION_IOU = 0.3  # three suffice if they overlap each other, or a prediction, this much
CONFIRMATION_SCORE = 0.7  # two suffice if they overlap, are consecutive and have this score
MAX_HYPOTHESIS_COST = 2.0  # to confirm a track whose detections do not overlap
MISS_COST = 2.0  # per frame that a hypothesis skips
HIT_REWARD = 10.0  # subtracted from a hypothesis's cost for each detection
DUPLICATE_IOU = 0.7  # per-class NMS can return one object under several classes
CLASS_WEIGHT = 3.0  # cost of a class for which a track has no votes
SCORE_WEIGHT = 4.0  # cost of a detection with a score of 0
MAX_COST = 14.0
MAX_LOW_SCORE_COST = 9.0
MAX_TENTATIVE_COST = 21.0


class Hypothesis(NamedTuple):
    """A chain of tentative tracks from different frames that may be one object."""

    tracks: tuple[Track, ...]
    motion: BoxFilter
    cost: float
    predicted_iou: float = 0.0  # of the newest detection with its prediction


class Track:
    """One object, or while it is tentative (`id == NO_ID`), a single detection."""

    def __init__(self, box: Box, image_size: tuple[int, int], time: float, score: float) -> None:
        self.id = NO_ID
        self.label = 0  # the class with the most votes
        self.motion = BoxFilter(box, image_size)
        self.last_box, self.last_time, self.first_score = box, time, score
        self.miss_count = 0
        self.monitor: RegionMonitor | None = None
        self.hypotheses: list[Hypothesis] = []  # their `tracks` are predecessors of this one
        self.successor: Track | None = None  # the confirmed track that this one became part of
        self.is_contested = False  # several detections of one frame could continue this one
        self._votes: dict[int, float] = {}

    def absorb(self, predecessor: Track) -> None:
        predecessor.successor, predecessor.hypotheses = self, []
        for label, score in predecessor._votes.items():
            self.add_vote(label, score)

    def add_vote(self, label: int, score: float) -> None:
        self._votes[label] = self._votes.get(label, 0.0) + score
        if self._votes[label] > self._votes.get(self.label, -1.0):
            self.label = label

    def get_class_cost(self, label: int) -> float:
        if label == self.label:
            return 0.0
        return CLASS_WEIGHT * (1 - self._votes.get(label, 0.0) / self._votes[self.label])


class Tracker:
    """Assigns an id and one class to each object in a video. Use one tracker per video.

    Args:
        score: Detections at or below this score extend tracks, but do not start them. A sequence
            has one score per class.
        timeout: The seconds for which an undetected object keeps its id.
        line: Lines at which to count crossings, as for `predict`.
        zone: Polygons in which to count entries and exits, as for `predict`.
    """

    events: list[Event]  # the line and zone events of the last `update`

    def __init__(
        self,
        *,
        score: float | Sequence[float] = 0.0,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        line: Regions | None = None,
        zone: Regions | None = None,
    ) -> None:
        thresholds = list(score) if isinstance(score, Iterable) else [score]
        for threshold in thresholds:
            check_unit_interval("score", threshold)
        if not timeout > 0:
            raise MultiboxError(f"timeout must be a positive number of seconds, not {timeout}.")
        self.events = []
        self.regions = parse_regions(line, zone)
        self.tracks: list[Track] = []
        self._thresholds, self._timeout = thresholds, timeout
        self._classes: tuple[str, ...] = ()
        self._time: float | None = None
        self._intervals: deque[float] = deque(maxlen=5)
        self._last_id = 0
        self._finished_counts: Counter[str] = Counter()

    @property
    def counts(self) -> Counter[str]:
        """The number of distinct objects so far, per class."""
        active = (self._classes[track.label] for track in self.tracks if track.id != NO_ID)
        return self._finished_counts + Counter(active)

    def update(self, detections: Detections, time: float | None = None) -> Detections:
        """Return the same rows as `detections`, with `ids` and with the class of each track.

        Args:
            detections: The detections of the next frame. Also pass frames that have none.
            time: The frame's time in seconds. Defaults to the clock, which suits a live camera.
        """
        return apply_tracks(detections, self.match(detections, time))

    def match(self, detections: Detections, time: float | None = None) -> list[Track | None]:
        """Like `update`, but return the track of each row, which later frames may confirm."""
        time = monotonic() if time is None else float(time)
        self._check_frame(detections, time)
        self._classes, self.events = detections.classes, []
        self._advance_tracks(time)
        boxes = detections.boxes.tolist()
        scores, labels = detections.scores.tolist(), detections.labels.tolist()
        matches = self._associate(boxes, scores, labels)
        for row, track in enumerate(matches):
            if track:
                track.add_vote(labels[row], scores[row])
                track.motion.correct(boxes[row])
                track.last_box, track.last_time, track.miss_count = boxes[row], time, 0
                self._monitor_regions(track, [track])
        new_tracks = []
        for row, score in enumerate(scores):
            if score > self._get_threshold(labels[row]) and not matches[row]:
                if not (track := _find_duplicate(boxes[row], matches)):
                    matches[row] = track = Track(boxes[row], detections.size, time, score)
                    new_tracks.append(track)
                track.add_vote(labels[row], score)
        if new_tracks:
            self._extend_hypotheses(new_tracks)
            self._confirm_tracks(new_tracks)
        return matches

    def _get_threshold(self, label: int) -> float:
        return self._thresholds[label if len(self._thresholds) > 1 else 0]

    def _check_frame(self, detections: Detections, time: float) -> None:
        if not isinstance(detections, Detections):
            raise MultiboxError(f"detections must be Detections, not {type(detections).__name__}.")
        if len(self._thresholds) not in (1, class_count := len(detections.classes)):
            raise MultiboxError(
                f"score has {len(self._thresholds)} values, but there are {class_count} classes."
            )
        if not isfinite(time) or (self._time is not None and time < self._time):
            raise MultiboxError(
                f"time must be finite and must not decrease, but {time} follows {self._time}. "
                "Use a new Tracker for each video."
            )
        if self._time is None:
            for region in self.regions:
                region.check_visible(detections.size)

    def _advance_tracks(self, time: float) -> None:
        """Remove the expired tracks, and predict the others at `time`."""
        previous_time, self._time = self._time, time
        if previous_time is None:
            return
        interval, intervals = time - previous_time, self._intervals
        median_interval = sorted(intervals)[(len(intervals) - 1) // 2] if intervals else interval
        timeout = max(self._timeout, MIN_TIMEOUT_FRAMES * median_interval)
        intervals.append(interval)
        active = []
        for track in self.tracks:
            if (
                time - track.last_time > timeout
                or (track.id == NO_ID and track.miss_count > MAX_TENTATIVE_MISSES)
                or (track.miss_count and track.motion.is_outside_image())
            ):
                self._finish_track(track, time)
            else:
                track.motion.predict(interval)
                for hypothesis in track.hypotheses:
                    hypothesis.motion.predict(interval)
                track.miss_count += 1  # reset by a match
                active.append(track)
        self.tracks = active

    def _associate(
        self, boxes: list[Box], scores: list[float], labels: list[int]
    ) -> list[Track | None]:
        """Match the confirmed tracks greedily by cost. High scores take precedence."""
        pairs = []
        for index, track in enumerate(self.tracks):
            for row, cost in _find_candidates(track.motion, boxes) if track.id != NO_ID else ():
                is_low = scores[row] <= self._get_threshold(labels[row])
                cost += track.get_class_cost(labels[row])
                if cost < (MAX_LOW_SCORE_COST if is_low else MAX_COST):
                    pairs.append((is_low, cost + SCORE_WEIGHT * (1 - scores[row]), index, row))
        matches: list[Track | None] = [None] * len(boxes)
        matched_indices = set()
        for *_, index, row in sorted(pairs):
            if not matches[row] and index not in matched_indices:
                matches[row] = self.tracks[index]
                matched_indices.add(index)
        return matches

    def _extend_hypotheses(self, new_tracks: list[Track]) -> None:
        """Give each new track the best hypotheses that it continues."""
        boxes = [track.last_box for track in new_tracks]
        candidates: list[list[Hypothesis]] = [[] for _ in new_tracks]
        for track in self.tracks:
            if track.id != NO_ID:
                continue
            for tracks, motion, total, _ in (Hypothesis((), track.motion, 0), *track.hypotheses):
                if any(predecessor.successor for predecessor in tracks):
                    continue
                continuations = list(_find_candidates(motion, boxes))
                track.is_contested |= track.miss_count == 1 and len(continuations) > 1
                for row, cost in continuations:
                    cost += track.get_class_cost(new_tracks[row].label)
                    if cost < MAX_TENTATIVE_COST:
                        cost += total - HIT_REWARD + MISS_COST * (track.miss_count - 1)
                        candidates[row].append(Hypothesis((*tracks, track), motion, cost))
        for track, hypotheses in zip(new_tracks, candidates, strict=True):
            track.hypotheses = [
                item._replace(
                    motion=item.motion.fork(track.last_box),
                    predicted_iou=compute_iou(item.motion.box, track.last_box),
                )
                for item in sorted(hypotheses, key=lambda item: item.cost)[:MAX_HYPOTHESES]
            ]

    def _confirm_tracks(self, new_tracks: list[Track]) -> None:
        """Confirm the conclusive hypotheses that share no detection with a better one."""
        pairs = [(hypothesis, track) for track in new_tracks for hypothesis in track.hypotheses]
        claimed: set[Track] = set()
        confirmed = {}
        for hypothesis, track in sorted(pairs, key=lambda pair: pair[0].cost):
            if claimed.isdisjoint((track, *hypothesis.tracks)):
                claimed.update((track, *hypothesis.tracks))
                if _is_conclusive(hypothesis, track):
                    confirmed[track] = hypothesis
                    for predecessor in hypothesis.tracks:
                        track.absorb(predecessor)
        for track in filter(confirmed.__contains__, new_tracks):  # ids follow the row order
            track.id = self._last_id = self._last_id + 1
            track.motion, track.hypotheses = confirmed[track].motion, []
            self._monitor_regions(track, [*confirmed[track].tracks, track])
        self.tracks = [track for track in self.tracks if not track.successor] + new_tracks

    def _monitor_regions(self, track: Track, observations: Sequence[Track]) -> None:
        """Add the events that the last boxes of `observations` cause for `track`."""
        if self.regions:
            track.monitor = track.monitor or RegionMonitor(self.regions)
            for observation in observations:
                track.monitor.update(observation.last_box, observation.last_time)
            name = self._classes[track.label]
            self.events += track.monitor.pop_events(track.id, name, track.last_time)

    def _finish_track(self, track: Track, time: float) -> None:
        if track.id == NO_ID:
            track.hypotheses = []  # they would keep a chain of all earlier tracks in memory
            return
        name = self._classes[track.label]
        self._finished_counts[name] += 1
        if track.monitor:
            track.monitor.exit_zones(track.last_time)
            self.events += track.monitor.pop_events(track.id, name, time)


def apply_tracks(detections: Detections, tracks: Sequence[Track | None]) -> Detections:
    """Return `detections` with the current id and class of each row's confirmed track."""
    ids, labels = [NO_ID] * len(tracks), detections.labels.tolist()
    for row, track in enumerate(tracks):
        if track and (track := track.successor or track).id != NO_ID:
            ids[row], labels[row] = track.id, track.label
    return replace(detections, ids=np.array(ids, np.int64), labels=np.array(labels, np.int64))


def _find_candidates(motion: BoxFilter, boxes: Sequence[Box]) -> Iterator[tuple[int, float]]:
    """Yield the index and the cost of each box that passes the gates of `motion`."""
    left, top, right, bottom = motion.get_search_region()
    for row, (x0, y0, x1, y1) in enumerate(boxes):
        if x0 < right and x1 > left and y0 < bottom and y1 > top:
            cost = motion.compute_cost(boxes[row])
            if isfinite(cost):
                yield row, cost


def _is_conclusive(hypothesis: Hypothesis, track: Track) -> bool:
    """Return whether extending `hypothesis` with the new `track` confirms an object."""
    boxes = [item.last_box for item in (*hypothesis.tracks, track)]
    is_overlapping = all(compute_iou(*pair) >= CONFIRMATION_IOU for pair in pairwise(boxes))
    is_consecutive = hypothesis.tracks[0].miss_count == len(hypothesis.tracks)
    if len(boxes) == 2:
        return is_overlapping and is_consecutive and track.first_score >= CONFIRMATION_SCORE
    # Without overlap, three neighbors that appear in turn also resemble one moving object.
    is_unambiguous = not any(item.is_contested for item in hypothesis.tracks)
    is_steady = is_consecutive and is_unambiguous and hypothesis.predicted_iou >= CONFIRMATION_IOU
    is_likely = hypothesis.cost < MAX_HYPOTHESIS_COST
    return is_overlapping or (is_likely and (is_steady or len(boxes) >= CONFIRMATION_HITS))


def _find_duplicate(box: Box, matches: Iterable[Track | None]) -> Track | None:
    """Return the track that already has a detection in this frame at the position of `box`."""
    for track in matches:
        if track and compute_iou(track.last_box, box) > DUPLICATE_IOU:
            return track
    return None
