"""Maps from each project's state dict key prefixes to those of multibox."""

from collections.abc import Iterable

LayerNames = dict[str, str]

_VGG_INDICES = (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28, 31, 33)


def _map_vgg(layers: Iterable[str]) -> LayerNames:
    return {name: f"backbone.layers.{i}" for name, i in zip(layers, _VGG_INDICES, strict=True)}


def _map_sequential_vgg(prefix: str) -> LayerNames:
    return _map_vgg(f"{prefix}.{index}" for index in _VGG_INDICES)


def _map_ssd_extras(layers: Iterable[str]) -> LayerNames:
    return {name: f"neck.extras.{i // 2}.{i % 2 * 2}" for i, name in enumerate(layers)}


def _map_heads(boxes: str, classes: str, head: str = "head") -> LayerNames:
    return {boxes: f"{head}.boxes", classes: f"{head}.classes"}


_TORCHVISION_HEADS = _map_heads(
    "head.regression_head.module_list", "head.classification_head.module_list"
)

TORCHVISION_SSD = {
    **_map_vgg(
        [f"backbone.features.{index}" for index in _VGG_INDICES[:10]]
        + [f"backbone.extra.0.{index}" for index in ("1", "3", "5", "7.1", "7.3")]
    ),
    "backbone.scale_weight": "neck.norm.weight",
    **{f"backbone.extra.{block + 1}": f"neck.extras.{block}" for block in range(4)},
    **_TORCHVISION_HEADS,
}

TORCHVISION_SSDLITE = {
    "backbone.features.0.0": "backbone.fine.0",
    **{f"backbone.features.0.{block}.block": f"backbone.fine.{block}" for block in range(1, 13)},
    "backbone.features.0.13": "backbone.fine.13",
    **{f"backbone.features.1.0.{part + 1}": f"backbone.coarse.0.{part}" for part in range(3)},
    **{f"backbone.features.1.{block}.block": f"backbone.coarse.{block}" for block in (1, 2)},
    "backbone.features.1.3": "backbone.coarse.3",
    "backbone.extra": "neck",
    **_TORCHVISION_HEADS,
}

AMDEGROOT = {
    **_map_sequential_vgg("vgg"),
    "L2Norm": "neck.norm",
    **_map_ssd_extras(f"extras.{i}" for i in range(8)),
    **_map_heads("loc", "conf"),
}

_TUTORIAL_MAPS = ("conv4_3", "conv7", "conv8_2", "conv9_2", "conv10_2", "conv11_2")
_TUTORIAL_VGG = [
    f"base.conv{block}_{layer + 1}"
    for block, layers in enumerate((2, 2, 3, 3, 3), start=1)
    for layer in range(layers)
]
TUTORIAL = {
    **_map_vgg([*_TUTORIAL_VGG, "base.conv6", "base.conv7"]),
    "rescale_factors": "neck.norm.weight",
    **_map_ssd_extras(f"aux_convs.conv{block}_{i}" for block in range(8, 12) for i in (1, 2)),
    **{f"pred_convs.loc_{name}": f"head.boxes.{i}" for i, name in enumerate(_TUTORIAL_MAPS)},
    **{f"pred_convs.cl_{name}": f"head.classes.{i}" for i, name in enumerate(_TUTORIAL_MAPS)},
}


def map_lufficc(extra_layer_count: int) -> LayerNames:
    return {
        **_map_sequential_vgg("backbone.vgg"),
        "backbone.l2_norm": "neck.norm",
        **_map_ssd_extras(f"backbone.extras.{i}" for i in range(extra_layer_count)),
        **_map_heads("box_head.predictor.reg_headers", "box_head.predictor.cls_headers"),
    }


def _map_rfb(source: str, target: str) -> LayerNames:
    return {
        **{f"{source}.branch{branch}": f"{target}.main.0.{branch}" for branch in range(4)},
        f"{source}.ConvLinear": f"{target}.main.1",
        f"{source}.shortcut": f"{target}.shortcut",
    }


RFBNET = {
    **_map_sequential_vgg("base"),
    **_map_rfb("Norm", "neck.on_conv4_3"),
    **_map_rfb("extras.0", "neck.on_conv7"),
    **_map_rfb("extras.1", "neck.extras.0"),
    **_map_rfb("extras.2", "neck.extras.1"),
    **{f"extras.{3 + index}": f"neck.extras.{2 + index // 2}.{index % 2}" for index in range(4)},
    **_map_heads("loc", "conf"),
}

REFINEDET = {
    **_map_sequential_vgg("vgg"),
    "conv4_3_L2Norm": "neck.norms.0",
    "conv5_3_L2Norm": "neck.norms.1",
    "extras.0": "neck.extra.0",
    "extras.1": "neck.extra.2",
    **{
        f"tcb0.{3 * level + layer}": f"neck.transfer.{level}.lateral.{layer}"
        for level in range(4)
        for layer in (0, 2)
    },
    **{f"tcb1.{level}": f"neck.transfer.{level}.enlarge" for level in range(3)},
    **{f"tcb2.{3 * level + 1}": f"neck.transfer.{level}.smooth.0" for level in range(4)},
    **_map_heads("arm_loc", "arm_conf", "head.refine"),
    **_map_heads("odm_loc", "odm_conf", "head.detect"),
}


def _map_u_module(source: str, target: str) -> LayerNames:
    """Map one U-module. The authors number the decoder layers from the coarsest level."""
    return {
        f"{source}.layers": f"{target}.encoder",
        f"{source}.toplayer.0": f"{target}.top",
        **{f"{source}.latlayer.{i}": f"{target}.lateral.{4 - i}" for i in range(5)},
        **{f"{source}.smooth.{i}": f"{target}.smooth.{4 - i}" for i in range(5)},
    }


M2DET = {
    **_map_sequential_vgg("base"),
    "reduce": "neck.from_conv4_3",
    "up_reduce": "neck.from_conv7",
    **{f"leach.{i}": "neck.thin" for i in range(8)},  # copies of one shared layer
    **{
        source: target
        for index in range(8)
        for source, target in _map_u_module(f"unet{index + 1}", f"neck.chain.{index}").items()
    },
    **{f"sfam_module.{fc}.{i}": f"neck.sfam.{fc}" for fc in ("fc1", "fc2") for i in range(6)},
    "Norm": "neck.finest_norm",
    **_map_heads("loc", "conf"),
}


def translate_key(key: str, names: LayerNames) -> str | None:
    """Translate `key` by its longest prefix in `names`, or return `None` if there is none."""
    parts = key.split(".")
    for length in range(len(parts), 0, -1):
        if target := names.get(".".join(parts[:length])):
            rest = ({"conv": "0", "bn": "1"}.get(part, part) for part in parts[length:])
            return ".".join([target, *rest])
    return None
