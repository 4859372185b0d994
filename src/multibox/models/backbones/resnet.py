"""ResNet (He et al., 2016) as used by DSSD: Caffe-style strides and a dilated last stage."""

from functools import partial

from torch import Tensor, nn

from multibox.models.backbones.pretrained import Backbone, copy_layers
from multibox.models.layers import Residual, conv_norm

conv_bn = partial(conv_norm, eps=1e-3)

DEPTHS = {"resnet101": (3, 4, 23, 3), "resnet50": (3, 4, 6, 3)}  # bottleneck blocks per stage


def make_bottleneck(
    in_channels: int,
    width: int,
    out_channels: int,
    kernel: int = 1,
    stride: int = 1,
    *,
    dilation: int = 1,
    project: bool = True,
) -> Residual:
    """Create a bottleneck block. Its shortcut is a projection if `project`, or else the identity.

    `kernel` and `stride` apply, without padding, to the first convolution of both paths.
    """
    expand = conv_bn(width, out_channels, 1, activation=None)
    # A small residual scale keeps activations from exploding over thirty untrained blocks.
    nn.init.constant_(expand.get_parameter("1.weight"), 0.1)
    reduce = conv_bn(in_channels, width, kernel, stride, 0)
    main = nn.Sequential(reduce, conv_bn(width, width, 3, dilation=dilation), expand)
    if not project:
        return Residual(main, nn.Identity())
    return Residual(main, conv_bn(in_channels, out_channels, kernel, stride, 0, activation=None))


def _make_stage(
    in_channels: int, width: int, depth: int, stride: int, dilation: int = 1
) -> nn.Sequential:
    make_block = partial(make_bottleneck, width=width, out_channels=4 * width, dilation=dilation)
    first = make_block(in_channels, stride=stride)
    return nn.Sequential(first, *(make_block(4 * width, project=False) for _ in range(depth - 1)))


class ResNet(Backbone):
    """Outputs 512 channels at stride 8 and 2048 channels at stride 16."""

    channels = (512, 2048)

    def __init__(self, name: str) -> None:
        super().__init__()
        self.imagenet = f"{name}.a1_in1k"
        self.depths = DEPTHS[name]
        self.stem = conv_bn(3, 64, 7, stride=2).append(nn.MaxPool2d(3, stride=2))
        self.stage1 = _make_stage(64, 64, self.depths[0], stride=1)
        self.stage2 = _make_stage(256, 128, self.depths[1], stride=2)
        self.stage3 = _make_stage(512, 256, self.depths[2], stride=2)
        self.stage4 = _make_stage(1024, 512, self.depths[3], stride=1, dilation=2)

    def forward(self, images: Tensor) -> list[Tensor]:
        fine = self.stage2(self.stage1(self.stem(images)))
        return [fine, self.stage4(self.stage3(fine))]

    def load_imagenet(self, weights: dict[str, Tensor]) -> None:
        main = ("conv1", "bn1", "conv2", "bn2", "conv3", "bn3")
        names = [
            f"layer{stage}.{block}.{layer}"
            for stage, depth in enumerate(self.depths, start=1)
            for block in range(depth)
            for layer in (main if block else (*main, "downsample.0", "downsample.1"))
        ]
        copy_layers(self, weights, ["conv1", "bn1", *names])
