"""Simulated scenes: the detections of objects that cross a frame from left to right."""

from dataclasses import dataclass

import numpy as np

from multibox import Detections

CLASSES = ("car", "bus", "bottle")


def make_detections(rows, size=(2000, 1000)):
    """Build `Detections` from rows of x0, y0, x1, y1, score and label."""
    rows = np.array(rows, np.float32).reshape(-1, 6)
    rows = rows[np.argsort(-rows[:, 4], stable=True)]
    return Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(int), CLASSES, size)


@dataclass(frozen=True)
class Scene:
    """Cars in four lanes. They enter and leave through the borders, which truncate their boxes."""

    size: tuple[int, int] = (1920, 1080)
    length: float = 60  # pixels
    speed: float = 0.25  # mean, in lengths per frame
    flicker_probability: float = 0.0  # of a wrong class, alone or as a duplicate box
    miss_probability: float = 0.0
    object_count: int = 12
    frame_rate: float = 25

    def generate_frames(self, seed):
        """Yield the detections and the time of each frame."""
        rng, (width, height) = np.random.default_rng(seed), self.size
        lanes, positions = np.divmod(np.arange(self.object_count), self.object_count // 4)
        speeds = self.length * self.speed * np.array([0.9, 1.0, 1.1, 1.0])[lanes]
        x = -self.length * (1 + 7 * positions + rng.uniform(0, 2, self.object_count))
        y = height / 2 + (lanes - 2) * 1.5 * self.length
        for index in range(int(((width - x) / speeds).max()) + 2):
            left = x + speeds * index
            boxes = np.stack([left, y, left + self.length, y + 0.7 * self.length], 1)
            boxes += rng.normal(0, max(0.03 * self.length, 0.4), boxes.shape)
            rows = []
            for box in boxes.clip(0, (width, height) * 2):
                if box[2] - box[0] < 0.3 * self.length or rng.random() < self.miss_probability:
                    continue
                labels = [0]
                if rng.random() < self.flicker_probability:
                    labels = [rng.integers(1, 3), 0][: rng.integers(1, 3)]
                rows += [[*box, rng.uniform(0.5, 0.9), label] for label in labels]
            yield make_detections(rows, self.size), index / self.frame_rate


SCENES = {
    "flickering classes": Scene(flicker_probability=0.3),
    "6-pixel objects in 4K": Scene(size=(3840, 2160), length=6, speed=1),
    "1.5 lengths per frame": Scene(speed=1.5),
    "missed detections": Scene(miss_probability=0.3),
    "all at once": Scene((3840, 2160), 6, 1.5, flicker_probability=0.2, miss_probability=0.2),
}
