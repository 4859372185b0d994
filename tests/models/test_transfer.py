from dataclasses import replace

import pytest
import torch

import multibox
from multibox.exporting.card import make_export_card
from multibox.models.config import Suppression
from multibox.models.registry import build_network
from multibox.models.transfer import add_branch, extract_closest_branch, transfer_weights


def build_with_shared_backbone(arch, activation, *class_lists):
    card = multibox.build(arch, ["any"], backbone="lcnet_035", size=96).card
    cards = (replace(card, classes=classes, activation=activation) for classes in class_lists)
    first, *others = (build_network(card).eval() for card in cards)
    for other in others:
        other.backbone.load_state_dict(first.backbone.state_dict())
    return first, *others


@torch.no_grad()
def predict_boxes_and_scores(network):
    pixels = torch.randint(256, (2, 96, 96, 3), generator=torch.Generator().manual_seed(0))
    return network.decode(network(network.normalise(pixels)))


def test_summary_counts_matched_and_dropped_classes():
    class_lists = ("a", "b", "c"), ("b", "a", "d", "e")
    source, target = build_with_shared_backbone("nano", "sigmoid", *class_lists)
    summary = transfer_weights(source, target)
    assert summary == "2 of 4 classes matched by name, 1 dropped"


@pytest.mark.parametrize(
    ("arch", "activation"),
    [("nano", "sigmoid"), ("ssdlite320", "softmax"), ("refinedet320", "softmax")],
)
def test_branches_keep_their_outputs_and_score_only_their_own_classes(arch, activation):
    networks = build_with_shared_backbone(arch, activation, ("a", "b"), ("c",), ("d", "e"))
    boxes, scores = predict_boxes_and_scores(add_branch(add_branch(*networks[:2]), networks[2]))
    expected_boxes, expected_scores = zip(*map(predict_boxes_and_scores, networks), strict=True)
    torch.testing.assert_close(boxes, torch.cat(expected_boxes, 1))
    torch.testing.assert_close(scores[0], torch.block_diag(*(s[0] for s in expected_scores)))


def test_fine_tuning_starts_from_the_branch_with_matching_classes():
    base, branch = build_with_shared_backbone("nano", "sigmoid", ("a", "b"), ("c",))
    combined = add_branch(base, branch)
    assert extract_closest_branch(combined, ["z"]).card.classes == ("a", "b")
    network = multibox.build("nano", ["C"], weights=combined).eval()
    torch.testing.assert_close(predict_boxes_and_scores(network), predict_boxes_and_scores(branch))


def test_branch_keeps_separate_thresholds_and_nms_groups():
    base, branch = build_with_shared_backbone("nano", "sigmoid", ("a", "b"), ("c", "d"))
    agnostic = base.card.suppression.replace(agnostic=True)
    base.card = replace(base.card, suppression=agnostic, class_thresholds={"b": 0.2})
    branch.card = replace(branch.card, default_score=0.6)
    card = add_branch(base, branch).card
    assert card.get_thresholds() == (0.3, 0.2, 0.6, 0.6)
    assert card.class_thresholds == {"b": 0.2}  # the added classes are not calibrated
    assert card.suppression.get_class_groups(4) == (0, 0, 1, 2)
    assert make_export_card(card, 100, "ONNX", score=0.4).get_thresholds() == (0.4,) * 4


def test_branch_raises_the_detection_limits():
    base, branch = build_with_shared_backbone("nano", "sigmoid", ("a",), ("b",))
    base.card = replace(base.card, suppression=Suppression(top_k=900, max_detections=100))
    branch.card = replace(branch.card, suppression=Suppression(top_k=800, max_detections=400))
    assert add_branch(base, branch).card.suppression == Suppression(top_k=900, max_detections=400)


def test_build_keeps_the_prior_positions_of_its_source():
    card = multibox.build("nano", ["a"], backbone="lcnet_035", size=96).card
    source = build_network(replace(card, resize_mode="dynamic")).eval()
    network = multibox.build("nano", ["a"], weights=source).eval()
    assert network.card.resize_mode == "stretch"  # as in `DetectionDataset`
    torch.testing.assert_close(predict_boxes_and_scores(network), predict_boxes_and_scores(source))
