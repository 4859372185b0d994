"""Test the example's worker by constructing and calling it as Ray does, without Ray."""

import json
import pickle
import runpy
from pathlib import Path

import numpy as np
from support.exports import TINY_TFLITE

import multibox

EXAMPLE = Path(__file__).parents[2] / "examples" / "ray_data.py"


def test_worker_returns_the_same_records_as_predict(shapes, tmp_path, capsys):
    paths = [str(path) for path in sorted(shapes.rglob("*.jpg"))[:5]]
    multibox.predict(paths, model=TINY_TFLITE, json=tmp_path / "detections.jsonl")
    expected = list(map(json.loads, (tmp_path / "detections.jsonl").read_bytes().splitlines()))
    assert len(expected) == 5

    worker = runpy.run_path(str(EXAMPLE))["Detect"]
    detect = worker(pickle.loads(pickle.dumps(multibox.load(TINY_TFLITE))))
    contents = [b"junk", *(Path(path).read_bytes() for path in paths)]
    batch = {"path": np.array(["bad.jpg", *paths], object), "bytes": np.array(contents, object)}
    assert list(map(json.loads, detect(batch)["line"])) == expected
    assert "bad.jpg" in capsys.readouterr().err
