"""RFBNet: Receptive Field Block Net (Liu, Huang and Wang, 2018), on VGG-16."""

from collections.abc import Sequence

from torch import Tensor, nn

from multibox.models.architectures.base import Member, PaperTraining, PublishedAccuracy
from multibox.models.architectures.ssd import STEPS, VOC_SIDES
from multibox.models.backbones.timm_backbone import build_backbone
from multibox.models.backbones.vgg import VGG
from multibox.models.config import ModelCard, Priors, Suppression
from multibox.models.layers import Concat, Extras, Residual, conv_norm
from multibox.models.network import Network
from multibox.models.priors import standard_levels

RATIOS = ((2, 3), (2, 3), (2, 3), (2, 3), (2,), (2,))


def _make_branch(
    channels: int, *layers: tuple[int, int | tuple[int, int]], dilation: int, stride: int = 1
) -> nn.Sequential:
    """Stack `layers`, each (out_channels, kernel), with `stride` in the last; add a dilated 3x3."""
    branch = nn.Sequential()
    for number, (width, kernel) in enumerate(layers, start=1):
        branch.append(conv_norm(channels, width, kernel, stride if number == len(layers) else 1))
        channels = width
    return branch.append(conv_norm(channels, channels, 3, dilation=dilation, activation=None))


def _make_rfb(in_channels: int, out_channels: int, stride: int) -> Residual:
    """Create a receptive field block, whose branches pair larger kernels with larger dilations."""
    narrow, medium, wide = in_channels // 8, in_channels * 3 // 16, in_channels // 4
    branches = [
        _make_branch(in_channels, (wide, 1), dilation=2, stride=stride),
        _make_branch(in_channels, (narrow, 1), (wide, 3), dilation=3, stride=stride),
        _make_branch(in_channels, (narrow, 1), (medium, 3), (wide, 3), dilation=5, stride=stride),
    ]
    main = nn.Sequential(Concat(branches), conv_norm(3 * wide, out_channels, 1, activation=None))
    return Residual(main, conv_norm(in_channels, out_channels, 1, stride, activation=None))


def _make_small_rfb(in_channels: int) -> Residual:
    """Create RFB-s, the block for the finest map, which has more branches and smaller kernels."""
    branches = [
        _make_branch(in_channels, (128, 1), dilation=1),
        _make_branch(in_channels, (128, 1), (128, (3, 1)), dilation=3),
        _make_branch(in_channels, (128, 1), (128, (1, 3)), dilation=3),
        _make_branch(in_channels, (64, 1), (96, (1, 3)), (128, (3, 1)), dilation=5),
    ]
    main = nn.Sequential(Concat(branches), conv_norm(4 * 128, 512, 1, activation=None))
    return Residual(main, conv_norm(in_channels, 512, 1, activation=None))


class RFBNeck(nn.Module):
    """Receptive field blocks on the four finest levels, then two plain extra blocks."""

    def __init__(self, fine_channels: int, coarse_channels: int) -> None:
        super().__init__()
        self.on_conv4_3 = _make_small_rfb(fine_channels)
        self.on_conv7 = _make_rfb(coarse_channels, 1024, stride=1)
        self.extras = Extras([_make_rfb(1024, 512, stride=2), _make_rfb(512, 256, stride=2)])
        for _ in range(2):
            block = nn.Sequential(conv_norm(256, 128, 1), conv_norm(128, 256, 3, padding=0))
            self.extras.append(block)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        conv4_3, conv7 = maps
        return self.extras([self.on_conv4_3(conv4_3), self.on_conv7(conv7)])


def build_rfbnet300(card: ModelCard) -> Network:
    backbone = build_backbone(card, (8, 16), vgg16=VGG)
    return Network(card, backbone, RFBNeck(*backbone.channels))


RFBNET300 = Member(
    name="rfbnet300",
    summary="Dilated multi-branch blocks enlarge the receptive field",
    assemble=build_rfbnet300,
    side=300,
    priors=Priors(standard_levels(VOC_SIDES, RATIOS, STEPS), clip="all"),
    suppression=Suppression(top_k=None, plus_one=True),
    variant={"backbone": "vgg16"},
    paper=PaperTraining(
        learning_rate=4e-3,
        steps=None,
        epochs=300,
        warm_up=5 / 300,
        lr_milestones=((150 / 300, 0.1), (200 / 300, 0.01), (250 / 300, 0.001)),
        caffe_biases=False,
        augmentation="rfb",
    ),
    published=PublishedAccuracy(voc=0.807, coco=0.303),
)
