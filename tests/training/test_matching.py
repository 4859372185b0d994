from unittest.mock import patch

import torch
from hypothesis import given
from hypothesis import strategies as st
from support.training import make_random_boxes, make_targets

from multibox.boxes.ops import box_iou
from multibox.training import matching
from multibox.training.matching import BACKGROUND, match_by_iou, match_by_prediction

seeds = st.integers(0, 2**32)
image_index_lists = st.lists(st.integers(0, 2), min_size=1, max_size=10)


def match_sequentially(priors, boxes, object_indices):
    """Match one image with Caffe's algorithm, as a reference."""
    matches = torch.full((len(priors),), BACKGROUND)
    if len(boxes):
        ious = box_iou(boxes[:, None], priors)
        best_ious, best_boxes = ious.max(0)
        matches[best_ious >= 0.5] = object_indices[best_boxes[best_ious >= 0.5]]
        while ious.max() > 0:
            box, prior = divmod(int(ious.argmax()), len(priors))
            matches[prior] = object_indices[box]
            ious[box], ious[:, prior] = 0, 0
    return matches


@given(seeds, image_index_lists, st.booleans(), st.sampled_from([30, 10_000]))
def test_iou_matching_equals_the_reference(seed, image_indices, is_refined, chunk_pairs):
    targets = make_targets(make_random_boxes(seed, len(image_indices)), image_indices)
    priors = make_random_boxes(seed + 1, 90).view(3, 30, 4)
    priors = priors if is_refined else priors[0].expand(3, -1, -1)
    with patch.object(matching, "_CPU_CHUNK_PAIRS", chunk_pairs):
        matches = match_by_iou(priors, targets)
    for image in range(3):
        (objects,) = torch.where(targets.pictures == image)
        expected = match_sequentially(priors[image], targets.boxes[objects], objects)
        assert matches[image].tolist() == expected.tolist()


def test_two_objects_with_the_same_best_prior_each_get_one():
    priors = torch.tensor([[[0.0, 0, 30, 30], [0, 0, 60, 60], [100, 100, 130, 130]]])
    targets = make_targets([[0, 0, 10, 10], [0, 0, 12, 12]])
    assert match_by_iou(priors, targets).tolist() == [[1, 0, BACKGROUND]]


@given(seeds, image_index_lists)
def test_prediction_matching_assigns_up_to_ten_priors_of_the_same_image(seed, image_indices):
    targets = make_targets(make_random_boxes(seed, len(image_indices)), image_indices)
    priors, predicted = make_random_boxes(seed + 1, 600).view(2, 3, 100, 4)
    matches, alignment = match_by_prediction(priors, predicted, torch.zeros(3, 100, 1), targets)
    images, positives = torch.where(matches != BACKGROUND)
    objects = matches[images, positives]
    assert set(images.tolist()) == set(image_indices)
    assert torch.equal(targets.pictures[objects], images)
    assert (box_iou(targets.boxes[objects], priors[images, positives]) > 0).all()
    assert objects.bincount().max() <= 10
    assert (alignment > 0).equal(matches != BACKGROUND)
    assert set(matches[alignment == 1].tolist()) == set(objects.tolist())


def test_prediction_matching_prefers_priors_with_accurate_boxes():
    priors = torch.tensor([0.0, 0, 20, 20]).repeat(1, 20, 1)
    predicted, targets = priors.clone(), make_targets(priors[0, 0])
    predicted[0, ::2] += 5
    matches, _ = match_by_prediction(priors, predicted, torch.zeros(1, 20, 1), targets)
    assert matches[0].tolist() == [BACKGROUND, 0] * 10
