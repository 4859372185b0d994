"""The Ultralytics NDJSON reader."""

import json
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import pytest
from support.datasets import BOX, IMAGE, get_boxes, get_split_paths, write_and_load, write_files

from multibox.utils.errors import MultiboxError

BOXES = {"boxes": [[0, 0.3, 0.5, 0.4, 0.5]]}


def make_export(*records):
    header = {"type": "dataset", "class_names": {"0": "cat"}}
    defaults = {"type": "image", "file": "a.jpg", "split": "train", "annotations": BOXES}
    return {"x.ndjson": "\n".join(map(json.dumps, [header, *(defaults | r for r in records)]))}


@pytest.mark.parametrize(
    "annotations",
    [
        {"bboxes": BOXES["boxes"]},
        {"pose": [[0, 0.3, 0.5, 0.4, 0.5, 0.2, 0.3, 2]]},
        {"segments": [[0, 0.1, 0.25, 0.5, 0.3, 0.2, 0.75]]},
        {"obb": [[0, 0.1, 0.5, 0.3, 0.25, 0.5, 0.5, 0.3, 0.75]]},
    ],
)
def test_each_task_gives_boxes(tmp_path, annotations):
    dataset = write_and_load(tmp_path, {"a.jpg": IMAGE} | make_export({"annotations": annotations}))
    assert (get_boxes(dataset), dataset.classes) == ([BOX], ("cat",))


def test_name_shared_by_splits_is_paired_within_its_split(tmp_path):
    images = {"images/train/a.jpg": IMAGE, "images/val/a.jpg": IMAGE}
    dataset = write_and_load(
        tmp_path, images | make_export({}, {"split": "val"}, {"split": "test"})
    )
    assert get_split_paths(dataset) == {
        "train": ["images/train/a.jpg"],
        "val": ["images/val/a.jpg"],
    }


def test_images_are_downloaded_once_and_only_on_request(tmp_path):
    remote = write_files(tmp_path / "remote", {"1.jpg": IMAGE})
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=remote)
    ) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        files = make_export({"url": f"{url}/1.jpg?signature=secret"})
        with pytest.raises(MultiboxError, match="--download-images"):
            write_and_load(tmp_path / "data", files)
        assert get_boxes(write_and_load(tmp_path / "data", files, download_images=True)) == [BOX]
        expired = make_export({"url": f"{url}/2.jpg?signature=secret"})
        with pytest.raises(
            MultiboxError, match=r"cannot download a\.jpg \(HTTP Error 404"
        ) as error:
            write_and_load(tmp_path / "expired", expired, download_images=True)
        assert "secret" not in str(error.value)
        server.shutdown()
    assert get_boxes(write_and_load(tmp_path / "data", files, download_images=True)) == [BOX]
    local_file = make_export({"url": (remote / "1.jpg").as_uri()})
    with pytest.raises(MultiboxError, match="not a valid HTTP or HTTPS URL"):
        write_and_load(tmp_path / "local", local_file, download_images=True)
