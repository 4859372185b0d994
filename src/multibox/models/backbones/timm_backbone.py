"""Any timm classifier as a backbone."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor

from multibox.boxes.ops import Size
from multibox.models.backbones.mobilenet_v4 import MOBILENET_V4_NAME, MobileNetV4Backbone
from multibox.models.backbones.pico import PicoBackbone
from multibox.models.backbones.pretrained import (
    Backbone,
    create_pretrained_model,
    find_timm_config,
    resolve_timm_name,
)
from multibox.models.config import ModelCard
from multibox.utils.errors import MultiboxError

# What timm raises for an unsupported option, or for a model without feature extraction.
_TIMM_ERRORS = (AssertionError, AttributeError, RuntimeError, TypeError, ValueError)
_CLASSIFIER_STRIDE = 32  # the usual stride of a classifier's last feature map

# The backbones of nano's family that do not need timm. Each takes the number of feature maps.
BUILTIN_BACKBONES: dict[str, Callable[[int], Backbone]] = {
    MOBILENET_V4_NAME: MobileNetV4Backbone,
    "pico": PicoBackbone,
}


class TimmBackbone(Backbone):
    """Outputs a feature map at each of `strides`.

    `size` is the input width and height, which some transformers require. If the last stride is
    below 32, the last stage is dilated, as in SSD's VGG. It is removed instead if `dilate` is false
    or the model does not support dilation.
    """

    def __init__(
        self,
        name: str,
        strides: Sequence[int] = (8, 16, 32),
        size: Size | None = None,
        dilate: bool = True,
    ) -> None:
        super().__init__()
        name = resolve_timm_name(name)
        config = find_timm_config(name)
        self.imagenet = name if config and config.has_weights else None
        self.options: dict[str, Any] = {"features_only": True}
        if size and has_fixed_input(name):
            self.options["img_size"] = size[::-1]
        try:
            self.body = self._create_body(name, strides[-1], dilate)
        except _TIMM_ERRORS as error:
            raise MultiboxError(f"timm cannot extract features from {name} ({error}).") from error
        available_strides = self.body.feature_info.reduction()
        if not set(strides) <= set(available_strides):
            raise MultiboxError(
                f"{name} has feature maps at strides {sorted(set(available_strides))}, but the "
                f"neck needs {list(strides)}. Choose a hierarchical backbone, such as resnet18: "
                "a plain ViT has a single stride."
            )
        self.out_indices = [available_strides.index(stride) for stride in strides]
        if "output_stride" in self.options:  # use the dilated stage
            self.out_indices[-1] = len(available_strides) - 1
        self.channels = [self.body.feature_info.channels()[index] for index in self.out_indices]
        self.channels_last = getattr(self.body, "output_fmt", None) == "NHWC"

    def _create_body(self, name: str, last_stride: int, dilate: bool) -> Any:
        """Create timm's feature extractor, and record its arguments in `self.options`."""
        import timm  # takes a second, and the built-in backbones do not need it

        if last_stride >= _CLASSIFIER_STRIDE:
            return timm.create_model(name, **self.options)
        if dilate:
            with suppress(*_TIMM_ERRORS):
                body = timm.create_model(name, **self.options, output_stride=last_stride)
                if body.feature_info.reduction()[-1] == last_stride:
                    self.options["output_stride"] = last_stride
                    return body
        strides = timm.create_model(name, **self.options).feature_info.reduction()
        self.options["out_indices"] = tuple(range(sum(stride <= last_stride for stride in strides)))
        body = timm.create_model(name, **self.options)
        # timm's MobileNets and EfficientNets would still run the unused stages.
        last_stage = body.feature_info.get_dicts()[-1].get("stage")
        if last_stage and hasattr(body, "blocks"):
            del body.blocks[last_stage:]
        return body

    def forward(self, images: Tensor) -> list[Tensor]:
        outputs = self.body(images)
        maps = [outputs[index] for index in self.out_indices]
        return [features.permute(0, 3, 1, 2) for features in maps] if self.channels_last else maps

    def load_pretrained(self) -> None:
        assert self.imagenet is not None
        weights = create_pretrained_model(self.imagenet, **self.options).state_dict()
        self.body.load_state_dict({name: weights[name] for name in self.body.state_dict()})


def has_fixed_input(name: str) -> bool:
    """Return whether `name` is a timm model whose input size is fixed at construction."""
    config = None if name in BUILTIN_BACKBONES else find_timm_config(name)
    return bool(config and config.fixed_input_size)


def build_backbone(
    card: ModelCard, strides: Sequence[int], **builtin: Callable[[], Backbone]
) -> Backbone:
    """Build the backbone that `card` names: one of `builtin`, by default the first, or timm's."""
    name = str(card.variant.get("backbone") or next(iter(builtin)))
    return builtin[name]() if name in builtin else TimmBackbone(name, strides, card.size)
