"""Define a custom architecture, then train, export and load it like a built-in one.

python examples/own_member.py DATA [EPOCHS]
"""

import sys

from torch import Tensor, nn

import multibox
from multibox.models import parts


class PlainBackbone(parts.Backbone):
    """Five convolutions that return feature maps at strides 8 and 16."""

    channels = (48, 96)

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(
            parts.conv_norm(3, 16, 3, stride=2),
            parts.conv_norm(16, 32, 3, stride=2),
            parts.conv_norm(32, 48, 3, stride=2),
            parts.conv_norm(48, 48, 3),
        )
        self.coarse = parts.conv_norm(48, 96, 3, stride=2)

    def forward(self, images: Tensor) -> list[Tensor]:
        features = self.fine(images)
        return [features, self.coarse(features)]


def build_network(card: parts.ModelCard) -> parts.Network:
    neck = parts.Extras([parts.conv_norm(96, 96, 3, stride=2)])  # adds a feature map at stride 32
    # Head widths and prior grids are derived from the feature maps.
    return parts.Network(card, PlainBackbone(), neck)


PLAIN = parts.Member(
    name="plain128",
    summary="Six plain convolutions",
    assemble=build_network,
    side=128,
    priors=parts.Priors(parts.standard_levels(sides=(16, 32, 64, 128), ratios=[(2,)] * 3)),
)

if __name__ == "__main__":
    multibox.register(PLAIN)
    epochs = int(sys.argv[2]) if len(sys.argv) > 2 else 30
    run = multibox.train(sys.argv[1], arch="plain128", epochs=epochs, out="runs/plain")
    multibox.export(run, out="plain.onnx")
    print(multibox.load(run))
