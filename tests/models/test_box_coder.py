import torch
from hypothesis import given
from hypothesis import strategies as st
from support.training import make_random_boxes

from multibox.boxes.ops import box_iou, generalized_box_iou
from multibox.models.box_coder import cxcywh_to_xyxy, decode_boxes, encode_boxes, xyxy_to_cxcywh

seeds = st.integers(0, 2**32)


@given(seeds)
def test_decode_inverts_encode(seed):
    boxes, priors = make_random_boxes(seed, 40).split(20)
    priors = xyxy_to_cxcywh(priors)
    decoded = cxcywh_to_xyxy(decode_boxes(encode_boxes(xyxy_to_cxcywh(boxes), priors), priors))
    torch.testing.assert_close(decoded, boxes, atol=1e-3, rtol=0)


def test_offsets_are_scaled_by_the_variances():
    prior = torch.tensor([100.0, 100, 20, 40])
    box = torch.tensor([102.0, 92, 20 * torch.e, 40])
    torch.testing.assert_close(encode_boxes(box, prior), torch.tensor([1.0, -2, 5, 0]))


def test_decoded_boxes_are_float32_and_finite_for_extreme_offsets():
    box = decode_boxes(torch.tensor([0, 0, 0, 1e4]).bfloat16(), torch.tensor([301.5, 0, 2, 2]))
    torch.testing.assert_close(box, torch.tensor([301.5, 0, 2, 125]))


@given(seeds)
def test_iou_is_equal_for_tensors_and_arrays_and_bounds_generalized_iou(seed):
    boxes = make_random_boxes(seed, 12)
    ious = box_iou(boxes[:, None], boxes)
    expected = box_iou(boxes.numpy()[:, None], boxes.numpy())
    torch.testing.assert_close(ious, torch.from_numpy(expected))
    assert (generalized_box_iou(boxes[:, None], boxes) <= ious + 1e-6).all()


def test_generalized_iou_penalizes_the_gap_between_disjoint_boxes():
    assert generalized_box_iou(torch.tensor([0.0, 0, 1, 1]), torch.tensor([3.0, 0, 4, 1])) == -0.5
