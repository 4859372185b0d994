"""The ML backend, against a mock Label Studio. `tests/label_studio` uses a real one."""

import json
import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from support.inference import BlobEngine
from support.label_studio import encode_blob_image
from support.serving import IMAGE, send_request, wait_until

import multibox
from multibox import MultiboxError
from multibox.data.loading import load_dataset
from multibox.serving.label_studio import client as client_module
from multibox.serving.label_studio.backend import LabelStudioBackend
from multibox.serving.label_studio.client import LabelStudioClient
from multibox.serving.label_studio.retraining import Retrainer, RetrainingOptions

PROJECT, TOKEN = "1.1798761600", "Token secret"
CONFIG = """<View><Image name="photo" value="$url"/><RectangleLabels name="boxes" toName="photo">
<Label value="Red" alias="r"/><Label value="cat"/></RectangleLabels></View>"""
RED_REGION = {"x": 10, "y": 10, "width": 20, "height": 40, "rotation": 0, "rectanglelabels": ["r"]}
# Stands in for `multibox train DATA --out RUN`. Its model file is a copy of the labels.
TRAIN_SCRIPT = """
import json, os, shutil, sys
_, data, _, run = sys.argv
os.mkdir(run)
shutil.copy(f"{data}/tasks.json", f"{run}/model.safetensors")
paths = [f"images/{name}" for name in os.listdir(f"{data}/images")]
json.dump({"train": paths[1:], "val": paths[:1]}, open(f"{run}/split.json", "w"))
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, server = urlsplit(self.path), self.server
        server.requests.append((url.path, self.headers["Authorization"]))
        content = server.routes.get(unquote(url.path))
        if url.path == "/api/tasks/":
            page, size = (int(parse_qs(url.query)[key][0]) for key in ("page", "page_size"))
            content = {
                "tasks": server.tasks[(page - 1) * size :][:size],
                "total": len(server.tasks),
            }
        self.send_response(404 if content is None else 302 if isinstance(content, str) else 200)
        if isinstance(content, str):
            self.send_header("Location", content)
        self.end_headers()
        self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def start_mock(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")

    def start():
        server = cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.url, server.requests, server.tasks = f"http://127.0.0.1:{server.server_port}", [], []
        server.routes = {"/data/a b.png": IMAGE, "/api/projects/1/": {"label_config": CONFIG}}
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        cleanup.callback(server.shutdown)
        return server

    with ExitStack() as cleanup:
        yield start


@pytest.fixture
def studio(start_mock):
    return start_mock()


@pytest.fixture
def start_backend(studio, start_server):
    def start(retrainer=None, image_origins=(), defaults=None):
        client = LabelStudioClient(studio.url, "secret", image_origins)
        detector = multibox.Detector(BlobEngine())
        backend = LabelStudioBackend(client, detector, defaults or {}, 1e5, retrainer)
        return start_server(backend=backend).port

    return start


@pytest.fixture
def start_retrainer(studio, tmp_path):
    def start(base_classes=("a", "b", "c"), new_classes=("r", "b", "c"), script=TRAIN_SCRIPT):
        command = [sys.executable, "-S", "-c", script]
        options = RetrainingOptions(tmp_path, command, lambda _: make_detector(new_classes), 1e5, 0)
        client = LabelStudioClient(studio.url, "secret")
        return cleanup.enter_context(
            closing(Retrainer(client, make_detector(base_classes), options))
        )

    with ExitStack() as cleanup:
        yield start


def make_detector(classes):
    engine = BlobEngine()
    engine.card = replace(engine.card, classes=classes)
    return multibox.Detector(engine)


def post_json(port, target, **body):
    return send_request(port, target, json.dumps(body), {"Content-Type": "application/json"})


def request_predictions(port, *urls):
    tasks = [{"id": index, "data": {"url": url}} for index, url in enumerate(urls)]
    status, body = post_json(port, "/predict", project=PROJECT, label_config=CONFIG, tasks=tasks)
    assert status == 200
    return body["results"]


def annotate_images(studio, count):
    size = {"original_width": 200, "original_height": 100}
    results = [
        {"type": "rectanglelabels", "from_name": name, "value": RED_REGION, **size}
        for name in ("boxes", "another_tag")
    ]
    for index in range(len(studio.tasks), len(studio.tasks) + count):
        url = f"/data/{index}.png"
        studio.routes[url] = encode_blob_image(url, [20, 10, 60, 50])
        studio.tasks.append(
            {"id": index, "data": {"url": url}, "annotations": [{"result": results}]}
        )


def test_prediction_uses_the_tags_and_labels_of_the_project(studio, start_backend):
    port = start_backend()
    status, setup = post_json(port, "/setup", project=PROJECT, schema=CONFIG)
    [[prediction]] = request_predictions(port, "/data/a b.png")
    assert (status, prediction["model_version"]) == (200, setup["model_version"])
    [result] = prediction["result"]  # the project has no label for the blue box
    assert (result["from_name"], result["to_name"]) == ("boxes", "photo")
    assert (result["value"], result["score"]) == (RED_REGION, pytest.approx(0.9))
    assert studio.requests == [("/data/a%20b.png", TOKEN)]
    assert len(send_request(port, body=IMAGE)[1]["detections"]) == 2
    assert request_predictions(start_backend(defaults={"classes": ["blue"]}), "/data/a") == [[]]


@pytest.mark.parametrize(
    ("name", "orientation", "expected"),
    [
        ("a.jpg", 6, (8, 8, 20, 40, 200)),
        ("a.webp", 6, (8, 72, 40, 20, 100)),
        ("a.webp", 3, (72, 52, 20, 40, 200)),
    ],
)
def test_boxes_match_the_image_as_displayed(studio, start_backend, name, orientation, expected):
    studio.routes["/data/a"] = encode_blob_image(name, [16, 8, 56, 48], orientation)
    [result] = request_predictions(start_backend(), "/data/a")[0][0]["result"]
    assert (*list(result["value"].values())[:4], result["original_width"]) == expected


def test_only_configured_origins_are_requested(studio, start_mock, start_backend, caplog):
    allowed, other = start_mock(), start_mock()
    studio.routes["/tasks/1/resolve/"] = f"{allowed.url}/data/a%20b.png"
    results = request_predictions(
        start_backend(image_origins=[allowed.url]),
        f"{allowed.url}/data/a b.png",
        "s3://bucket/a.png",
        f"{other.url}/data/a b.png",
        f"{other.url.removeprefix('http:')}/data/a b.png",
        "/api/projects/1/",
    )
    assert list(map(len, results)) == [1, 1, 0, 0, 0]
    assert f"--image-origins {other.url}" in caplog.text
    assert allowed.requests == [("/data/a%20b.png", None)] * 2  # without the token
    assert (studio.requests, other.requests) == ([("/tasks/1/resolve/", TOKEN)], [])


def test_redirects_stay_within_the_configured_origins(studio, start_mock):
    allowed, other = start_mock(), start_mock()
    client = LabelStudioClient(studio.url, "secret", [allowed.url])
    for server in (studio, allowed):
        server.routes["/data/moved"] = f"{allowed.url}/data/a%20b.png"
        server.routes["/data/external"] = f"{other.url}/data/a%20b.png"
        assert client.fetch_image(1, f"{server.url}/data/moved", 1e5) == IMAGE
        with pytest.raises(MultiboxError, match="not in --image-origins"):
            client.fetch_image(1, f"{server.url}/data/external", 1e5)
    assert other.requests == []
    studio.routes["/tasks/1/resolve/"] = f"{other.url}/data/a%20b.png"
    assert client.fetch_image(1, "s3://bucket/a.png", 1e5) == IMAGE


def test_token_for_a_loopback_server_bypasses_the_proxy(studio, start_mock, monkeypatch):
    proxy = start_mock()
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", "")
    assert LabelStudioClient(studio.url, "secret").fetch_label_config(1) == CONFIG
    assert proxy.requests == []


def test_only_file_paths_are_requested_with_the_token(studio):
    client = LabelStudioClient(f"{studio.url}/studio", "secret")
    for path in ("/data/../api/a", "/data/%2e%2e%2Fapi/a", "/api/data/a", "/studio/api/data/a"):
        with pytest.raises(MultiboxError, match="is not a file of"):
            client.fetch_image(1, studio.url + path, 1e5)
    assert studio.requests == []
    studio.routes["/studio/data/a"] = IMAGE
    assert client.fetch_image(1, "/studio/data/a", 1e5) == IMAGE


def test_failed_tasks_do_not_affect_the_others(studio, start_backend, caplog):
    studio.routes |= {"/data/text": b"text", "/data/large": bytes(200_000)}
    urls = "/data/missing", "/data/text", "/data/large", None, "/data/a b.png"
    assert list(map(len, request_predictions(start_backend(), *urls))) == [0, 0, 0, 0, 1]
    assert "404" in caplog.text
    assert "--max-megabytes" in caplog.text


def test_invalid_setup_states_the_cause(start_backend, start_server):
    port = start_backend()
    for target_port, project, schema, message in [
        (port, PROJECT, "<View/>", "needs a <RectangleLabels>"),
        (port, PROJECT, "<View>", "invalid XML"),
        (port, "../1.1", CONFIG, "project"),
        (start_server().port, PROJECT, CONFIG, "--label-studio URL"),
    ]:
        status, body = post_json(target_port, "/setup", project=project, schema=schema)
        assert (status, message in body["detail"]) == (400, True)


def test_personal_access_token_is_exchanged_once(studio, monkeypatch):
    monkeypatch.delenv("LABEL_STUDIO_API_KEY", raising=False)
    with pytest.raises(MultiboxError, match="requires LABEL_STUDIO_API_KEY"):
        LabelStudioClient.from_options(studio.url, None)
    monkeypatch.setenv("LABEL_STUDIO_API_KEY", "a.b.c")
    with pytest.raises(MultiboxError, match="must be a URL"):
        LabelStudioClient.from_options("localhost:8080", None)
    studio.routes |= {"/api/token/refresh/": {"access": "new"}, "/api/current-user/whoami": {}}
    monkeypatch.setattr(client_module, "_ACCESS_TOKEN_SECONDS", 1e6)
    LabelStudioClient.from_options(studio.url, None).fetch_label_config(1)
    assert [token for _, token in studio.requests] == [None, "Bearer new", "Bearer new"]


def test_retraining_follows_the_annotations(studio, start_retrainer, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(client_module, "_PAGE_SIZE", 4)
    retrainer, dataset_directory = start_retrainer(), tmp_path / f"project-{PROJECT}" / "dataset"
    annotate_images(studio, 9)
    retrainer.update_project(PROJECT)
    assert not retrainer.models

    annotate_images(studio, 4)
    studio.tasks[0]["annotations"] = [{"result": []}]
    studio.tasks[1]["annotations"][0]["was_cancelled"] = True
    retrainer.update_project(PROJECT)
    counts = sorted(len(sample.boxes) for sample in load_dataset(dataset_directory).samples)
    assert counts == [0] + [1] * 11
    version = retrainer.models[PROJECT].version

    restarted = start_retrainer()
    restarted.update_project(PROJECT)
    assert (restarted.models[PROJECT].version, caplog.text.count("training on")) == (version, 1)

    del studio.tasks[-1]
    restarted.update_project(PROJECT)
    assert restarted.models[PROJECT].version != version
    assert len(list(dataset_directory.glob("images/*"))) == 12


@pytest.mark.parametrize(
    ("base_classes", "new_classes", "is_served"),
    [("rbc", "abr", False), ("abr", "rbc", True)],
)
def test_new_model_must_beat_the_base(
    studio, start_retrainer, base_classes, new_classes, is_served
):
    annotate_images(studio, 10)
    retrainer = start_retrainer(tuple(base_classes), tuple(new_classes))
    retrainer.update_project(PROJECT)
    assert (PROJECT in retrainer.models) == is_served


def test_base_replaces_the_model_of_outdated_annotations(studio, start_retrainer, tmp_path):
    annotate_images(studio, 10)
    start_retrainer().update_project(PROJECT)
    content = (path := tmp_path / f"project-{PROJECT}" / "model.safetensors").read_bytes()
    annotate_images(studio, 1)
    retrainer = start_retrainer(tuple("rbc"), tuple("abr"))
    retrainer.update_project(PROJECT)
    assert (retrainer.models, start_retrainer().models) == ({}, {})
    assert path.with_stem("previous").read_bytes() == content


def test_failed_run_is_reported_once(studio, start_retrainer):
    annotate_images(studio, 10)
    retrainer = start_retrainer(script="raise SystemExit('out of memory')")
    with pytest.raises(MultiboxError, match="status 1: out of memory"):
        retrainer.update_project(PROJECT)
    retrainer.update_project(PROJECT)
    assert not retrainer.models


@pytest.mark.parametrize(
    ("target", "body"),
    [
        ("/setup", {"project": PROJECT, "schema": CONFIG}),
        (
            "/webhook",
            {
                "action": "ANNOTATION_CREATED",
                "project": {"id": 1, "created_at": "2027-01-01T00:00:00Z"},
            },
        ),
    ],
)
def test_requests_start_retraining(studio, start_retrainer, start_backend, target, body):
    annotate_images(studio, 10)
    port = start_backend(retrainer := start_retrainer())
    assert post_json(port, target, **body)[0] == 200
    wait_until(lambda: retrainer.models)
    [[prediction]] = request_predictions(port, "/data/a b.png")
    assert prediction["model_version"] == retrainer.models[PROJECT].version
    assert prediction["result"][0]["value"] == RED_REGION


def test_close_stops_a_run_in_progress(studio, start_retrainer, tmp_path):
    annotate_images(studio, 10)
    retrainer = start_retrainer(script=TRAIN_SCRIPT + "import time; time.sleep(1000)")
    retrainer.request_update(PROJECT)
    wait_until(lambda: list(tmp_path.glob("*/run/model.safetensors")))
    retrainer.close()
    assert not retrainer.models
