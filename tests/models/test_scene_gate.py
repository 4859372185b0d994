from dataclasses import replace

import pytest
import torch

import multibox
from multibox.models.registry import build_network
from multibox.models.scene_gate import MAX_LOGIT_PENALTY, SceneGate
from multibox.models.transfer import add_branch, extract_closest_branch


def sample_features(count, seed, spread=1.0):
    generator = torch.Generator().manual_seed(seed)
    return 5 + spread * torch.randn(count, 200, generator=generator) * torch.linspace(0, 2, 200)


def measure_penalties(gate, features):
    logits = gate(features[..., None, None], torch.zeros(len(features), 1, 3))
    assert not logits[..., 1:].any()
    return logits[:, 0, 0]


@pytest.mark.parametrize("image_count", [5, 160])
def test_only_unfamiliar_scenes_are_penalized_and_by_a_bounded_amount(image_count):
    gate = SceneGate(200).eval()
    gate.fit(sample_features(image_count, seed=0))
    assert measure_penalties(gate, sample_features(100, seed=1)).mean() < 0.1
    for spread in (3, 1000):
        penalties = measure_penalties(gate, sample_features(100, seed=2, spread=spread))
        assert (penalties == MAX_LOGIT_PENALTY).all()
    assert not measure_penalties(gate.train(), sample_features(100, seed=2, spread=3)).any()


@pytest.mark.parametrize("image_count", [1, 2, 10])
def test_identical_images_are_familiar(image_count):
    gate, features = SceneGate(200).eval(), sample_features(1, seed=0).repeat(image_count, 1)
    gate.fit(features)
    assert measure_penalties(gate, features).max() < 1e-3


@torch.no_grad()
def test_gate_applies_only_to_its_own_branch_and_not_to_fine_tuning():
    base = multibox.build("nano", ["a"], backbone="lcnet_035", size=64).eval()
    card = replace(base.card, classes=("b",), scene_gates=(0,))
    branch = build_network(card).eval()
    branch.load_state_dict(base.state_dict(), strict=False)
    branch.gates["0"].offset.fill_(-1)  # every scene is unfamiliar
    combined = add_branch(base, branch)
    images = torch.zeros(1, 3, 64, 64)
    expected = base(images)[-1].logits
    old, new = combined(images)[-1].logits.chunk(2, 1)
    torch.testing.assert_close(old[..., :2], expected)
    torch.testing.assert_close(new[..., 0], expected[..., 0] + MAX_LOGIT_PENALTY)
    torch.testing.assert_close(extract_closest_branch(combined, ["b"])(images)[-1].logits, expected)
