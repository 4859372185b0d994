import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.evaluation import make_detections, make_sample, write_records, write_voc

import multibox
from multibox.importing.labels import COCO_CLASSES, VOC_CLASSES
from multibox.utils.class_names import match_classes

BOX = [10, 10, 50, 50]
SIMILAR_NAMES = st.lists(
    st.sampled_from(["sofa", "Sofa", "couch", "COUCH", "tv", "TV", "tvmonitor", "tv monitor"]),
    unique=True,
)


@pytest.mark.parametrize(
    ("coco_name", "voc_name"),
    [
        ("airplane", "aeroplane"),
        ("couch", "sofa"),
        ("tv", "tvmonitor"),
        ("motorcycle", "motorbike"),
        ("TV", "TV monitor"),
        ("Motorcycle", "motor_bike"),
    ],
)
def test_coco_and_voc_names_match_in_both_directions(coco_name, voc_name):
    assert match_classes([coco_name], ["dog", voc_name]) == [1]
    assert match_classes([voc_name], ["dog", coco_name]) == [1]


def test_every_voc_class_matches_a_distinct_coco_class():
    indices = match_classes(VOC_CLASSES, COCO_CLASSES)
    assert len(set(indices) - {None}) == 20


@pytest.mark.parametrize(
    ("names", "candidates", "expected"),
    [
        (["sofa"], ["couch", "sofa"], [1]),
        (["couch", "sofa"], ["sofa", "couch"], [1, 0]),
        (["couch", "sofa"], ["sofa"], [None, 0]),
        (["Sofa"], ["couch", "sofa"], [1]),
        (["couch", "Sofa"], ["sofa"], [None, 0]),
        (["couch", "Couch"], ["sofa"], [None, None]),
        (["couch"], ["sofa", "Sofa"], [None]),
        (["couch", "couch"], ["sofa"], [0, 0]),
        (["couch", "monitor"], ["chair", "tv"], [None, None]),
    ],
)
def test_closest_match_wins_and_ambiguous_names_stay_unmatched(names, candidates, expected):
    assert match_classes(names, candidates) == expected


@given(SIMILAR_NAMES, SIMILAR_NAMES)
def test_matching_is_one_to_one_and_symmetric_and_prefers_exact_names(names, candidates):
    indices = match_classes(names, candidates)
    reverse_indices = match_classes(candidates, names)
    for position, (name, index) in enumerate(zip(names, indices, strict=True)):
        if name in candidates:
            assert index == candidates.index(name)
        if index is not None:
            assert indices.count(index) == 1
            assert reverse_indices[index] == position


def test_detections_are_filtered_by_synonym():
    detections = make_detections([BOX, BOX], labels=[0, 1], classes=["dog", "sofa"])
    assert list(detections.only("couch").names) == ["sofa"]


def test_evaluation_matches_synonyms(tmp_path):
    data = write_voc(tmp_path / "data", [make_sample(BOX)], ["sofa"])
    detections = [make_detections(BOX, classes=["couch"])]
    records = write_records(tmp_path / "detections.jsonl", ["a.jpg"], detections)
    assert multibox.evaluate(data, detections=records).ap == {"sofa": pytest.approx(1)}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("sofa",)),
        ({"classes": ["couch"]}, ("sofa",)),
        ({"rename": ["couch=seat"]}, ("seat",)),
        ({"rename": ["sofa=sofa", "couch=seat"]}, ("sofa", "seat")),
    ],
)
def test_merged_datasets_share_a_class_unless_renamed_apart(tmp_path, options, expected):
    directories = [
        write_voc(tmp_path / name, [make_sample(BOX, path=f"{name}.jpg")], [name])
        for name in ("sofa", "couch")
    ]
    assert multibox.check(directories, **options).dataset.classes == expected
