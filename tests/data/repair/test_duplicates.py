"""Images that are labeled in several directories, and drafts next to a person's labels."""

import io

import pytest
from PIL import Image
from support.datasets import IMAGE, YOLO_ROW, make_image_bytes, write_files

from multibox.data.journal import JournalEntry, JournalHeader, LabelJournal
from multibox.data.merge import load_datasets
from multibox.data.splits.holdout import split_train_val
from multibox.data.splits.validation import list_score_warnings
from multibox.utils.errors import MultiboxError

OTHER_ROW = "0 0.8 0.8 0.1 0.1\n"


def write_labeled(root, numbers, rows=YOLO_ROW, classes="cat", reencode=False):
    files = {"classes.txt": classes}
    for number in numbers:
        content = make_image_bytes(f"{number}.jpg")
        if reencode:
            Image.open(io.BytesIO(content)).save(buffer := io.BytesIO(), "JPEG", quality=60)
            content = buffer.getvalue()
        files |= {f"images/{number}.jpg": content, f"labels/{number}.txt": rows}
    return write_files(root, files)


def write_drafts(root, numbers, rows=OTHER_ROW, model="nano", **options):
    journal = LabelJournal(write_labeled(root, numbers, rows, **options))
    journal.create(JournalHeader("yolo", ("cat",)))
    object_count = len(rows.splitlines())
    journal.append([JournalEntry(f"{n}.jpg", "", "", model, 0.3, object_count) for n in numbers])
    return root


def count_drafts(samples):
    """Return the number of reviewed images, and of drafts."""
    draft_count = sum(sample.is_draft for sample in samples)
    return len(samples) - draft_count, draft_count


@pytest.mark.parametrize("reencode", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_person_labels_win_over_drafts_and_are_validated_on(tmp_path, reencode, order):
    seed = write_labeled(tmp_path / "seed", range(10))
    (seed / "labels/0.txt").write_text("")
    drafts = write_drafts(tmp_path / "drafts", range(40), reencode=reencode)
    dataset = split_train_val(load_datasets([seed, drafts][::order]))
    train, val = dataset.splits.values()
    assert (count_drafts(train), count_drafts(val)) == ((8, 30), (2, 0))
    assert sorted(int(sample.path.stem) for sample in dataset.samples) == list(range(40))
    assert list_score_warnings(dataset, train, val) == []


def test_drafts_below_the_root_are_recognized(tmp_path):
    write_labeled(tmp_path / "seed", range(3))
    write_drafts(tmp_path / "drafts", range(5))
    assert count_drafts(load_datasets(tmp_path).samples) == (3, 2)


def test_corrected_drafts_are_validated_on(tmp_path):
    write_drafts(tmp_path, range(30))
    write_files(tmp_path, {f"labels/{n}.txt": YOLO_ROW + OTHER_ROW for n in range(10)})
    train, val = split_train_val(load_datasets(tmp_path)).splits.values()
    assert (count_drafts(train), count_drafts(val)) == ((8, 20), (2, 0))
    train, val = split_train_val(load_datasets(tmp_path), "reviewed").splits.values()
    assert (count_drafts(train), count_drafts(val)) == ((9, 0), (1, 0))


def test_drafts_are_validated_on_only_as_a_last_resort(tmp_path):
    drafts = write_drafts(tmp_path / "drafts", range(10, 30))
    merged = load_datasets([write_labeled(tmp_path / "seed", range(10)), drafts])
    for dataset in (
        split_train_val(load_datasets(drafts)),
        split_train_val(merged, is_seen=lambda sample: not sample.is_draft),
    ):
        [warning] = list_score_warnings(dataset, *dataset.splits.values())
        assert warning.startswith("2 of the 2 evaluated images have unreviewed draft labels")
    with pytest.raises(MultiboxError, match=r"all 20 images .* unreviewed"):
        split_train_val(load_datasets(drafts), "reviewed")


def test_images_that_await_a_label_are_not_background(tmp_path):
    write_drafts(tmp_path, range(6), rows="", model="")
    write_files(tmp_path, {f"labels/{n}.txt": YOLO_ROW for n in range(4)} | {"images/x.jpg": IMAGE})
    (tmp_path / "labels/4.txt").unlink()
    assert [sample.path.stem for sample in load_datasets(tmp_path).samples] == [*"0123x"]


def test_draft_of_other_classes_is_kept(tmp_path):
    paths = [write_labeled(tmp_path / "a", [0], classes="dog"), write_drafts(tmp_path / "b", [0])]
    assert load_datasets(paths).count_objects().tolist() == [1, 1]


def test_each_class_of_a_duplicate_image_is_labeled_once(tmp_path):
    rows = YOLO_ROW + "1" + OTHER_ROW[1:]
    paths = [
        write_labeled(tmp_path / "a", [0], rows, "cat\ndog"),
        write_labeled(tmp_path / "b", [0], rows, "dog\ncow"),
        write_labeled(tmp_path / "c", [0], rows, "cow\ncat"),
    ]
    assert [
        (sample.labels.tolist(), sample.labeled_classes.tolist())
        for sample in load_datasets(paths).samples
    ] == [([0, 1], [True, True, False]), ([2], [False, False, True])]
