"""The examples that run an export without multibox. `make test-examples` builds their tools."""

import json
import runpy
import shutil
import subprocess
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from queue import Queue
from threading import Thread

import numpy as np
import pytest
from PIL import Image
from support.browser import make_chromium_command
from support.exports import (
    CARD,
    CLASS_THRESHOLDS,
    EXAMPLES,
    build_tiny_network,
    make_torch_detector,
)
from support.inference import assert_detections_close

import multibox
from multibox.exporting.sidecar import describe_export
from multibox.images.inputs import generate_test_image
from multibox.inference.input_layout import choose_layout
from multibox.inference.predictor import preprocess_image
from multibox.loading import load_network
from multibox.models.config import Suppression

OPENCV_PROGRAM = EXAMPLES.parent / "build" / "opencv" / "detect"
NODE_MODULES = EXAMPLES / "web" / "node_modules"
HELPERS = runpy.run_path(str(EXAMPLES / "export_helpers.py"))
# Selects each of IMAGES in the page, and posts the texts that it shows.
PAGE_DRIVER = """<script type="module">
  const [input, output] = document.querySelectorAll("input, pre"), texts = [];
  for (const name of IMAGES) {
    const transfer = new DataTransfer();
    transfer.items.add(new File([await (await fetch(name)).blob()], name));
    input.files = transfer.files;
    await new Promise((resolve) => {
      new MutationObserver(resolve).observe(output, { childList: true });
      input.dispatchEvent(new Event("change"));
    });
    texts.push(output.textContent);
  }
  fetch("/", { method: "POST", body: JSON.stringify(texts) });
</script>"""


@pytest.mark.parametrize("size", [(640, 480), (480, 640), (500, 333), (1280, 720), (300, 300)])
def test_python_preprocessing_chooses_the_input_shape_of_predict(size):
    card = replace(CARD, size=(384, 288), resize_mode="dynamic")
    image, layout = generate_test_image(size), choose_layout(card, size)
    pixels, box_scale = HELPERS["preprocess_image"](image, describe_export(card, "ONNX"))
    assert pixels.shape[1::-1] == layout.input_size
    np.testing.assert_allclose(box_scale[:2], np.divide(size, layout.resized_size))


@pytest.mark.parametrize("resize_mode", ["stretch", "letterbox"])
@pytest.mark.parametrize("size", [(64, 48), (100, 78), (90, 120), (700, 390), (30, 20)])
def test_python_preprocessing_matches_predict(resize_mode, size):
    card, image = build_tiny_network(resize_mode=resize_mode).card, generate_test_image(size)
    pixels, _ = HELPERS["preprocess_image"](image, describe_export(card, "ONNX"))
    np.testing.assert_array_equal(pixels, preprocess_image(image, card).pixels)


@pytest.mark.parametrize(("agnostic", "groups"), [(False, ()), (True, ()), (True, (0, 1, 0))])
def test_python_postprocessing_matches_predict(agnostic, groups):
    suppression = Suppression(iou=0.2, agnostic=agnostic, class_groups=groups)
    network = build_tiny_network(class_thresholds=CLASS_THRESHOLDS, suppression=suppression)
    detector, image = make_torch_detector(network), generate_test_image(network.card.size)
    [boxes], [scores] = map(np.asarray, detector.engine.run(image[None]))
    sidecar, expected = describe_export(network.card, "ONNX"), detector.predict(image)
    names, kept_scores, kept_boxes = zip(
        *HELPERS["select_detections"](boxes, scores, sidecar), strict=True
    )
    assert list(names) == expected.names
    kept_boxes = np.clip(kept_boxes, 0, expected.size * 2)
    assert_detections_close(
        replace(expected, boxes=kept_boxes, scores=np.array(kept_scores)), expected
    )
    assert HELPERS["select_detections"](boxes, scores * 0, sidecar) == []


@pytest.fixture(params=["stretch", "dynamic"])
def network(request):
    network = load_network("bundled")
    network.card = replace(network.card, resize_mode=request.param)
    return network


@pytest.fixture
def image_paths(tmp_path):
    """Return a landscape, a portrait and a large photograph."""
    photographs = files("skimage") / "data"
    cat, astronaut = (Image.open(photographs / f"{name}.png") for name in ("chelsea", "astronaut"))
    images = [cat, astronaut.crop((0, 0, 384, 512)), cat.resize((1600, 1064))]
    for index, image in enumerate(images):
        image.save(tmp_path / f"{index}.png", compress_level=0)
    return sorted(tmp_path.glob("*.png"))


def assert_top_detection_matches_predict(text, model, image_path):
    expected = multibox.load(model, precision="fp32").predict(image_path)
    name, *values = text.splitlines()[0].rsplit(" ", 5)
    assert name == expected.names[0]
    assert float(values[0]) == pytest.approx(expected.scores[0], abs=0.02)
    np.testing.assert_allclose(np.array(values[1:], float), expected.boxes[0], atol=1)


@pytest.mark.slow
@pytest.mark.skipif(not OPENCV_PROGRAM.exists(), reason="run `make test-examples`")
def test_opencv_program_matches_predict(network, image_paths, tmp_path):
    model = multibox.export(network, out=tmp_path / "model.onnx", layout="yolo").path
    for image_path in image_paths:
        text = subprocess.check_output([OPENCV_PROGRAM, model, image_path], text=True)
        assert_top_detection_matches_predict(text, model, image_path)


@pytest.mark.slow
@pytest.mark.skipif(not NODE_MODULES.exists(), reason="run `make test-examples`")
def test_web_page_matches_predict(network, image_paths, tmp_path):
    command, results = make_chromium_command(tmp_path / "profile"), Queue()
    multibox.export(network, out=tmp_path / "model.onnx", nms=True)
    shutil.copy(EXAMPLES / "web" / "detector.js", tmp_path)
    (tmp_path / "node_modules").symlink_to(NODE_MODULES)
    driver = PAGE_DRIVER.replace("IMAGES", json.dumps([path.name for path in image_paths]))
    page = (EXAMPLES / "web" / "index.html").read_text("utf-8")
    (tmp_path / "index.html").write_text(page + driver, "utf-8")

    class Handler(SimpleHTTPRequestHandler):
        def do_POST(self):
            results.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with subprocess.Popen([*command, f"http://127.0.0.1:{server.server_port}/"]) as browser:
            try:
                texts = results.get(timeout=200)
            finally:
                browser.terminate()
                server.shutdown()
    for text, image_path in zip(texts, image_paths, strict=True):
        assert_top_detection_matches_predict(text, network, image_path)
