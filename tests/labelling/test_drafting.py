import numpy as np
import pytest

from multibox import Detections
from multibox.labelling.drafting import make_draft

LEFT_BOX, RIGHT_BOX, SUBPIXEL_BOX = (0, 0, 10, 10), (50, 0, 60, 10), (99.5, 0, 100, 10)


@pytest.mark.parametrize(
    ("candidates", "object_count", "uncertainty", "reason"),
    [
        ([(LEFT_BOX, 0.95)], 1, 0.05, "confident"),
        ([(LEFT_BOX, 0.95), (RIGHT_BOX, 0.95)], 2, 0.05, "confident"),
        ([], 0, 1, "no detections"),
        ([(LEFT_BOX, 0.6)], 1, 0.4, "1 low-confidence"),
        ([(LEFT_BOX, 0.9), (RIGHT_BOX, 0.4)], 1, 0.36, "1 possibly missed"),
        ([(LEFT_BOX, 0.9), (LEFT_BOX, 0.4)], 1, 0.1, "confident"),
        ([(LEFT_BOX, 0.9), (LEFT_BOX, 0.8)], 2, 0.55, "1 overlapping"),
        ([(LEFT_BOX, 1), (RIGHT_BOX, 1), (SUBPIXEL_BOX, 1)], 2, 1, "detection limit reached"),
    ],
)
def test_draft_has_expected_uncertainty_and_review_reason(
    candidates, object_count, uncertainty, reason
):
    boxes = np.array([box for box, _ in candidates], float).reshape(-1, 4)
    scores = np.array([score for _, score in candidates], float)
    detections = Detections(boxes, scores, np.zeros(len(boxes), int), ("cat",), (100, 100))
    draft = make_draft(detections, np.array([0.5]), max_detections=3)
    assert (len(draft.detections), draft.uncertainty, draft.review_reason) == (
        object_count,
        uncertainty,
        reason,
    )
    assert type(draft.uncertainty) is float  # the journal cannot serialize NumPy scalars
