"""Which outputs of an earlier `predict` are replaced, and which are kept."""

import shutil
from pathlib import Path

import pytest
from PIL import Image
from support.inference import BlobEngine, draw_blobs
from support.video import read_video, write_video

import multibox
from multibox.images.decode import read_image
from multibox.utils.files import OUTPUT_MARKER

BOXES = (0, 0, 20, 20), (40, 40, 80, 80)


@pytest.fixture(autouse=True)
def use_blob_engine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("multibox.api.load.load_engine", lambda *_: BlobEngine())


def write_image(name, width=100, boxes=BOXES, label=0):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(draw_blobs((width, 100), *boxes, label=label)).save(name)


def list_files(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    return sorted(path.relative_to(directory).as_posix() for path in paths)


def test_images_of_one_name_keep_their_outputs_across_runs():
    write_image("day1/a.png", 100, BOXES[:1])
    write_image("day2/a.png", 120)
    for source in ("day1", "day2/a.png", "day2", ["day2", "day1"]):
        multibox.predict(source, out="out", crops="crops")
    assert list_files("out") == ["a-2.png", "a.png"]
    assert [read_image(f"out/{name}.png").size[0] for name in ("a", "a-2")] == [100, 120]
    assert list_files("crops") == ["red/a-2_1.jpg", "red/a-2_2.jpg", "red/a_1.jpg"]


def test_videos_of_one_name_keep_their_outputs_across_runs():
    for directory, frame_count in (("day1", 2), ("day2", 3), ("day2", 1)):
        Path(directory).mkdir(exist_ok=True)
        write_video(Path(directory, "a.mp4"), [draw_blobs((100, 100), BOXES[1])] * frame_count)
        multibox.predict(directory, out="out", crops="crops")
    assert [len(read_video(f"out/{name}")[1]) for name in list_files("out")] == [1, 2]
    assert len(list_files("crops")) == 3


def test_rerun_replaces_all_crops_of_its_inputs_only():
    for name in "abc":
        write_image(f"in/{name}.png")
    multibox.predict("in", crops="crops")
    write_image("crops/red/a_7.jpg")  # the user's own file
    write_image("in/a.png", boxes=BOXES[:1], label=1)
    Path("in/b.png").write_bytes(b"corrupt")
    multibox.predict(["in/a.png", "in/b.png"], crops="crops")
    kept = [f"red/{name}_{rank}.jpg" for name in "bc" for rank in (1, 2)]
    assert list_files("crops") == ["green/a_1.jpg", "red/a_7.jpg", *kept]


def test_outputs_are_recognized_after_the_project_moves():
    write_image("old/in/a.png")
    multibox.predict("old/in", out="old/out")
    shutil.move("old", "new")
    multibox.predict("new/in", out="new/out")
    assert list_files("new/out") == ["a.png"]


def test_outputs_without_a_source_id_are_replaced():
    write_image("a.png", boxes=BOXES[:1])
    for name in ("out/a.png", "crops/red/a_1.jpg", "crops/red/a_2.jpg"):
        write_image(name, width=10)
        Path(name).write_bytes(Path(name).read_bytes() + OUTPUT_MARKER)
    multibox.predict("a.png", out="out", crops="crops")
    assert (list_files("out"), list_files("crops")) == (["a.png"], ["red/a_1.jpg"])
    assert read_image("out/a.png").size == (100, 100)


def test_animated_gif_is_searched_as_a_video():
    first, second = (Image.fromarray(draw_blobs((100, 100), *boxes)) for boxes in ((), BOXES))
    first.save("moving.gif", save_all=True, append_images=[second], duration=100)
    second.save("still.gif")
    multibox.predict(["moving.gif", "still.gif"], out="out", crops="crops")
    assert list_files("out") == ["moving.mp4", "still.gif"]
    assert "red/moving_frame000001_2.jpg" in list_files("crops")
