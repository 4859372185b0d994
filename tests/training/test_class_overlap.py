import re
from dataclasses import replace

import numpy as np
import pytest
from support.training import TINY_OPTIONS

import multibox
from multibox.data.dataset import Sample
from multibox.models.config import Suppression
from multibox.models.metadata import read_card
from multibox.training import class_overlap
from multibox.training.class_overlap import fit_nms_groups


def make_samples(count, *positions):
    """Return `count` samples with an object of class `i` at x = `positions[i]`, unless `None`."""
    labels = np.array([label for label, x in enumerate(positions) if x is not None])
    boxes = np.array([[x, 0.0, x + 10, 10] for x in positions if x is not None])
    flags = np.zeros(len(labels), bool)
    return [Sample(None, (100, 10), boxes, labels, flags, flags)] * count


SEPARATE = make_samples(200, 0, 20, 40)


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        (SEPARATE, (True, ())),
        (SEPARATE + make_samples(1, 0, 1, 40), (True, ())),  # a label error
        (make_samples(50, 0, 1, None) + make_samples(50, 0, None, 1), (True, (1, 0, 0))),
        (make_samples(900, 0, 20, None) + make_samples(2, 0, 20, 21), (True, (0, 0, 1))),
        (make_samples(50, 0, 1, 2), (False, ())),
        (SEPARATE[:5], (False, ())),
        ([replace(SEPARATE[0], labeled_classes=np.arange(3) > 0), *SEPARATE], (False, ())),
    ],
)
def test_nms_is_agnostic_only_among_classes_that_the_labels_show_disjoint(samples, expected):
    config = fit_nms_groups(Suppression(agnostic=True, class_groups=(0, 1)), samples, 3)
    assert (config.agnostic, config.class_groups) == expected


def test_run_stores_and_logs_its_choices(shapes, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(class_overlap, "_MIN_OBJECT_COUNT", 20)
    run = multibox.train(shapes, out=tmp_path, recipe={"steps": 1}, **TINY_OPTIONS)
    assert read_card(run.model).suppression.agnostic
    for row in ("NMS +class-agnostic", "Flip +horizontal, for each", "Flip +none", r"Zoom +\d"):
        assert re.search(row, caplog.text)
