import gc
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import settings

from multibox.utils.system import configure_allocator, override_environ

# With one pytest worker per core, spin-waiting OpenMP threads would starve the other workers.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every subprocess compiles multibox again
gc.set_threshold(100_000)  # allocations; each collection scans objects of the imported libraries
with override_environ():
    configure_allocator()  # page faults otherwise take a quarter of the CPU time

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def skip_fsync():
    """Do not wait for temporary files to reach the disk."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(scope="session", autouse=True)
def isolate_cache(tmp_path_factory):
    """Write compiled models to a temporary directory instead of the user's cache."""
    os.environ["MULTIBOX_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def reuse_traced_graphs():
    """Trace each distinct network once. Every run saves a graph, which contains no weights."""
    if "torch" not in sys.modules:  # the selected tests may not need it
        yield
        return
    from multibox.models import onnx_graph

    graphs, export_graph = {}, onnx_graph.export_weightless_graph

    def export_graph_once(network):
        card = replace(network.card, score=None, notes={}, default_score=0, class_thresholds={})
        card = replace(card, branch_thresholds={})
        if (key := (repr(card), repr(network))) not in graphs:
            graphs[key] = export_graph(network)
        return graphs[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnx_graph, "export_weightless_graph", export_graph_once)
        yield


@pytest.fixture(scope="session")
def shared():
    """Return `../shared`, which holds real datasets and recorded outputs. Skip if it is missing."""
    directory = Path(__file__).parents[2] / "shared"
    if not directory.is_dir():
        pytest.skip("needs real data in ../shared, which is not part of the repository")
    return directory


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """Return a synthetic VOC dataset of 40 images. Tests that modify it must copy it first."""
    from multibox.data.shapes import draw_shapes

    return draw_shapes(tmp_path_factory.mktemp("data") / "shapes", count=40, seed=0)
