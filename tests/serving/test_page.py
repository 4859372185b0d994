import json
import subprocess
from base64 import b64decode
from dataclasses import replace
from html import unescape
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from fastapi import Request
from fastapi.responses import FileResponse, Response
from PIL import ExifTags, Image
from support.browser import make_chromium_command
from support.inference import BlobEngine, draw_blobs
from support.serving import BLUE_BOX, IMAGE, PIXELS, RED_BOX, run_server

import multibox
from multibox.images.decode import read_image
from multibox.images.encode import encode_image
from multibox.serving.access import AccessPolicy

MARKUP = "</script><img src=x onerror='top.markupRan=true'>"
TEST_DIRECTORY = Path(__file__).parent


def encode_rotated_webp(pixels):
    buffer, exif = BytesIO(), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(pixels)).save(buffer, "WEBP", lossless=True, exif=exif)
    return buffer.getvalue()


FILES = {
    "photo.png": IMAGE,
    "photo.tiff": encode_image(PIXELS, ".tiff"),
    "rotated.webp": encode_rotated_webp(PIXELS),
    "rotated.heic": (TEST_DIRECTORY.parent / "images/rotated.heic").read_bytes(),
    "green.png": encode_image(draw_blobs((200, 100), RED_BOX, label=1), ".png"),
    "junk.png": b"junk",
    "oversized.png": bytes(200_000),
}


def create_engine():
    engine = BlobEngine()
    engine.card = replace(
        engine.card, classes=("red", "green", MARKUP), class_thresholds={"green": 0.85}
    )
    return engine


@pytest.fixture(scope="module")
def observed(tmp_path_factory):
    """Run page_probe.html in Chromium, against a server with an API key."""
    profile_directory = tmp_path_factory.mktemp("profile")
    command = make_chromium_command(profile_directory, "virtual-time-budget=60000", "dump-dom")
    downloads = []

    async def record_download(request: Request):
        downloads.append(await request.body())

    access = AccessPolicy(api_key="test-key")
    with run_server(create_engine(), access, max_megabytes=0.1) as (app, _, port):
        app.get("/probe")(lambda: FileResponse(TEST_DIRECTORY / "page_probe.html"))
        app.get("/files/{name}")(lambda name: Response(FILES[name]))
        app.post("/downloads")(record_download)
        url = f"http://user:test-key@127.0.0.1:{port}/probe"
        result = subprocess.run([*command, url], capture_output=True, check=True, timeout=120)
    observed = json.loads(unescape(result.stdout.decode().split("RESULT")[1]))
    assert "exception" not in observed
    return observed | {"port": port, "downloads": downloads}


def test_page_draws_and_filters_detections(observed):
    expected_boxes = [["red 0.90", *RED_BOX], [f"{MARKUP} 0.70", *BLUE_BOX]]
    for name in ["photo.png", "photo.tiff", "rotated.webp"]:
        assert observed["images"][name]["boxes"] == expected_boxes
    assert (observed["raised"], observed["filtered"]) == ([1, "1 object"], 0)
    assert set(observed["hosts"]) == {f"127.0.0.1:{observed['port']}"}
    assert not observed["overflows"]
    assert not observed["markupRan"]


def test_page_uses_class_thresholds_until_the_slider_moves(observed):
    assert observed["greenCounts"] == [0, 1]


def test_page_displays_every_format_upright(observed):
    for name in ["photo.tiff", "rotated.webp", "rotated.heic"]:
        displayed = read_image(b64decode(observed["images"][name]["pixels"].partition(",")[2]))
        expected = read_image(encode_image(read_image(FILES[name]).pixels, ".jpg"))
        assert displayed.size == expected.size
        assert np.abs(displayed.pixels - expected.pixels.astype(int)).mean() < 1


def test_refused_file_clears_the_previous_result(observed):
    for name, reason in [("junk.png", "not a readable image"), ("oversized.png", "0.1 MB")]:
        state = observed["refused"][name]
        assert reason in state["error"]
        assert (state["visible"], state["leftovers"]) == (["#dropzone"], 0)
    assert observed["recovered"] == [2, True]


def test_saved_image_has_the_displayed_detections(observed):
    detections = multibox.Detector(create_engine()).predict(PIXELS)
    assert observed["savedName"] == "photo-annotated.jpg"
    assert observed["downloads"] == [
        encode_image(shown.draw(PIXELS), ".jpg")
        for shown in (detections, detections[1:], detections[:0])
    ]
