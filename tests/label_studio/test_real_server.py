"""The import, the ML backend and the exports, with a real Label Studio and a real browser."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from support.inference import BlobEngine
from support.label_studio import IMAGES, make_drafts
from support.serving import run_server

import multibox
from multibox.data.formats.label_studio_writer import format_results
from multibox.data.loading import load_dataset
from multibox.serving.access import AccessPolicy
from multibox.serving.label_studio.backend import LabelStudioBackend
from multibox.serving.label_studio.client import LabelStudioClient

pytestmark = pytest.mark.timeout(1200)

MAX_SCREEN_ERROR = 0.01  # as a fraction of the displayed image's longer side


def make_label_config(classes):
    labels = "".join(f'<Label value="{name}"/>' for name in classes)
    return (
        '<View><Image name="photo" value="$photo"/>'
        f'<RectangleLabels name="boxes" toName="photo">{labels}</RectangleLabels></View>'
    )


def upload_images(studio, project_id, paths):
    """Return the task id of each image."""
    return [
        studio.call_api(
            "POST",
            f"projects/{project_id}/import?return_task_ids=true",
            files={"file": (path.name, path.read_bytes())},
        )["task_ids"][0]
        for path in paths
    ]


def assert_boxes_enclose_the_objects(tasks):
    for task in tasks:
        assert task["labels"] == ["red"]
        error = abs(np.subtract(task["boxes"][0], task["object"])).max()
        side = max(task["canvas"]["width"], task["canvas"]["height"])
        print(f"{task['data']}: off by {error:.1f} of {side:.0f} screen pixels")
        assert error <= MAX_SCREEN_ERROR * side


def assert_has_the_true_boxes(dataset, image_count):
    """Exports and uploads add a prefix to a file's name, and replace its special characters."""
    assert len(dataset.samples) == image_count
    true_boxes = np.array([box for box, _ in IMAGES.values()])
    errors = np.array([abs(true_boxes - sample.boxes).max(1) for sample in dataset.samples])
    assert errors.min(1).max() <= 2
    assert len(set(errors.argmin(1))) == image_count


def test_imported_drafts_are_displayed_and_the_exports_train(studio, tmp_path):
    root = studio.document_root
    multibox.convert(make_drafts(tmp_path).out, to="label-studio", out=root)
    project_id = studio.create_project((root / "label_config.xml").read_text())
    storage = {"project": project_id, "path": str(root / "images")}
    studio.call_api("POST", "storages/localfiles/", json=storage)
    files = {"file": ("tasks.json", (root / "tasks.json").read_bytes())}
    counts = studio.call_api("POST", f"projects/{project_id}/import", files=files)
    assert (counts["prediction_count"], counts["annotation_count"]) == (len(IMAGES), 0)

    assert_boxes_enclose_the_objects(studio.review_in_browser(project_id, len(IMAGES), tmp_path))

    studio.export_project(project_id, "JSON", root / "export.json")
    assert_has_the_true_boxes(load_dataset(root), len(IMAGES))
    for export_type in ("COCO", "YOLO"):
        archive = studio.export_project(project_id, export_type, tmp_path / f"{export_type}.zip")
        dataset = load_dataset(archive, multibox.Reading(images=root / "images"))
        assert_has_the_true_boxes(dataset, len(IMAGES))
    assert multibox.train(root, epochs=1, out=tmp_path / "run").finished


def test_backend_predictions_are_displayed(studio, tmp_path):
    make_drafts(tmp_path)
    paths = [tmp_path / "photos" / name for name in IMAGES if not name.endswith(".tiff")]
    project_id = studio.create_project(make_label_config(["red"]))
    upload_images(studio, project_id, paths)
    client = LabelStudioClient(studio.url, studio.legacy_token)
    backend = LabelStudioBackend(client, multibox.Detector(BlobEngine()), {}, 1e6, None)
    with run_server(access=AccessPolicy(api_key="key"), backend=backend) as server:
        body = {"project": project_id, "url": f"http://127.0.0.1:{server.port}", "title": "blobs"}
        body |= {"auth_method": "BASIC_AUTH", "basic_auth_user": "any", "basic_auth_pass": "key"}
        studio.call_api("POST", "ml/", json=body)
        assert_boxes_enclose_the_objects(studio.review_in_browser(project_id, len(paths), tmp_path))
    archive = studio.export_project(project_id, "COCO_WITH_IMAGES", tmp_path / "export.zip")
    assert_has_the_true_boxes(load_dataset(archive), len(paths))
    assert multibox.train(archive, epochs=1, out=tmp_path / "run").finished


def test_serve_learns_new_classes_from_submitted_annotations(studio, shapes, tmp_path):
    dataset = load_dataset(shapes)
    train, test = dataset.split("train"), dataset.split("test")
    project_id = studio.create_project(make_label_config(dataset.classes))
    train_ids = upload_images(studio, project_id, [sample.path for sample in train])
    test_ids = upload_images(studio, project_id, [sample.path for sample in test])
    token = studio.call_api("POST", "token/")["token"]  # a personal access token
    command = [sys.executable, "-m", "multibox", "serve", "--port", "0", "--out", tmp_path]
    with subprocess.Popen(
        [*command, "--label-studio", studio.url],
        env=os.environ | {"LABEL_STUDIO_API_KEY": token, "COLUMNS": "1000"},
        stderr=subprocess.PIPE,
        text=True,
    ) as server:
        try:
            for task_id, sample in zip(train_ids, train, strict=True):
                names = [dataset.classes[label] for label in sample.labels]
                results = format_results(sample.boxes, names, sample.size, "boxes", "photo")
                studio.call_api("POST", f"tasks/{task_id}/annotations/", json={"result": results})
            url = wait_for_log(server, r"http://\S+")
            studio.call_api("POST", "ml/", json={"project": project_id, "url": url, "title": "m"})
            wait_for_log(server, f"training on {len(train)} annotated images")
            assert not studio.call_api("GET", f"tasks/{test_ids[0]}/")["predictions"]
            wait_for_log(server, "now serving")
            tasks = [studio.call_api("GET", f"tasks/{task_id}/") for task_id in test_ids]
        finally:
            server.terminate()
    assert server.returncode == 0

    detector = multibox.load(next(tmp_path.glob("project-*/model.safetensors")))
    for task, sample in zip(tasks, test, strict=True):
        [prediction], detections = task["predictions"], detector.predict(sample.path)
        assert prediction["model_version"].startswith("retrained-")
        assert [r["value"]["rectanglelabels"][0] for r in prediction["result"]] == detections.names
    assert any(task["predictions"][0]["result"] for task in tasks)


def wait_for_log(process, pattern):
    """Return the next match of `pattern` in the log of `process`."""
    for line in process.stderr:
        print(line, end="")
        assert "not retrained" not in line
        if match := re.search(pattern, line):
            return match[0]
    return pytest.fail(f"The server exited before logging {pattern!r}.")
