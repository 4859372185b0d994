import json
from dataclasses import replace
from pathlib import Path

import onnx
import pytest
from support.exports import CARD, CLASS_THRESHOLDS, build_tiny_network

import multibox
from multibox.exporting.sidecar import describe_export, encode_sidecars, format_preprocessing


@pytest.mark.parametrize("options", [{}, {"nms": True}, {"layout": "yolo"}, {"layout": "ssd"}])
def test_sidecar_describes_the_graph(options, tmp_path):
    options = options | {"size": "64x48"} if "layout" in options else options
    network = build_tiny_network(class_thresholds={"square": 0.25}, resize_mode="dynamic")
    exported = multibox.export(network, out=tmp_path / "a.onnx", **options)
    assert sorted(tmp_path.iterdir()) == [exported.path, *exported.sidecars]
    assert "keeping its aspect ratio, and pad it with gray 114" in exported.preprocessing
    assert ("multiples of 32" in exported.preprocessing) == ("layout" not in options)
    description = str(multibox.info(exported.path))
    assert ("padded or tiled" in description) == ("layout" in options)
    assert (f"{options.get('layout')} layout" in description) == ("layout" in options)
    sidecar = json.loads((tmp_path / "a.onnx.json").read_bytes())
    assert (tuple(sidecar["classes"]), sidecar["thresholds"]) == (CARD.classes, [0.5, 0.25, 0.5])
    assert sidecar["preprocessing"]["resize"] == "letterbox"
    graph = onnx.load(exported.path).graph
    [tensor] = graph.input
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.type.tensor_type.elem_type).name
    defaults = {"batch": 1, "height": 48, "width": 64}
    shape = [dim.dim_value or defaults[dim.dim_param] for dim in tensor.type.tensor_type.shape.dim]
    assert sidecar["input"].items() >= {"name": tensor.name, "dtype": dtype}.items()
    assert sidecar["input"]["shape"] == shape
    assert sidecar["outputs"] == [output.name for output in graph.output]


def test_intensity_range_is_stated():
    card = replace(CARD, normalisation=replace(CARD.normalisation, deep_pixels=(100, 4000)))
    assert describe_export(card, "ONNX")["preprocessing"]["intensity_range"] == (100, 4000)
    assert format_preprocessing(card) == (
        "Stretch each image to 64 x 48. Scale values from 100 to 4000 to 8 bits first."
    )


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (("cat", "30 km/h", "two\nlines"), "cat\n30 km/h\ntwo lines\n"),
        (("30", "50"), "30\n50\n"),
        (("30 km/h", "stop"), "0 30 km/h\n1 stop\n"),
    ],
)
def test_label_file_has_one_unambiguous_line_per_class(classes, expected):
    sidecars = encode_sidecars(Path("a.onnx"), replace(CARD, classes=classes, layout="ssd"), "ONNX")
    assert sidecars[Path("a.onnx.labels.txt")].decode() == expected


def test_only_the_sidecars_of_an_earlier_export_are_replaced(tmp_path):
    out, network = tmp_path / "a.onnx", build_tiny_network(class_thresholds=CLASS_THRESHOLDS)
    sidecar, _ = multibox.export(network, out=out, layout="ssd").sidecars
    out.unlink()
    multibox.export(network, out=out, layout="ssd", score=0.9)
    assert json.loads(sidecar.read_bytes())["thresholds"] == [0.9] * 3
    out.unlink()
    sidecar.write_text('{"classes": "user content"}')
    with pytest.raises(multibox.MultiboxError, match=r"a\.onnx\.json: already exists"):
        multibox.export(network, out=out)
    assert not out.exists()
