import pytest

from multibox.labelling.classes import DatasetClasses, map_classes


@pytest.mark.parametrize(
    ("model_class", "requested", "renames", "existing", "expected"),
    [
        ("couch", "sofa", {}, (), "sofa"),
        ("sofa", "couch", {}, (), "couch"),
        ("couch", "sofa", {"couch": "seat"}, (), "seat"),
        ("couch", "Seat", {"couch": "seat"}, (), "seat"),
        ("couch", "sofa", {}, ("couch",), "couch"),
    ],
)
def test_new_dataset_has_the_requested_spelling(
    model_class, requested, renames, existing, expected
):
    dataset = DatasetClasses(existing, existing)
    class_map = map_classes(["cat", model_class], [requested], renames, dataset)
    assert class_map == ((expected,), {model_class: 0})
