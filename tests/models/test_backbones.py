"""Built-in and timm backbones. Pretrained weights come from a mock of the hub client."""

from hashlib import sha256

import huggingface_hub
import pytest
import timm
import torch
from safetensors.torch import save

import multibox
from multibox import MultiboxError
from multibox.models.backbones.mobilenet import MobileNetV3
from multibox.models.backbones.mobilenet_v4 import MOBILENET_V4_NAME, MobileNetV4Backbone
from multibox.models.backbones.resnet import ResNet
from multibox.models.backbones.timm_backbone import TimmBackbone
from multibox.models.registry import BUILTIN_ARCHITECTURES, build_uninitialized_network, create_card


class MockHub:
    """Serves one classifier, and caches it as a symlink to a blob named by its SHA-256."""

    def __init__(self, cache_directory):
        self.download_count, self.link = 0, cache_directory / "model.safetensors"

    def publish(self, name):
        self.classifier = timm.create_model(name).eval()
        return self.classifier

    def download(self, repo_id, filename, revision, force_download):
        assert repo_id == self.classifier.pretrained_cfg["hf_hub_id"]
        assert force_download == self.link.exists()
        content = save(self.classifier.state_dict())
        (blob := self.link.with_name(sha256(content).hexdigest())).write_bytes(content)
        self.link.unlink(missing_ok=True)
        self.link.symlink_to(blob)
        self.download_count += 1
        return str(self.link)

    def find_cached(self, repo_id, filename, revision):
        return str(self.link) if self.link.exists() else None


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = MockHub(tmp_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", hub.find_cached)
    return hub


@pytest.mark.parametrize("name", ["resnet10t", "convnext_atto", "ghostnet_100"])
def test_timm_backbone_matches_its_classifier(hub, name):
    classifier, images = hub.publish(name), torch.randn(1, 3, 64, 64)
    network = multibox.build("nano", ["a"], backbone=name, weights="imagenet").eval()
    backbone, outputs = network.backbone, []
    finest_layer = backbone.body.feature_info.module_name()[backbone.out_indices[0]]
    classifier.get_submodule(finest_layer).register_forward_hook(
        lambda _layer, _inputs, output: outputs.append(output)
    )
    classifier(images)
    torch.testing.assert_close(backbone(images)[0], outputs[0])
    assert name in network.card.terms[0]
    assert "ImageNet" in network.card.terms[0]


def test_weights_are_downloaded_once_unless_corrupt(hub):
    hub.publish("mobilenetv3_small_050")
    options = {"backbone": "hf-hub:timm/mobilenetv3_small_050.lamb_in1k", "weights": "imagenet"}
    for is_corrupt, expected_count in ((False, 1), (False, 1), (True, 2)):
        if is_corrupt:
            hub.link.write_bytes(hub.link.read_bytes()[:-1000] + bytes(1000))
        multibox.build("nano", ["a"], **options)
        assert hub.download_count == expected_count


def test_interrupted_download_raises_multibox_error(hub, monkeypatch):
    class RemoteProtocolError(Exception):
        """Not an `OSError`, like the exception of the hub client's HTTP library."""

    def fail_download(*_, **__):
        raise RemoteProtocolError("peer closed connection")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail_download)
    with pytest.raises(MultiboxError, match=r"peer closed connection.*--weights none"):
        multibox.build("nano", ["a"], weights="imagenet")


@pytest.mark.parametrize(
    ("arch", "name"),
    [*((arch, "resnet10t") for arch in BUILTIN_ARCHITECTURES), ("ssd300", "ghostnet_050")],
)
def test_every_architecture_accepts_a_timm_backbone_without_unused_parameters(arch, name):
    network = build_uninitialized_network(create_card(arch, ["a"], 96, {"backbone": name})).eval()
    assert network(torch.empty(0, 3, 96, 96))[-1].logits.shape == (0, len(network.priors), 2)
    sum(features.sum() for features in network.backbone(torch.ones(1, 3, 32, 32))).backward()
    assert all(parameter.grad is not None for parameter in network.backbone.parameters())


def test_backbone_determines_normalization():
    card = create_card("nano", ["a"], variant={"backbone": "tf_mobilenetv3_small_075"})
    assert card.normalisation.mean == card.normalisation.std == (127.5,) * 3
    card = create_card("nano", ["a"], variant={"backbone": "resnet18"})
    assert card.normalisation.std[0] == 58.395


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("vit_tiny_patch16_224", r"strides \[16\], but the neck needs \[8, 16, 32\]"),
        ("resnt18", "Did you mean resnet18"),
        ("resnet18.no_such_weights", "no backbone named"),
    ],
)
def test_unsupported_backbone_is_rejected(name, message):
    with pytest.raises(MultiboxError, match=message):
        multibox.build("nano", ["a"], backbone=name)


def create_classifier(name):
    """Create timm's model with non-default batch norm statistics, as after training."""
    torch.manual_seed(0)
    classifier = timm.create_model(name).eval().requires_grad_(False)
    for layer in classifier.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.running_var.uniform_(0.001, 0.01)
            layer.weight.copy_(layer.running_var.sqrt())
            layer.bias.normal_(std=0.1)
    return classifier


def test_mobilenet_matches_timm_and_reduced_tail_takes_leading_channels():
    classifier, images = create_classifier("mobilenetv3_large_100"), torch.randn(1, 3, 64, 64)
    full, reduced = MobileNetV3(reduced_tail=False).eval(), MobileNetV3(reduced_tail=True).eval()
    for backbone in (full, reduced):
        backbone.load_imagenet(classifier.state_dict())
    expected = classifier.forward_features(images)
    assert (full(images)[1] - expected).abs().max() < 1e-4 * expected.abs().max()
    assert torch.equal(reduced(images)[0], full(images)[0])
    assert torch.equal(reduced.coarse[3][0].weight, full.coarse[3][0].weight[:480, :80])


def test_resnet_loads_timm_weights():
    classifier, backbone = create_classifier("resnet50"), ResNet("resnet50").eval()
    backbone.load_imagenet(classifier.state_dict())
    features = torch.randn(1, 64, 8, 8)
    expected = classifier.layer1(features)
    assert (backbone.stage1(features) - expected).abs().max() < 1e-4 * expected.abs().max()
    assert torch.equal(backbone.stage4[2].main[2][0].weight, classifier.layer4[2].conv3.weight)


@pytest.mark.parametrize("strides", [(8, 16), (8, 16, 32)])
def test_builtin_mobilenet_v4_equals_timms(strides):
    reference = TimmBackbone(MOBILENET_V4_NAME, strides, dilate=False)
    backbone = MobileNetV4Backbone(len(strides))
    backbone.load_imagenet(reference.body.state_dict())
    assert list(backbone.state_dict()) == list(reference.state_dict())
    assert list(backbone.channels) == reference.channels
    images = torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(backbone(images), reference(images))
