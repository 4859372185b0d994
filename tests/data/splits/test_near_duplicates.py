"""Near-duplicate detection, and its use in the validation holdout."""

import io

import numpy as np
import pytest
from PIL import Image, ImageOps
from support.datasets import (
    CAT_XML,
    IMAGE,
    YOLO_ROW,
    get_issue_kinds,
    make_image_bytes,
    write_and_load,
    write_files,
)

from multibox.api.check import check
from multibox.data import thumbnails
from multibox.data.merge import load_datasets
from multibox.data.repair.images import verify_images
from multibox.data.splits.holdout import split_train_val
from multibox.data.splits.near_duplicates import get_leakage_warning, group_near_duplicates
from multibox.data.splits.validation import list_score_warnings
from multibox.utils.errors import MultiboxError


def make_scene(seed, size=(333, 250)):
    cells = np.random.default_rng(seed).integers(256, size=(9, 12, 3), dtype=np.uint8)
    return Image.fromarray(cells).resize(size)


def encode_image(image, image_format="JPEG", **options):
    image.save(data := io.BytesIO(), image_format, **options)
    return data.getvalue()


def add_labels(images, row=YOLO_ROW):
    return images | {name.rpartition(".")[0] + ".txt": row for name in images}


def make_clips(clip_count, frame_count):
    """Return labeled frames of clips in which the camera pans two pixels per frame."""
    return add_labels(
        {
            f"{clip}/frame{n}.jpg": encode_image(
                make_scene(clip).crop((2 * n, 0, 2 * n + 200, 150))
            )
            for clip in range(clip_count)
            for n in range(frame_count)
        }
    )


def get_duplicate_groups(dataset):
    groups = {}
    for sample, group_id in zip(
        dataset.samples, group_near_duplicates(dataset, dataset.samples), strict=True
    ):
        groups.setdefault(group_id, []).append(sample.path.stem)
    return sorted(group for group in groups.values() if len(group) > 1)


def test_reencoded_and_resized_copies_are_grouped(tmp_path):
    images = {f"{n:02}.jpg": encode_image(make_scene(n)) for n in range(20)} | {
        "x.jpg": encode_image(make_scene(3), quality=25),
        "y.png": encode_image(make_scene(9).resize((125, 94)), "PNG"),
        "z.webp": encode_image(make_scene(9).resize((400, 400)), "WEBP"),
    }
    dataset = write_and_load(tmp_path, add_labels(images))
    assert get_duplicate_groups(dataset) == [["03", "x"], ["09", "y", "z"]]


def test_identical_files_are_grouped_regardless_of_labels(tmp_path):
    content = make_image_bytes("a.jpg")
    files = {"a.jpg": content, "a.txt": YOLO_ROW, "b.jpg": content, "b.txt": ""}
    assert get_duplicate_groups(write_and_load(tmp_path, files)) == [["a", "b"]]


def test_similar_images_with_different_boxes_are_not_grouped(tmp_path):
    files = {}
    for n in range(8):
        board = make_scene(0)
        board.paste("black", (35 * n + 20, 100, 35 * n + 24, 104))
        files |= add_labels(
            {f"{n}.jpg": encode_image(board)}, f"0 {(35 * n + 22) / 333} .41 .02 .02"
        )
    assert get_duplicate_groups(write_and_load(tmp_path, files)) == []


def test_images_with_different_background_colors_are_not_grouped(tmp_path):
    images = {f"{n}.png": Image.new("RGB", (100, 80), (180, 90 + 12 * n, 70)) for n in range(5)}
    for image in images.values():
        image.paste("yellow", (10, 20, 50, 60))
    files = add_labels({name: encode_image(image, "PNG") for name, image in images.items()})
    assert get_duplicate_groups(write_and_load(tmp_path, files)) == []


@pytest.mark.parametrize("size", [(1, 1), (7, 500), (263, 257)])
def test_uniform_images_of_any_size_are_not_grouped(tmp_path, size):
    images = {f"{n}.jpg": encode_image(Image.new("L", size, 40 * n)) for n in range(3)}
    assert get_duplicate_groups(write_and_load(tmp_path, add_labels(images))) == []


@pytest.mark.parametrize("seed", range(3))
def test_roboflow_versions_stay_in_one_split(tmp_path, seed):
    names = (f"train/s{n}_jpg.rf.{n}{version}.jpg" for n in range(10) for version in "abc")
    dataset = split_train_val(
        write_and_load(tmp_path, add_labels(dict.fromkeys(names, IMAGE))), seed=seed
    )
    assert len(dataset.splits["val"]) == 3
    assert len({sample.path.name[:2] for sample in dataset.splits["val"]}) == 1


def test_video_frames_stay_in_one_split(tmp_path):
    val = split_train_val(write_and_load(tmp_path / "many", make_clips(4, 12))).splits["val"]
    assert (len(val), len({sample.path.parent for sample in val})) == (12, 1)
    assert split_train_val(write_and_load(tmp_path / "one", make_clips(1, 12))).splits["val"] == []


def test_class_with_one_image_stays_in_training(tmp_path):
    files = add_labels({f"{n}.jpg": IMAGE for n in range(10)}, "") | {"4.txt": YOLO_ROW}
    dataset = write_and_load(tmp_path, files)
    for seed in range(20):
        assert split_train_val(dataset, seed=seed).count_objects("train")[0] == 1


def test_images_are_decoded_once_and_test_images_never(tmp_path, monkeypatch):
    names = [f"train/{n}.jpg" for n in range(10)]
    dataset = write_and_load(tmp_path, add_labels(dict.fromkeys([*names, "test/x.jpg"], IMAGE)))
    decoded, read_image = [], thumbnails.read_image
    monkeypatch.setattr(
        thumbnails,
        "read_image",
        lambda path, **options: decoded.append(path) or read_image(path, **options),
    )
    assert len(verify_images(split_train_val(dataset)).splits["val"]) == 1
    assert sorted(decoded) == [str(tmp_path / name) for name in names]


def test_explicit_splits_are_preserved_and_leakage_is_reported(tmp_path):
    images = {
        "train/a.jpg": encode_image(make_scene(1)),
        "val/b.png": encode_image(make_scene(1), "PNG"),
    }
    findings = check(
        write_files(tmp_path, add_labels(images | {"val/c.jpg": IMAGE}) | {"a.names": "x"})
    )
    dataset, warning = findings.dataset, findings.cautions[0]
    assert get_issue_kinds(dataset) == ["near-copies across splits"]
    assert dataset.problems[0].message == "in val, is a near-duplicate of a.jpg in train"
    assert warning.startswith("1 of the 2 images of split 'val' (50.0%)")
    assert warning == get_leakage_warning(dataset, *dataset.splits.values(), "val")
    assert warning in repr(findings)
    assert "Near-duplicates across splits: 1" in repr(findings)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"test/a.jpg": IMAGE, "test/a.xml": CAT_XML}, "no training split, only test"),
        (add_labels({"train/a.jpg": IMAGE}, "") | add_labels({"val/b.jpg": IMAGE}), "no objects"),
    ],
)
def test_check_and_train_reject_the_same_datasets(tmp_path, files, message):
    for run in (check, lambda _: split_train_val(write_and_load(tmp_path, files))):
        with pytest.raises(MultiboxError, match=message):
            run(write_files(tmp_path, files))


@pytest.mark.parametrize(
    ("transform", "row"),
    [
        (ImageOps.mirror, "0 0.7 0.5 0.4 0.5"),
        (ImageOps.mirror, "1 0.7 0.5 0.4 0.5"),  # the mirror changes the class
        (ImageOps.flip, YOLO_ROW),
        (lambda image: image.rotate(180).resize((200, 150)), "0 0.7 0.5 0.4 0.5"),
        (Image.Image.copy, "1 0.8 0.8 0.1 0.1"),
    ],
)
def test_copies_are_grouped_despite_mirroring_or_other_labels(tmp_path, transform, row):
    images = {f"{n:02}.jpg": encode_image(make_scene(n)) for n in range(20)}
    copy = {"x.jpg": encode_image(transform(make_scene(7)), quality=40)}
    dataset = write_and_load(tmp_path, add_labels(images) | add_labels(copy, row))
    assert get_duplicate_groups(dataset) == [["07", "x"]]


def write_scenes(root, names, class_name, row=YOLO_ROW, **options):
    images = {f"{name}.jpg": encode_image(make_scene(int(name[-2:])), **options) for name in names}
    return write_files(root, add_labels(images, row) | {"classes.txt": class_name})


@pytest.mark.parametrize("has_splits", [False, True])
def test_copies_in_directories_with_other_classes_stay_on_one_side(tmp_path, has_splits):
    stems = [f"{n:02}" for n in range(20)]
    splits = ["train/"] * 14 + ["val/"] * 3 + ["test/"] * 3 if has_splits else [""] * 20
    paths = [
        write_scenes(tmp_path / "a", map("".join, zip(splits, stems, strict=True)), "cat"),
        write_scenes(tmp_path / "b", stems, "dog", "0 0.8 0.8 0.1 0.1", quality=50),
    ]
    train, val = split_train_val(load_datasets(paths)).splits.values()
    train_stems, val_stems = ({sample.path.stem for sample in split} for split in (train, val))
    assert val_stems
    assert train_stems.isdisjoint([*val_stems, *stems[17:] * has_splits])
    assert len(train) == 2 * len(train_stems)  # each copy teaches its own class


@pytest.mark.parametrize(("copy_count", "expected_size"), [(1, 3), (4, 4)])
def test_leaked_val_images_are_skipped_if_enough_remain(tmp_path, copy_count, expected_size):
    write_scenes(tmp_path, [f"train/{n:02}" for n in range(4 - copy_count, 10)], "cat")
    write_scenes(tmp_path, [f"val/{n:02}" for n in range(4)], "cat", quality=50)
    dataset = split_train_val(load_datasets(tmp_path))
    assert len(dataset.splits["val"]) == expected_size
    assert len(list_score_warnings(dataset, *dataset.splits.values())) == (copy_count == 4)
