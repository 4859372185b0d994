"""A gate that lowers the scores of added classes in scenes unlike their training images.

An added class has seen negatives only in its own dataset, but runs wherever the base model does.
Elsewhere it fires on look-alikes, such as bare heads for `helmet`, which its own features do not
separate. The frozen backbone does recognize the unfamiliar scene, so the class needs stronger
evidence there. The penalty is bounded, so that a clear object is still found in any scene.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

MAX_LOGIT_PENALTY = 1.0  # a score of 0.6 becomes 0.36

# The penalty ramps up between these quantiles of the training images' distances.
_RAMP_QUANTILES = (0.6, 0.9)
_MIN_RAMP_RATIO = 1.6  # of its end to its start, because frames of one camera barely vary
_STD_FLOOR = 0.1  # of the mean over channels; a nearly constant channel would dominate
_EPSILON = 1e-3


class SceneGate(nn.Module):
    """Measures an image's distance from a diagonal Gaussian over pooled backbone features."""

    mean: Tensor  # (channels,)
    scale: Tensor  # (channels,) such that the ramp is one unit of distance long
    offset: Tensor  # (1,) the distance at which the ramp starts

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        for name, size in (("mean", channel_count), ("scale", channel_count), ("offset", 1)):
            self.register_buffer(name, torch.zeros(size))

    def forward(self, feature_map: Tensor, logits: Tensor) -> Tensor:
        """Add the penalty to the background of (N, P, 1 + classes) `logits`, in `eval` mode."""
        if self.training:
            return logits
        deviations = (pool_features(feature_map) - self.mean) * self.scale
        distances = (deviations * deviations).mean(1, keepdim=True)
        penalty = MAX_LOGIT_PENALTY * (distances - self.offset).clamp(0, 1)
        return torch.cat([logits[..., :1] + penalty[:, None].to(logits.dtype), logits[..., 1:]], -1)

    def fit(self, features: Tensor) -> None:
        """Fit to the (N, channels) pooled `features` of familiar images, if N is at least 3."""
        if (count := len(features)) < 3:
            return
        variance, mean = torch.var_mean(features, 0)
        floor = _STD_FLOOR * variance.sqrt().mean() + _EPSILON
        # Leave-one-out distances, which are those of new images even if `count` is small.
        squares = ((features - mean) * count / (count - 1)).square()
        variances = ((count - 1) * variance - squares * (count - 1) / count) / (count - 2)
        distances = (squares / (variances.clamp(min=0).sqrt() + floor).square()).mean(1)
        start, end = distances.quantile(distances.new_tensor(_RAMP_QUANTILES)).tolist()
        length = max(end, _MIN_RAMP_RATIO * start) - start + _EPSILON
        self.mean.copy_(mean)
        self.scale.copy_(1 / ((variance.sqrt() + floor) * length**0.5))
        self.offset.fill_(start / length)


def pool_features(feature_map: Tensor) -> Tensor:
    """Average an (N, channels, H, W) map to (N, channels), in float32."""
    return F.adaptive_avg_pool2d(feature_map, 1).flatten(1).float()
