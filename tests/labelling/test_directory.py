import json
import shutil
from pathlib import Path

import pytest
from support.labelling import COCO_FILE, LabelEditor, read_files, read_labels, read_states

import multibox
from multibox import MultiboxError

RELEASED_DRAFTS = Path(__file__).parents[1] / "releases" / "version2" / "drafts"

pytestmark = pytest.mark.usefixtures("engine")
parametrize_format = pytest.mark.parametrize("to", ["voc", "coco", "yolo"])


@parametrize_format
def test_redraft_replaces_only_untouched_drafts(to, inputs, out, engine):
    multibox.label(inputs, to=to, out=out, model="first.safetensors")
    LabelEditor(out).write_label("0.png", width=30)
    next(out.glob("*/2.png")).unlink()
    before = read_labels(out)

    engine.offset = 3
    drafts = multibox.label(out=out, model="second.safetensors", redraft=True, accept="1.png")
    assert (drafts.pictures, drafts.redrafted, drafts.accepted, drafts.reviewed) == (1, 1, 1, 2)
    after = read_labels(out)
    assert after.pop("3.png")[0][1][0] > before.pop("3.png")[0][1][0] + 3
    assert after == before
    assert list(read_states(out).values()) == ["reviewed", "reviewed", "deleted", "drafted"]
    assert [path.name for path, _ in drafts.review] == ["3.png"]
    assert (out / "review.csv").read_text().count(".png") == 1


def test_accept_takes_names_paths_and_globs(inputs, out):
    multibox.label(inputs, to="yolo", out=out)
    for pattern in ("0.png", out / "images" / "1.png", out / "images" / "[12].*", out):
        assert multibox.label(out=out, accept=[pattern]).accepted == 1


def test_image_stays_reviewed_after_edit_is_undone(inputs, out):
    multibox.label(inputs, to="yolo", out=out)
    draft = (path := out / "labels" / "0.txt").read_text()
    path.write_text("")
    assert multibox.label(out=out).reviewed == 1
    path.write_text(draft)
    assert multibox.label(out=out, redraft=True).redrafted == 3


def test_changed_line_endings_are_not_an_edit(inputs, out):
    multibox.label(inputs, to="voc", out=out)
    for path in out.glob("Annotations/*"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert set(read_states(out).values()) == {"drafted"}


def test_coco_export_of_a_tool_keeps_unedited_drafts(inputs, out):
    multibox.label(inputs, to="coco", out=out)
    document = json.loads((out / COCO_FILE).read_text())
    for row in document["images"]:
        row |= {"id": row["id"] + 10, "file_name": f"default/{row['file_name']}"}
    for row in document["annotations"]:
        row |= {"id": row["id"] + 50, "image_id": row["image_id"] + 10, "area": 1.0}
        row |= {"bbox": [value + 1e-5 for value in row["bbox"]], "attributes": {"occluded": False}}
    document["annotations"][0]["attributes"]["occluded"] = True
    document["annotations"][2]["bbox"][0] += 0.1
    document["annotations"].reverse()
    (out / COCO_FILE).write_text(json.dumps(document))
    assert list(read_states(out).values()) == ["reviewed", "reviewed", "drafted", "drafted"]
    assert multibox.label(out=out, redraft=True).redrafted == 2
    assert len(json.loads((out / COCO_FILE).read_text())["images"]) == 4


def test_renamed_coco_category_keeps_unedited_drafts(inputs, out):
    multibox.label(inputs, to="coco", out=out)
    for new_name in ("crimson", "scarlet"):
        document = json.loads((out / COCO_FILE).read_text())
        document["categories"][0]["name"] = new_name
        first, second = document["annotations"][:2]
        first["category_id"] = second["category_id"] = document["categories"][0]["id"]
        (out / COCO_FILE).write_text(json.dumps(document))
        assert list(read_states(out).values()) == ["reviewed", "drafted", "drafted", "drafted"]
        assert multibox.label(out=out, redraft=True, rename={"red": new_name}).redrafted == 3


@parametrize_format
def test_images_added_without_model_are_not_backgrounds(to, inputs, out):
    drafts = multibox.label(inputs, to=to, out=out, model="none", classes=["red", "blue"])
    assert (drafts.pictures, drafts.objects, len(drafts.review)) == (4, 0, 4)
    LabelEditor(out).write_label("0.png", width=30)
    multibox.label(out=out, accept="1.png")
    box_counts = {name: len(boxes) for name, boxes in read_labels(out).items()}
    assert box_counts == {"0.png": 1, "1.png": 0}
    assert multibox.label(inputs, out=out, model="none").pictures == 0
    assert multibox.label(inputs / "2.png", out=out).pictures == 1
    assert multibox.label(inputs, out=out, redraft=True).pictures == 2


@parametrize_format
def test_redraft_keeps_labels_of_released_directory(to, tmp_path, caplog):
    """Its journal has no digests, so an edit that keeps the object count cannot be detected."""
    out = shutil.copytree(RELEASED_DRAFTS / to, tmp_path / "drafts")
    LabelEditor(out).write_label("00000.jpg", width=30)
    assert read_states(out) == {"00000.jpg": "reviewed", "00001.jpg": "drafted"}
    before, rename = read_labels(out), ["red=circle", "green=square", "blue=triangle"]
    drafts = multibox.label(out=out, redraft=True, rename=rename)
    assert (drafts.pictures, len(drafts.review), read_labels(out)) == (0, 1, before)
    assert "Kept 1 labels" in caplog.text


def test_image_inside_output_directory_is_not_copied(inputs, out):
    multibox.label(inputs / "0.png", to="yolo", out=out)
    shutil.copytree(inputs, out / "new")
    before = read_files(out)
    drafts = multibox.label(out / "new", out=out)
    assert (drafts.pictures, drafts.kept, read_files(out)) == (0, 1, before)
    assert ["is inside --out" in str(error) for error in drafts.failures] == [True] * 3


def test_unrelated_review_file_is_not_replaced(inputs, out):
    multibox.label(inputs, to="voc", out=out)
    (out / "drafts.jsonl").unlink()
    (out / "review.csv").write_text("my notes")
    with pytest.raises(MultiboxError, match=r"review\.csv: exists"):
        multibox.label(inputs, out=out)


def test_bundled_model_is_recorded_by_name(inputs, out):
    multibox.label(inputs, to="yolo", out=out, model="pico")
    assert "the bundled pico model of multibox" in (out / "MODEL_LABELLED.md").read_text()
