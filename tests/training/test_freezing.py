import multibox
from multibox.training.freezing import freeze_layers


def test_early_freezes_the_layers_up_to_stride_four():
    network = multibox.build("nano", ["a"], size=64)
    freeze_layers(network, ["early"])
    frozen = [name for name, weight in network.named_parameters() if not weight.requires_grad]
    assert len(frozen) == 9
    assert all(".body.blocks.0." in name or ".blocks." not in name for name in frozen)


def test_early_freezes_a_contiguous_prefix_including_squeeze_and_excitation():
    network = multibox.build("small", ["a"], size=64)
    freeze_layers(network, ["early"])
    is_trainable = [weight.requires_grad for weight in network.backbone.parameters()]
    assert not network.backbone.body.blocks[0][0].se.conv_reduce.weight.requires_grad
    assert is_trainable == sorted(is_trainable)
