import json
import re
import signal
import socket
import subprocess
import sys
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from io import BytesIO
from urllib.parse import parse_qsl

import numpy as np
import pytest
from PIL import Image
from support.inference import BlobEngine, draw_blobs
from support.serving import (
    FILE_PART,
    FORM_HEADERS,
    IMAGE,
    begin_upload,
    connect,
    make_form,
    make_png_with_size,
    read_response,
    send_raw_request,
    send_request,
    wait_until,
)

import multibox
from multibox.images.decode import read_image
from multibox.images.encode import encode_image
from multibox.images.inputs import generate_test_image
from multibox.inference.records import format_record


def send_form(port, query, fields):
    """Send `IMAGE` in a form, with `fields` given in the syntax of a query string."""
    parts = [
        (f'{name}"', value.encode()) for name, value in parse_qsl(fields, keep_blank_values=True)
    ]
    body = make_form(*parts[:1], FILE_PART, *parts[1:])
    return send_request(port, f"/predict?{query}", body, FORM_HEADERS)


def encode_two_page_tiff():
    buffer, page = BytesIO(), Image.new("RGB", (8, 8))
    page.save(buffer, "TIFF", save_all=True, append_images=[page])
    return buffer.getvalue()


def test_raw_body_and_form_return_the_predict_record(start_server):
    port = start_server().port
    expected = json.loads(format_record("upload", multibox.Detector(BlobEngine()).predict(IMAGE)))
    assert [detection["box"] for detection in expected["detections"]] == [
        [20, 10, 60, 50],
        [100, 40, 180, 90],
    ]
    curl_headers = {"Content-Type": "application/x-www-form-urlencoded"}
    assert send_request(port, body=IMAGE, headers=curl_headers) == (200, expected)
    assert send_request(port, body=iter([IMAGE[:50], IMAGE[50:]])) == (200, expected)  # in chunks
    body = make_form(('photo"; filename="café.png"', IMAGE))
    assert send_request(port, body=body, headers=FORM_HEADERS) == (
        200,
        expected | {"image": "café.png"},
    )


def test_options_are_read_from_the_query_and_the_form(start_server):
    port = start_server().port

    def get_labels(response):
        return [detection["label"] for detection in response[1]["detections"]]

    for options, labels in [
        ("score=0.8", ["red"]),
        ("max_detections=1", ["red"]),
        ("classes=blue&classes=green", ["blue"]),
        ("score=0&iou=1", ["red", "blue"]),
    ]:
        assert get_labels(send_request(port, f"/predict?{options}", IMAGE)) == labels
        assert get_labels(send_form(port, "", options)) == labels
        assert get_labels(send_form(port, options, options)) == labels
    assert get_labels(send_form(port, "classes=red", "classes=blue")) == ["red", "blue"]
    assert get_labels(send_form(port, "score=0.8", "score=&classes=")) == ["red"]  # blank inputs


def test_class_thresholds_apply_unless_a_score_is_given(start_server):
    engine = BlobEngine()
    engine.card = replace(engine.card, class_thresholds={"red": 0.95})

    def get_labels(port, query=""):
        return [
            row["label"] for row in send_request(port, f"/predict{query}", IMAGE)[1]["detections"]
        ]

    port = start_server(engine).port
    assert (get_labels(port), get_labels(port, "?score=0.8")) == (["blue"], ["red"])
    assert send_request(port, "/health")[1]["thresholds"] == {
        "red": 0.95,
        "green": 0.3,
        "blue": 0.3,
    }
    assert get_labels(start_server(engine, defaults={"score": 0.5}).port) == ["red", "blue"]


def test_invalid_request_options_are_named(start_server):
    port = start_server().port
    unknown_message = (
        "conf: Unknown option. Choose from: score, iou, max_detections, agnostic_nms, classes."
    )
    for query, fields, message in [
        ("conf=0.5", "", unknown_message),
        ("", "conf=0.5", unknown_message),
        ("", "score=90", "score: Input should be less than or equal to 1."),
        ("score=0.5", "score=0.9", "score: Given as both 0.5 and 0.9."),
    ]:
        assert send_form(port, query, fields) == (422, {"detail": message})
    curl_headers = {"Content-Type": "application/x-www-form-urlencoded"}
    status, error = send_request(port, body=IMAGE + b"&score=0.9", headers=curl_headers)
    assert (status, error["detail"][:6]) == (422, "score:")


def test_annotate_keeps_the_resolution_and_preview_limits_it(start_server):
    port = start_server().port
    photo = encode_image(draw_blobs((3000, 600), (300, 120, 900, 480)), ".jpg")
    detections = multibox.Detector(BlobEngine()).predict(photo)
    assert len(detections) == 1

    status, headers, annotated = send_raw_request(port, "/annotate", photo)
    assert (status, headers["Content-Type"]) == (200, "image/jpeg")
    assert annotated == encode_image(np.asarray(detections.draw(photo)), ".jpg")

    result = send_request(port, "/preview", photo)[1]
    assert result["record"] == send_request(port, body=photo)[1]
    assert read_image(b64decode(result["preview"].partition(",")[2])).size == (2048, 410)


def test_concurrent_clients_get_their_own_results(start_server):
    port = start_server().port
    boxes = [[left, 10, left + 20, 50] for left in range(48)]
    images = [encode_image(draw_blobs((100, 100), box), ".png") for box in boxes]
    with ThreadPoolExecutor(16) as clients:
        records = list(clients.map(lambda image: send_request(port, body=image)[1], images))
    assert [record["detections"][0]["box"] for record in records] == boxes


def test_bad_requests_get_json_errors_and_the_server_keeps_running(start_server, tmp_path):
    port = start_server(max_megabytes=0.01, max_megapixels=1, max_requests=1).port
    (path := tmp_path / "real.png").write_bytes(IMAGE)
    for query, body, headers, status, reason in [
        ("", b"", None, 400, "No image"),
        ("", b"junk", None, 400, "not a readable image"),
        ("", IMAGE[:100], None, 400, "not a readable image"),
        ("", encode_two_page_tiff(), None, 400, "one page per request"),
        ("", bytes(path), None, 400, "not a readable image"),
        ("", f"http://127.0.0.1:{port}/".encode(), None, 400, "not a readable image"),
        ("", make_form(('file"', bytes(path))), FORM_HEADERS, 400, "No image"),
        ("", make_form((f'file"; filename="{path}"', b"")), FORM_HEADERS, 400, "No image"),
        ("", make_form(FILE_PART, FILE_PART), FORM_HEADERS, 400, "Too many files"),
        ("", make_form(('file"', bytes(2000))), FORM_HEADERS, 400, "with a file name"),
        ("", make_form(FILE_PART)[:-20], FORM_HEADERS, 400, "No image"),
        ("", b"junk", FORM_HEADERS, 400, "Invalid form"),
        ("", IMAGE, {"Content-Type": "multipart/form-data"}, 400, "boundary"),
        ("", bytes(10_001), None, 413, "0.01 MB"),
        ("", iter([bytes(6000)] * 2), None, 413, "0.01 MB"),
        ("", iter([make_form((FILE_PART[0], bytes(10_001)))]), FORM_HEADERS, 413, "0.01 MB"),
        ("", make_png_with_size(2000, 1000), None, 413, "2000 x 1000"),
        ("", make_png_with_size(60_000, 60_000), None, 413, "pixels"),
        ("classes=rde", IMAGE, None, 400, "Did you mean 'red'"),
        ("score=2", IMAGE, None, 422, "score: "),
        ("score=nan", IMAGE, None, 422, "score: "),
        (f"path={path}", IMAGE, None, 422, "path: "),
    ]:
        actual_status, error = send_request(port, f"/predict?{query}", body, headers)
        assert (actual_status, reason in error["detail"]) == (status, True), error
    assert send_request(port, body=IMAGE)[0] == 200


def test_openapi_document_is_complete_and_docs_pages_are_disabled(start_server):
    port = start_server().port
    document = send_request(port, "/openapi.json")[1]
    paths, schemas = document["paths"], document["components"]["schemas"]
    references = set(re.findall(r"#/components/schemas/(\w+)", json.dumps(document)))
    assert {"ImageRecord", "DetectionRecord"} <= references <= schemas.keys()
    record = send_request(port, body=IMAGE)[1]
    assert record.keys() == set(schemas["ImageRecord"]["required"])
    assert record["detections"][0].keys() == set(schemas["DetectionRecord"]["required"])
    assert set(paths) == {"/predict", "/annotate", "/health"}
    assert set(map(int, paths["/predict"]["post"]["responses"])) == {
        200,
        400,
        401,
        403,
        408,
        413,
        422,
        503,
    }
    assert [send_request(port, page)[0] for page in ("/docs", "/redoc", "/index.html")] == [404] * 3


def test_invalid_options_are_reported():
    with socket.create_server(("127.0.0.1", 0)) as occupied:
        for options, message in [
            ({"port": occupied.getsockname()[1]}, "Cannot listen on 127.0.0.1, port"),
            ({"port": 70_000}, "--port must be from"),
            ({"host": ""}, "--host is empty"),
            ({"score": 30}, "--score must be"),
            ({"max_requests": 0}, "--max-requests must be above 0"),
            ({"cors": ["localhost:3000"]}, "--cors must be an origin"),
            ({"cors": ["https://app.test/page"]}, "--cors must be an origin"),
            ({"allowed_hosts": ["https://app.test"]}, "--allowed-hosts must be a name"),
            ({"model": "absent.onnx", "port": 0}, "no such model"),
        ]:
            with pytest.raises(multibox.MultiboxError, match=message):
                multibox.serve(**options)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch")
def test_command_listens_on_loopback_and_drains_requests_on_sigterm():
    photo = encode_image(generate_test_image((320, 240)), ".jpg")
    command = [sys.executable, "-m", "multibox", "serve", "--port", "0", "--device", "cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = int(server.stderr.readline().split("http://127.0.0.1:")[1].split()[0])
            with connect(port) as connection:
                begin_upload(connection, len(photo), photo[:100])
                assert send_request(port, "/health")[0] == 200
                server.send_signal(signal.SIGTERM)
                wait_until(lambda: is_connection_refused(port))
                connection.send(photo[100:])
                status, record = read_response(connection)
            assert (status, record["width"]) == (200, 320)
            assert (server.wait(30), server.stderr.read()) == (0, "")
        finally:
            server.kill()


def is_connection_refused(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0
