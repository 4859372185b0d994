"""VGG-16 with its fully connected layers converted to convolutions, as in SSD."""

from collections.abc import Sequence

from torch import Tensor, nn

from multibox.models.backbones.pretrained import Backbone

CONV4_3, CONV5_3, CONV7 = 22, 29, 34  # indices in `VGG.layers` of these convolutions' ReLUs

_BLOCK_WIDTHS = ((64, 64), (128, 128), (256, 256, 256), (512, 512, 512), (512, 512, 512))


class VGG(Backbone):
    """Outputs the layers at `out_indices`. Conv7 has stride 16, or 32 with `strided_pool5`."""

    imagenet = "vgg16.tv_in1k"

    def __init__(
        self, out_indices: Sequence[int] = (CONV4_3, CONV7), strided_pool5: bool = False
    ) -> None:
        super().__init__()
        self.out_indices = out_indices
        self.channels = [1024 if index == CONV7 else 512 for index in out_indices]
        self.layers, in_channels = nn.Sequential(), 3
        for block, widths in enumerate(_BLOCK_WIDTHS, start=1):
            for width in widths:
                self._append_conv(in_channels, width, 3)
                in_channels = width
            if block < 5 or strided_pool5:
                self.layers.append(nn.MaxPool2d(2, ceil_mode=block == 3))  # 75 rounds up to 38
            else:
                self.layers.append(nn.MaxPool2d(3, stride=1, padding=1))
        self._append_conv(512, 1024, 3, dilation=3 if strided_pool5 else 6)
        self._append_conv(1024, 1024, 1)

    def _append_conv(self, in_channels: int, width: int, kernel: int, dilation: int = 1) -> None:
        padding = dilation * (kernel // 2)
        layer = nn.Conv2d(in_channels, width, kernel, padding=padding, dilation=dilation)
        # Without batch norm, activations vanish over fifteen layers unless He-initialized.
        nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
        self.layers.extend([layer, nn.ReLU(inplace=True)])

    def forward(self, images: Tensor) -> list[Tensor]:
        maps, features = [], images
        for index, layer in enumerate(self.layers):
            features = layer(features)
            if index in self.out_indices:
                maps.append(features)
        return maps

    def load_imagenet(self, weights: dict[str, Tensor]) -> None:
        """Load timm's weights, subsampling fc6 and fc7 by 4 in channels and by 3 spatially."""
        state = {
            name.removeprefix("features."): tensor
            for name, tensor in weights.items()
            if name.startswith("features.")
        }
        state["31.weight"] = weights["pre_logits.fc1.weight"][::4, :, ::3, ::3]
        state["31.bias"] = weights["pre_logits.fc1.bias"][::4]
        state["33.weight"] = weights["pre_logits.fc2.weight"][::4, ::4]
        state["33.bias"] = weights["pre_logits.fc2.bias"][::4]
        self.layers.load_state_dict(state)
