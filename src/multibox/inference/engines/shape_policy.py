"""The choice between a static graph for one input shape, and a dynamic graph for all shapes.

A dynamic graph loses about 3 ms whenever its input shape changes. A static graph takes about 0.1 s
to load, 0.8 s if it is not in the disk cache, and 40 MB. A set of photos has a few common shapes
and many rare ones.
"""

from collections import Counter

from multibox.boxes.ops import Size
from multibox.inference.engines.base import MAX_INPUT_SHAPES

MIN_STATIC_RUNS = 64  # of one shape, so that compiling costs at most about 12 ms per image
MIN_STATIC_FRACTION = 0.04  # of all runs; a rarer shape is not worth a static graph's memory


class ShapePolicy:
    """Counts the runs of each input shape. It is not thread-safe."""

    def __init__(self) -> None:
        self._run_counts: Counter[Size] = Counter()
        self._static_sizes: set[Size] = set()

    def select_graph_size(self, size: Size, run_count: int = 1) -> Size | None:
        """Record `run_count` runs. Return `size` for its static graph, or `None` for the dynamic.

        The first shape is static at once, because one photo or one camera needs no other.
        """
        self._run_counts[size] += run_count
        min_count = max(MIN_STATIC_RUNS, MIN_STATIC_FRACTION * self._run_counts.total())
        # With the dynamic graph, more static ones would evict each other from the engine's cache.
        has_capacity = len(self._static_sizes) < MAX_INPUT_SHAPES - 1
        if not self._static_sizes or (has_capacity and self._run_counts[size] >= min_count):
            self._static_sizes.add(size)
        return size if size in self._static_sizes else None
