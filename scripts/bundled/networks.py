"""The teacher (DINOv2 beside a convolutional backbone) and the student's feature projectors."""

from copy import deepcopy

import timm
import torch
from shards import IMAGE_SIZE
from torch import Tensor, nn
from torch.nn import functional as F

from multibox.models.architectures.nano import NanoNeck
from multibox.models.heads import Head, Predictions
from multibox.models.initialization import init_prior_bias
from multibox.models.layers import conv_norm
from multibox.models.network import Network

DINOV2 = "vit_small_patch14_dinov2.lvd142m"
PATCH_SIZE, TOKEN_WIDTH = 14, 384
GRID_SIZE = IMAGE_SIZE // 16  # the patch grid is the student's stride-16 grid
EARLY_BLOCK_COUNT, SHARED_BLOCK_COUNT = 6, 8
TEACHER_NECK_WIDTH = 96


def create_dinov2(pretrained: bool) -> nn.Module:
    return timm.create_model(DINOV2, pretrained, img_size=GRID_SIZE * PATCH_SIZE)


class Teacher(nn.Module):
    """A detector on the student's priors.

    DINOv2's last four blocks exist twice: tuned for detection, and frozen for generic features.
    """

    def __init__(self, dinov2: nn.Module, student: Network) -> None:
        super().__init__()
        self.tuned_blocks = deepcopy(dinov2.blocks[SHARED_BLOCK_COUNT:])
        self.dinov2 = dinov2.requires_grad_(False).bfloat16()
        self.backbone = deepcopy(student.backbone)
        self.to_stride8 = nn.Linear(2 * TOKEN_WIDTH, 4 * 64)
        self.to_stride16 = nn.Linear(2 * TOKEN_WIDTH, TOKEN_WIDTH)
        fine, middle, coarse = self.backbone.channels
        channels = [fine + 64, middle + TOKEN_WIDTH, coarse + TOKEN_WIDTH]
        self.neck = NanoNeck(channels, TEACHER_NECK_WIDTH)
        widths = [TEACHER_NECK_WIDTH * factor for factor in (1, 2, 3, 3)]
        self.head = Head(widths, student.card, make_teacher_predictor)
        init_prior_bias(self)

    def forward(self, images: Tensor) -> tuple[Predictions, Tensor]:
        """Return the predictions, and the tokens that `extract_features` continues from."""
        with torch.no_grad():
            early_tokens = self.dinov2.blocks[:EARLY_BLOCK_COUNT](self._embed_patches(images))
            tokens = self.dinov2.blocks[EARLY_BLOCK_COUNT:SHARED_BLOCK_COUNT](early_tokens)
        with torch.autocast(images.device.type, torch.bfloat16):
            early, late = (
                F.layer_norm(to_grid(part), (TOKEN_WIDTH,)).bfloat16()
                for part in (early_tokens, self.tuned_blocks(tokens))
            )
            both = torch.cat([early, late], -1)
            grids = upsample_cells(self.to_stride8(both)), self.to_stride16(both), late
            additions = [grid.permute(0, 3, 1, 2) for grid in grids]
            additions[2] = F.avg_pool2d(additions[2], 2)
            pairs = zip(self.backbone(images), additions, strict=True)
            (predictions,) = self.head(self.neck([torch.cat(pair, 1) for pair in pairs]))
        return predictions, tokens

    def extract_features(self, tokens: Tensor) -> Tensor:
        """Return the frozen DINOv2's patch features, (N, GRID_SIZE, GRID_SIZE, TOKEN_WIDTH)."""
        return to_grid(self.dinov2.norm(self.dinov2.blocks[SHARED_BLOCK_COUNT:](tokens)))

    def _embed_patches(self, images: Tensor) -> Tensor:
        """As timm's embedding, but by a matrix product: a 14 x 14 convolution is slow."""
        images = F.interpolate(images, GRID_SIZE * PATCH_SIZE, mode="bilinear").bfloat16()
        patches = images.unflatten(3, (GRID_SIZE, PATCH_SIZE)).unflatten(2, (GRID_SIZE, PATCH_SIZE))
        patches = patches.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)
        projection = self.dinov2.patch_embed.proj
        tokens = F.linear(patches, projection.weight.flatten(1), projection.bias)
        class_tokens = self.dinov2.cls_token.expand(len(tokens), -1, -1)
        return torch.cat([class_tokens, tokens], 1) + self.dinov2.pos_embed


class Student(nn.Module):
    """A network, with linear maps from its features to DINOv2's. Only `network` is kept."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        _, middle, coarse = network.backbone.channels
        widths = [layer.in_channels for layer in network.head.get_box_layers()]
        self.backbone16 = nn.Linear(middle, TOKEN_WIDTH)
        self.backbone32 = nn.Linear(coarse, 4 * TOKEN_WIDTH)
        self.neck8 = nn.Linear(widths[0], TOKEN_WIDTH)
        self.neck16 = nn.Linear(widths[1], TOKEN_WIDTH)
        self.neck32 = nn.Linear(widths[2], 4 * TOKEN_WIDTH)

    def forward(self, images: Tensor) -> tuple[Predictions, list[Tensor]]:
        """Return the predictions, and projections of the backbone and of three neck levels."""
        with torch.autocast(images.device.type, torch.bfloat16):
            maps = self.network.backbone(images)
            levels = self.network.neck(maps)
            (predictions,) = self.network.head(levels)
            middle, coarse, level8, level16, level32 = (
                features.permute(0, 2, 3, 1)
                for features in (*maps[1:], F.avg_pool2d(levels[0], 2), *levels[1:3])
            )
            return predictions, [
                self.backbone16(middle) + upsample_cells(self.backbone32(coarse)),
                self.neck8(level8),
                self.neck16(level16),
                upsample_cells(self.neck32(level32)),
            ]


def make_teacher_predictor(level: int, channels: int, outputs: int) -> nn.Module:
    hidden, kernel = (64, 3) if outputs == 4 else (channels, 1)
    return conv_norm(channels, hidden, kernel).append(nn.Conv2d(hidden, outputs, 1))


def to_grid(tokens: Tensor) -> Tensor:
    """(N, 1 + GRID_SIZE ** 2, C) -> (N, GRID_SIZE, GRID_SIZE, C), without the class token."""
    return tokens[:, 1:].unflatten(1, (GRID_SIZE, GRID_SIZE))


def upsample_cells(features: Tensor) -> Tensor:
    """(N, H, W, 4 * C) -> (N, 2 * H, 2 * W, C): a pixel shuffle in channels-last order."""
    return features.unflatten(3, (2, 2, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
