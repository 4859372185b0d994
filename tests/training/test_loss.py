from dataclasses import replace
from math import log

import pytest
import torch
from support.training import SMALL_NETWORK, make_targets

import multibox
from multibox import Recipe
from multibox.models.heads import Predictions
from multibox.training.loss import compute_loss

# A row of twenty disjoint priors of 10 x 10 pixels.
PRIORS = torch.tensor([[20.0 * index + 5, 5, 10, 10] for index in range(20)])
FIRST_PRIOR_BOX = [0, 0, 10, 10]
SIGMOID, SOFTMAX = Recipe(), Recipe(activation="softmax")
both_activations = pytest.mark.parametrize("recipe", [SOFTMAX, SIGMOID], ids=["softmax", "sigmoid"])


def make_predictions(class_count=2):
    offsets, logits = torch.zeros(1, 20, 4), torch.zeros(1, 20, 1 + class_count)
    return Predictions(offsets.requires_grad_(), logits.requires_grad_())


def find_priors_with_gradient(stage):
    return torch.where(stage.logits.grad[0].abs().sum(-1) > 0)[0].tolist()


def test_multibox_loss_matches_the_closed_form():
    stage = make_predictions()
    stage.logits.data[0, [4, 9, 14], 1] = log(2)  # three hard negatives, with background at 1/4
    loss = compute_loss([stage], PRIORS, make_targets([2, 0.5, 12, 10.5], labels=[1]), SOFTMAX)
    assert loss.classes.item() == pytest.approx(log(3) + 3 * log(4))
    assert loss.boxes.item() == pytest.approx((2 - 0.5) + 0.5**2 / 2)
    loss.total.backward()
    assert find_priors_with_gradient(stage) == [0, 4, 9, 14]


def test_score_target_is_the_iou_of_the_predicted_box():
    stage = make_predictions(class_count=1)
    stage.logits.data[0, 0, 1] = log(0.8 / 0.2)
    loss = compute_loss([stage], PRIORS, make_targets([0, 0, 10, 8]), SIGMOID)
    loss.classes.backward()
    assert stage.logits.grad[0, 0].abs().max() < 1e-6
    assert loss.boxes.item() == pytest.approx(2 * (1 - 0.8))


@pytest.mark.parametrize(("task_alignment", "expected_sign"), [(0.0, -1), (0.5, 1)])
def test_task_alignment_lowers_the_score_target_of_worse_priors(task_alignment, expected_sign):
    priors = torch.tensor([[5.0, 5, 10, 10], [7, 5, 10, 10]])  # at IoU 1 and 2/3
    stage = Predictions(torch.zeros(1, 2, 4), torch.zeros(1, 2, 2, requires_grad=True))
    stage.logits.data[0, 1, 1] = log(0.4 / 0.6)
    recipe = Recipe(task_alignment=task_alignment)
    compute_loss([stage], priors, make_targets(FIRST_PRIOR_BOX), recipe).classes.backward()
    assert stage.logits.grad[0, :, 1].sign().tolist() == [-1, expected_sign]


def test_softmax_term_is_the_cross_entropy_of_the_positives():
    inputs = [make_predictions(class_count=3)], PRIORS, make_targets(FIRST_PRIOR_BOX)
    without_term, with_term = (compute_loss(*inputs, Recipe(softmax_weight=w)) for w in (0, 0.5))
    difference = with_term.classes - without_term.classes
    assert difference.item() == pytest.approx(0.5 * log(3), abs=1e-5)


@both_activations
def test_image_without_objects_trains_the_background_class(recipe):
    stage = make_predictions()
    loss = compute_loss([stage], PRIORS, make_targets([]), recipe)
    loss.total.backward()
    assert loss.classes > 0
    assert loss.boxes == 0
    assert stage.logits.grad[..., 0].sum() < 0
    assert not stage.offsets.grad.any()


@both_activations
def test_priors_in_a_crowd_region_are_ignored(recipe):
    stage, targets = make_predictions(), make_targets([], crowds=[0, 0, 310, 10])
    compute_loss([stage], PRIORS, targets, recipe).total.backward()
    assert find_priors_with_gradient(stage) == [16, 17, 18, 19]


@both_activations
def test_refinement_filters_easy_negatives_but_not_positives(recipe):
    first, second = make_predictions(class_count=1), make_predictions()
    first.logits.data[0, :18, 0] = 10
    compute_loss([first, second], PRIORS, make_targets(FIRST_PRIOR_BOX), recipe).total.backward()
    assert find_priors_with_gradient(second) == [0, 18, 19]


def test_second_stage_is_matched_against_refined_priors():
    first, second = make_predictions(class_count=1), make_predictions()
    first.offsets.data[0, 0, 0] = 2  # moves the prior exactly onto the object
    loss = compute_loss([first, second], PRIORS, make_targets([2, 0, 12, 10]), SOFTMAX)
    assert loss.boxes.item() == pytest.approx(0, abs=1e-9)


@both_activations
def test_unannotated_class_is_not_penalized_on_negatives(recipe):
    stage = make_predictions()
    stage.logits.data[0, 5, 2] = stage.logits.data[0, 9, 1] = 8  # a false positive of each class
    targets = make_targets(FIRST_PRIOR_BOX)._replace(labelled=torch.tensor([[True, False]]))
    compute_loss([stage], PRIORS, targets, recipe).classes.backward()
    gradient = stage.logits.grad[0]
    assert gradient[5, 2] <= 0
    assert gradient[9, 1] > 0.5
    assert gradient[0, 2] > 0  # a positive of one class is still a negative of the other


def test_absent_weight_scales_only_the_gradient_of_absent_classes():
    def compute_negative_gradient(absent_weight):
        stage, recipe = make_predictions(), Recipe(absent_weight=absent_weight)
        compute_loss([stage], PRIORS, make_targets(FIRST_PRIOR_BOX), recipe).classes.backward()
        return stage.logits.grad[0, 9, 1:]  # of the present class and the absent class

    ratios = compute_negative_gradient(4) / compute_negative_gradient(1)
    assert ratios.tolist() == pytest.approx([1, 4])


@both_activations
def test_detection_loss_uses_the_network_activation_and_the_recipe_weights(recipe):
    network = multibox.build("nano", ["a", "b"], size=64, **SMALL_NETWORK)
    network.card = replace(network.card, activation=recipe.activation)
    stages, targets = network(torch.randn(2, 3, 64, 64)), make_targets([8, 8, 40, 40])
    expected = compute_loss(stages, network.priors, targets, recipe)
    assert multibox.detection_loss(network, stages, targets) == expected
    weighted = multibox.detection_loss(network, stages, targets, Recipe(softmax_weight=0.5))
    assert (weighted.classes > expected.classes) == (recipe is SIGMOID)


@pytest.mark.parametrize(
    ("is_outer", "iou", "has_gradient"), [(False, 0.8, True), (True, 0.8, False), (True, 0.5, True)]
)
def test_outer_zoom_has_a_box_loss_only_below_its_iou(is_outer, iou, has_gradient):
    stage, targets = make_predictions(), make_targets([0, 0, 10, 10 * iou])
    targets = targets._replace(outer_zoom_mask=torch.tensor([is_outer]))
    compute_loss([stage], PRIORS, targets, Recipe(outer_zoom_iou=0.65)).total.backward()
    assert stage.offsets.grad.any() == has_gradient
    assert stage.logits.grad[0, 0].any()
