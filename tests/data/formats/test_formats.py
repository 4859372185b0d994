"""Properties of all formats: equal boxes for any line ending, and only `MultiboxError`."""

import re
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.datasets import IMAGE, IMAGE_SIZE, write_and_load, write_files
from support.label_formats import WRITERS

from multibox.data.dataset import InvalidLabelsError
from multibox.data.formats import FORMATS, write_dataset
from multibox.data.loading import load_dataset
from multibox.data.reading import Reading
from multibox.utils.errors import MultiboxError

CLASSES = ["café", "traffic light"]
IMAGES = [
    ("a.jpg", IMAGE_SIZE, [("café", 10, 20, 50, 60), ("traffic light", 0, 0.5, 100, 80)]),
    ("b c.png", IMAGE_SIZE, [("traffic light", 12.5, 20, 30, 44.25)]),
]
FILES = {name: IMAGE for name, _, _ in IMAGES}
ENCODERS = {
    "unchanged": str.encode,
    "Notepad": lambda text: (text.replace("\n", "\r\n") + "\r\n\r\n").encode("utf-8-sig"),
    "old Mac, no final newline": lambda text: text.rstrip().replace("\n", "\r").encode(),
}


def get_contents(dataset):
    return [
        (
            sample.path.name,
            sample.size,
            [
                (dataset.classes[label], *box)
                for label, box in zip(sample.labels, sample.boxes.round(4).tolist(), strict=True)
            ],
        )
        for sample in sorted(dataset.samples, key=lambda sample: sample.path.name)
    ]


@pytest.mark.parametrize("encode", ENCODERS.values(), ids=ENCODERS)
@pytest.mark.parametrize("format_name", WRITERS)
def test_format_is_detected_and_read(tmp_path, format_name, encode):
    labels = WRITERS[format_name](IMAGES, CLASSES)
    dataset = write_and_load(
        tmp_path, FILES | {name: encode(text) for name, text in labels.items()}
    )
    assert (dataset.format, get_contents(dataset), dataset.problems) == (format_name, IMAGES, [])


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
@pytest.mark.parametrize("format_name", WRITERS)
def test_other_encodings_are_read_or_rejected(tmp_path, format_name, encoding):
    labels = {
        name: text.encode(encoding) for name, text in WRITERS[format_name](IMAGES, CLASSES).items()
    }
    if (format_name, encoding) == ("cvat", "utf-16"):  # the XML standard supports UTF-16
        assert get_contents(write_and_load(tmp_path, FILES | labels)) == IMAGES
    else:
        with pytest.raises(MultiboxError, match=r"not (in )?UTF-8"):
            write_and_load(tmp_path, FILES | labels)


@pytest.mark.parametrize("format_name", WRITERS)
def test_directory_names_determine_splits(tmp_path, format_name):
    for split, image in zip(("train", "valid"), IMAGES, strict=True):
        write_files(tmp_path / split, {image[0]: IMAGE} | WRITERS[format_name]([image], CLASSES))
    dataset = load_dataset(tmp_path)
    assert (list(dataset.splits), get_contents(dataset)) == (["train", "val"], IMAGES)


@pytest.mark.parametrize("format_name", WRITERS)
def test_voc100_round_trips(tmp_path, shared, format_name):
    original = load_dataset(shared / "data/voc100", Reading(format="voc"))
    write_files(tmp_path, WRITERS[format_name](get_contents(original), original.classes))
    reloaded = load_dataset(tmp_path, Reading(images=shared / "data/voc100/images"))
    assert reloaded.format == format_name
    assert reloaded.count_objects().sum() == 273
    assert get_contents(reloaded) == get_contents(original)


@pytest.mark.parametrize("format_name", WRITERS)
def test_all_invalid_labels_are_listed_with_their_images(tmp_path, format_name):
    images = [
        (name, IMAGE_SIZE, [("café", 10, 20, 50, 60)]) for name in ("a.jpg", "b.jpg", "c.jpg")
    ]
    labels = WRITERS[format_name](images, CLASSES)
    is_json = FORMATS[format_name].suffix not in (".csv", ".txt", ".xml")
    # The first two occurrences of the box's top or center y, in each format's units.
    pattern = re.compile(r"(?<![\d.])(20(?! 0\n)|25\.0|0\.25|40\.0(?=, .width)|0\.5(?=, 0.4))\b")
    replacements = iter(['"x"' if is_json else "x"] * 2)
    labels = {
        name: pattern.sub(lambda match: next(replacements, match[0]), text)
        for name, text in labels.items()
    }
    with pytest.raises(InvalidLabelsError) as error:
        write_and_load(tmp_path, {name: IMAGE for name, _, _ in images} | labels)
    invalid = [issue for issue in error.value.issues if issue.kind == "invalid labels"]
    assert [issue.image.name for issue in invalid] == ["a.jpg", "b.jpg"]
    assert error.value.dataset.count_objects().sum() == 1


@pytest.fixture(scope="module", params=[name for name in FORMATS if "parquet" not in name])
def dataset_directory(request, tmp_path_factory):
    root = tmp_path_factory.mktemp(request.param)
    writer = WRITERS.get(request.param, WRITERS["cvat"])
    dataset = write_and_load(root / "read", FILES | writer(IMAGES, CLASSES))
    if request.param in WRITERS:
        return root / "read"
    write_dataset(dataset, request.param, root / "written")
    return root / "written"


CORRUPT_TOKENS = [
    *(b"", b" ", b"\n", b"\0", b"\xff", b",", b";", b'"', b"[", b"]", b"{", b"<", b"&", b":", b"-"),
    *(b"nan", b"inf", b"1e999", b"1e308", b"-1", b"0", b"9" * 400, b"null", b"[]", b"{}", b"true"),
    *(b'""', b'"x"', b'"nan"', b"\\u0000", b"\\ud800", b"../", "²".encode()),
]


@pytest.mark.filterwarnings("error")
@settings(max_examples=30, derandomize=True, deadline=None)
@given(data=st.data())
def test_corrupt_file_raises_only_multibox_errors(dataset_directory, data):
    files = [f for f in sorted(dataset_directory.rglob("*.*")) if f.suffix not in (".jpg", ".png")]
    file = data.draw(st.sampled_from(files))
    tokens = re.findall(rb'"[^"]*"|[\w.]+|.', original := file.read_bytes(), re.S)
    edit = st.tuples(st.integers(0, len(tokens) - 1), st.sampled_from(CORRUPT_TOKENS + tokens))
    for index, token in data.draw(st.lists(edit, min_size=1, max_size=3)):
        tokens[index] = token
    file.write_bytes(b"".join(tokens[: data.draw(st.none() | st.integers(0, len(tokens)))]))
    try:
        with suppress(MultiboxError):
            for sample in load_dataset(dataset_directory).samples:
                assert ((sample.boxes >= 0) & (sample.boxes <= sample.size * 2)).all()
    finally:
        file.write_bytes(original)
