import pytest
import torch
from support.training import TINY_OPTIONS

import multibox
from multibox.data.loading import load_dataset
from multibox.models.heads import view_per_prior
from multibox.models.storage import save_network
from multibox.training.class_initialization import fit_discriminants


def test_discriminants_separate_groups_despite_a_dominant_shared_component():
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(2000, 32, generator=generator)
    features += 3 * torch.randn(2000, 1, generator=generator) + 10
    weights = torch.zeros(2000, 3)
    weights[:40, 0] = weights[40:80, 1] = 1
    features[:40, :8] += 4
    features[40:80, 8:16] += 4

    directions, offsets = fit_discriminants(features, weights)

    logits = features @ directions.T + offsets
    assert logits[:40, 0].min() > logits[40:, 0].quantile(0.99)
    assert logits[40:80, 1].min() > logits[80:, 1].quantile(0.99)
    assert logits.mean(0).abs().max() < 1e-3
    assert logits[:, :2].std(0).tolist() == pytest.approx([0.8, 0.8], abs=0.2)
    assert not logits[:, 2].any()  # the empty group


def test_discriminants_of_constant_features_are_zero():
    directions, offsets = fit_discriminants(torch.zeros(10, 4), torch.ones(10, 2))
    assert not directions.any()
    assert not offsets.any()


def test_training_fits_only_the_classes_that_the_detector_lacks(shapes, tmp_path, before_step):
    known_class = load_dataset(shapes).classes[0]
    source = multibox.build(
        "nano", [known_class], backbone="lcnet_035", variant={"width": 16}, size=64, weights="none"
    )
    save_network(source, tmp_path / "source.safetensors")
    kernels = []

    def get_kernels(network):
        head = network.head
        return [view_per_prior(layer, head.logits_per_prior)[0][0] for layer in head.classes]

    before_step(0, lambda step: kernels.extend(k.clone() for k in get_kernels(step.network)))
    options = TINY_OPTIONS | {"weights": tmp_path / "source.safetensors"}
    multibox.train(
        shapes, out=tmp_path / "run", recipe={"steps": 1, "class_init_images": 16}, **options
    )

    for kernel, source_kernel in zip(kernels, get_kernels(source), strict=True):
        assert torch.equal(kernel[:2], source_kernel[:2])  # the background and the known class
    # Without the fit, every new class would be the mean of the source's classes.
    assert not torch.equal(kernels[0][2], kernels[0][1])
