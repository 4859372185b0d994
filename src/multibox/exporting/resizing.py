"""The same network with a fixed input: for `export --size`, and for the layouts that need one."""

from dataclasses import replace
from math import prod, sqrt

from multibox.boxes.ops import Size
from multibox.images.transforms import MAX_STRETCH, SIZE_DIVISOR
from multibox.inference.input_layout import MAX_CAMERA_ASPECT_RATIO
from multibox.models.config import ModelCard
from multibox.models.network import Network
from multibox.models.registry import build_uninitialized_network, get_architecture, resize_card
from multibox.utils.errors import MultiboxError

_PHOTO_ASPECT_RATIO = 3 / 2  # between 4:3 and 16:9


def choose_fixed_size(card: ModelCard) -> Size:
    """Return one input size in which padded images have about the scale that `predict` gives them.

    A dynamic model sees every image at the area of `card.size`. Fitting an image of another aspect
    ratio into that size would shrink its objects: to 75% for a 3:4 image in a 4:3 input.
    """
    if card.resize_mode != "dynamic" or max(card.size) > MAX_CAMERA_ASPECT_RATIO * min(card.size):
        return card.size
    if training := card.training_scale:
        side_ranges = zip(training.min_image_size, training.max_image_size, strict=True)
        has_one_shape = all(high <= MAX_STRETCH * low for low, high in side_ranges)
        # A small-object model derives its scale from `card.size`, and tiles what does not fit.
        if has_one_shape or training.object_sides:
            return card.size
    photo_length = SIZE_DIVISOR * round(sqrt(_PHOTO_ASPECT_RATIO * prod(card.size)) / SIZE_DIVISOR)
    side = max(photo_length, *card.size)
    return side, side


def resize_network(network: Network, size: Size) -> Network:
    """Return a network with the same weights and prior sizes, for a fixed input of `size`.

    At the model's own size, that is `network` itself, with an updated card.
    """
    card = network.card.with_fixed_input()
    if size == card.size:
        network.card = card
        return network
    if not get_architecture(card.arch).any_size:
        raise MultiboxError(
            f"--size: {card.arch} has a fixed input size, {card.size[0]} x {card.size[1]}. "
            "Train it with --size instead."
        )
    resized = build_uninitialized_network(replace(resize_card(card, size), score=None))
    resized.load_state_dict(network.state_dict())
    return resized.eval()
