"""Color jitter for a whole batch (N, H, W, 3), on the training device.

The loader samples the (N, 4) parameters: brightness offset (in 0 to 255), contrast factor,
saturation factor and hue shift (as a fraction of the hue circle).
"""

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

FILL_COLOR = (124, 116, 104)  # the ImageNet mean, for canvas areas that no image covers
_IDENTITY_PARAMS = np.array([0, 1, 1, 0], np.float32)


def sample_color_params(rng: Generator, max_hue_shift: float) -> np.ndarray:
    """Sample SSD's four photometric distortions, each with probability 0.5."""
    deltas = rng.uniform(-1, 1, 4) * (32, 0.5, 0.5, max_hue_shift)
    return _IDENTITY_PARAMS + (deltas * (rng.random(4) < 0.5)).astype(np.float32)


def distort_hsv(pixels: Tensor, params: Tensor) -> Tensor:
    """Adjust brightness and contrast in RGB, then saturation and hue in HSV, as SSD does."""
    brightness, contrast, saturation, hue_shift = params[:, None, None].unbind(-1)
    planes = pixels.movedim(-1, 0).contiguous()  # (3, N, H, W)
    rgb = ((planes + brightness).clamp_(0, 255) * contrast).clamp_(max=255)
    red, green, blue = rgb
    value = rgb.amax(0)
    chroma = value - rgb.amin(0)
    hue = torch.where(  # in units of 60 degrees
        value == red,
        green - blue,
        torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma),
    ) / (chroma + 1e-6)
    hue += 6 * hue_shift
    chroma = torch.minimum(chroma * saturation, value)
    # A channel is at its maximum within 60 degrees of its own hue, and its minimum beyond 120.
    distance = torch.stack([hue + 3, hue + 1, hue - 1]).remainder_(6).sub_(3).abs_()
    distorted = value - chroma * distance.sub_(1).clamp_(0, 1)
    # SSD distorts colors before it zooms out, so the fill color stays unchanged.
    red, green, blue = planes
    is_fill = (red == FILL_COLOR[0]) & (green == FILL_COLOR[1]) & (blue == FILL_COLOR[2])
    return torch.where(is_fill, planes, distorted).movedim(0, -1).contiguous()


def distort_linearly(pixels: Tensor, params: Tensor) -> Tensor:
    """Approximate `distort_hsv` with one matrix product: rotate and scale about the gray axis."""
    brightness, contrast, saturation, hue_shift = params[:, None, None].unbind(-1)
    identity = torch.eye(3, device=pixels.device)
    gray = torch.full_like(identity, 1 / 3)
    cross_product = (identity.roll(1, 1) - identity.roll(-1, 1)) / 3**0.5
    angle = 2 * torch.pi * hue_shift
    rotation = angle.cos() * (identity - gray) + angle.sin() * cross_product
    matrix = contrast * (gray + saturation * rotation)  # (N, 3, 3)
    distorted = torch.baddbmm(brightness * contrast, pixels.flatten(1, 2).float(), matrix)
    return distorted.clamp_(0, 255).view(pixels.shape)
