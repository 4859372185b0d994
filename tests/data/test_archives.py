"""Datasets in zip files."""

import io
from zipfile import ZIP_BZIP2, ZIP_DEFLATED, ZipFile

import pytest
from support.datasets import (
    BOX,
    CAT_XML,
    DOG_XML,
    IMAGE,
    get_boxes,
    get_split_stems,
    make_image_bytes,
    write_and_load,
    write_files,
)

from multibox.api.convert import convert
from multibox.data import archives
from multibox.data.loading import load_dataset
from multibox.utils.errors import MultiboxError

FILES = {"a.jpg": IMAGE, "a.xml": CAT_XML}


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("MULTIBOX_CACHE", str(directory))
    return directory


def make_zip(files, method=ZIP_DEFLATED):
    with ZipFile(data := io.BytesIO(), "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, make_image_bytes(name) if content is IMAGE else content)
    return data.getvalue()


@pytest.mark.parametrize(
    ("files", "splits"),
    [
        (
            {"x.zip": make_zip({"x\\train\\a.jpg": IMAGE, "x\\train\\a.xml": CAT_XML})},
            {"train": "a"},
        ),
        (
            {"train.zip": make_zip(FILES), "val.zip": make_zip({"b.jpg": IMAGE, "b.xml": CAT_XML})},
            {"train": "a", "val": "b"},
        ),
        ({"a.jpg": IMAGE, "labels.zip": make_zip({"a.xml": CAT_XML})}, {"all": "a"}),
        ({"images.zip": make_zip({"a.jpg": IMAGE}), "a.xml": CAT_XML}, {"all": "a"}),
        (FILES | {"backup.zip": make_zip({"a.xml": DOG_XML})}, {"all": "a"}),
    ],
)
def test_directory_is_completed_from_its_archives(tmp_path, files, splits):
    dataset = write_and_load(tmp_path, files)
    assert (get_split_stems(dataset), dataset.classes) == (splits, ("cat",))
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(files)


def test_archive_is_extracted_again_only_if_it_changes(tmp_path):
    path = write_files(tmp_path, {"x.zip": make_zip(FILES)}) / "x.zip"
    first = load_dataset(path)
    assert get_boxes(first) == [BOX]
    assert convert(path, to="coco", out=tmp_path / "out").dataset.root == first.root
    path.write_bytes(make_zip(FILES | {"a.xml": DOG_XML}))
    assert load_dataset(path).classes == ("dog",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *(
            (make_zip(FILES | {name: "x"}), "has a path outside the archive")
            for name in ("../x", "a/../../x", "/x", "..\\x", "C:\\x")
        ),
        (make_zip({"a/" * 65 + "x": "x"}), "is nested over the limit"),
        (make_zip(dict.fromkeys("abcdef", "x")), "exceeds the limit of 5 entries"),
        (make_zip({"x": bytes(1 << 20)}), "exceeds the limit of 100 times its size"),
        (make_zip(FILES, ZIP_BZIP2), "other than Deflate"),
        (make_zip(FILES)[:-30], "not a zip file, or truncated"),
        (make_zip(FILES, 0).replace(b"cat", b"cow"), r"cannot extract 'a\.xml' \(Bad CRC"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_archive_leaves_no_files(tmp_path, cache, monkeypatch, content, message):
    monkeypatch.setattr(archives, "MAX_ENTRY_COUNT", 5)
    monkeypatch.setattr(archives, "_MIN_LIMITED_BYTES", 0)
    with pytest.raises(MultiboxError, match=rf"x\.zip: .*{message}"):
        write_and_load(tmp_path, {"x.zip": content})
    assert not any(path.is_file() for path in cache.rglob("*"))
