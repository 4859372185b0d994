"""Draw each step of SSD on an example image, using the library's training and prediction code.

    python scripts/figures/steps.py

Priors and matching use SSD300. Figures that need trained weights use the bundled model.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
import torch
from panels import PanelGrid, Scene
from svg import add_element, add_text, save_figure
from torch import Tensor

import multibox
from multibox.boxes.ops import box_iou
from multibox.inference.postprocess import postprocess_batch
from multibox.loading import load_network
from multibox.models import box_coder
from multibox.models.heads import Predictions
from multibox.models.network import Network, compute_class_margins
from multibox.training.loss import multibox_loss
from multibox.training.matching import BACKGROUND, match_by_iou, match_by_prediction

TRUTH_COLOR, PRIOR_COLOR, POSITIVE_COLOR, NEGATIVE_COLOR, PREDICTION_COLOR = (
    "#ffffff",
    "#4fd2ff",
    "#6df08b",
    "#ff8a70",
    "#ffd83d",
)
NMS_SCORE = 0.5

ssd = multibox.build("ssd300", ["motorbike"]).eval()
nano = load_network("bundled").eval()
MOTORCYCLE_LABEL = nano.card.classes.index("motorbike")
SSD_SCENE, NANO_SCENE = Scene(ssd.card.size[0]), Scene(nano.card.size[0])


class Level(NamedTuple):
    grid_size: int  # cells per side of the feature map
    priors_per_cell: int
    rows: slice  # this level's rows in `network.priors`

    def __str__(self) -> str:
        return f"{self.grid_size} \N{MULTIPLICATION SIGN} {self.grid_size}"


def iter_levels(network: Network) -> Iterator[Level]:
    maps = network.neck(network.backbone(torch.empty(0, 3, *network.card.size)))
    start = 0
    for features, level in zip(maps, network.card.priors.levels, strict=True):
        grid_size, priors_per_cell = features.shape[2], len(level.shapes)
        yield Level(
            grid_size,
            priors_per_cell,
            slice(start, start := start + grid_size**2 * priors_per_cell),
        )


@cache
@torch.no_grad()
def predict_scene(scene: Scene) -> tuple[Predictions, Tensor, Tensor]:
    """Return the bundled model's raw output, boxes (1, P, 4) and scores (1, P, classes)."""
    stages = nano(nano.normalise(torch.from_numpy(np.array(scene.render()))[None]))
    return stages[-1], *nano.decode(stages)


def match_priors(network: Network, scene: Scene) -> Tensor:
    """Return a (P,) mask of the priors that IoU matching assigns to the motorcycle."""
    corners = box_coder.cxcywh_to_xyxy(network.priors)[None]
    return match_by_iou(corners, scene.make_targets())[0] != BACKGROUND


def zoom_out(scene: Scene) -> Scene:
    return replace(scene, zoom=0.33, offset=(0.42, 0.4))


def draw_priors() -> Element:
    grid = PanelGrid(columns=3, rows=2)
    for level, prior_level in zip(iter_levels(ssd), ssd.card.priors.levels, strict=True):
        level_priors = ssd.priors[level.rows]
        subtitle = f"{level.priors_per_cell} priors per cell, {len(level_priors):,} in total"
        panel = grid.add_panel(SSD_SCENE, f"{level} feature map", subtitle)
        panel.draw_grid(level.grid_size, prior_level.step)
        cell = level_priors.view(level.grid_size, level.grid_size, -1, 4)[
            level.grid_size // 2, level.grid_size // 2
        ]
        panel.draw_boxes(box_coder.cxcywh_to_xyxy(cell), PRIOR_COLOR)
        panel.draw_points(cell[0, :2], PRIOR_COLOR)
    return grid.figure


def draw_score_maps() -> Element:
    grid = PanelGrid(columns=4, rows=2)
    for scene in (NANO_SCENE, zoom_out(NANO_SCENE)):
        scores = predict_scene(scene)[2][0, :, MOTORCYCLE_LABEL]
        for level in iter_levels(nano):
            level_scores, step = scores[level.rows], scene.side / level.grid_size
            panel = grid.add_panel(
                scene, f"{level} feature map", f"Maximum score {level_scores.max():.2f}"
            )
            panel.draw_grid(level.grid_size, step)
            for center, score in zip(
                nano.priors[level.rows, :2], level_scores.tolist(), strict=True
            ):
                if score > 0.1:
                    cell = torch.cat([center - step / 2, center + step / 2])
                    panel.draw_boxes(cell, "none", fill=PREDICTION_COLOR, opacity=0.8 * score)
    return grid.figure


def draw_matching() -> Element:
    grid, corners = PanelGrid(columns=3), box_coder.cxcywh_to_xyxy(ssd.priors)
    iou, best_index = box_iou(SSD_SCENE.box, corners).max(0)
    panel = grid.add_panel(SSD_SCENE, "Best-matching prior", f"IoU {iou:.2f} with the white box")
    panel.draw_boxes(corners[best_index], POSITIVE_COLOR, 2)
    panel.draw_boxes(SSD_SCENE.box, TRUTH_COLOR, 2.5)
    for scene, title in (
        (SSD_SCENE, "All priors with IoU ≥ 0.5"),
        (zoom_out(SSD_SCENE), "A small object"),
    ):
        positive = match_priors(ssd, scene)
        sides = ", ".join(
            str(level.grid_size) for level in iter_levels(ssd) if positive[level.rows].any()
        )
        panel = grid.add_panel(scene, title, f"{positive.sum()} positives. Maps: {sides}")
        panel.draw_boxes(corners[positive], POSITIVE_COLOR, 1)
        panel.draw_boxes(scene.box, TRUTH_COLOR, 2.5)
    return grid.figure


def draw_box_coding() -> Element:
    grid, corners = PanelGrid(columns=2), box_coder.cxcywh_to_xyxy(ssd.priors)
    scene = replace(SSD_SCENE, zoom=0.8, offset=(0.15, 0.12))
    box, is_visible = (
        box_coder.xyxy_to_cxcywh(scene.box),
        ((corners > 0) & (corners < scene.side)).all(1),
    )
    # Choose the fully visible positive with the largest center offset, which is easiest to see.
    distances = (ssd.priors[:, :2] - box[:2]).norm(dim=1)
    chosen = (distances * (match_priors(ssd, scene) & is_visible)).argmax()
    prior = ssd.priors[chosen]
    subtitle = f"IoU {box_iou(scene.box, corners[chosen]):.2f}. Dots mark the centers"
    panel = grid.add_panel(scene, "A positive prior and its object", subtitle)
    panel.draw_line(prior[:2], box[:2], TRUTH_COLOR)
    for cxcywh, color, name in (
        (prior, POSITIVE_COLOR, "prior"),
        (box, TRUTH_COLOR, "ground truth"),
    ):
        panel.draw_boxes(box_coder.cxcywh_to_xyxy(cxcywh), color, 2.5)
        panel.draw_points(cxcywh[:2], color, 4)
        panel.draw_label(box_coder.cxcywh_to_xyxy(cxcywh), name, color)

    area = grid.add_area("Regression targets", "Computed from input pixel coordinates")
    (px, py, pw, ph), (gx, gy, gw, gh) = prior.tolist(), box.tolist()
    minus, times = "\N{MINUS SIGN}", "\N{MULTIPLICATION SIGN}"
    center_variance, size_variance = box_coder.CENTER_VARIANCE, box_coder.SIZE_VARIANCE
    formulas = {
        "Center x offset": f"({gx:.1f} {minus} {px:.1f}) / ({center_variance} {times} {pw:.1f})",
        "Center y offset": f"({gy:.1f} {minus} {py:.1f}) / ({center_variance} {times} {ph:.1f})",
        "Log width ratio": f"ln({gw:.1f} / {pw:.1f}) / {size_variance}",
        "Log height ratio": f"ln({gh:.1f} / {ph:.1f}) / {size_variance}",
    }
    offsets, pitch = box_coder.encode_boxes(box, prior).tolist(), (grid.side + 10) / len(formulas)
    for row, ((title, formula), offset) in enumerate(zip(formulas.items(), offsets, strict=True)):
        top = row * pitch
        add_element(
            area, "rect", y=top, width=grid.side, height=pitch - 10, rx=6, fill="var(--gray)"
        )
        add_text(area, 16, top + 34, title, "title")
        add_text(area, 16, top + 57, formula)
        value = add_element(area, "text", x=grid.side - 16, y=top + 49, text_anchor="end")
        value.set("style", "font-size: 22px; font-weight: 600")
        value.text = f"{offset:+.2f}".replace("-", minus)
    return grid.figure


def draw_hard_negatives() -> Element:
    grid, scene = PanelGrid(columns=3), NANO_SCENE
    offsets, logits = predict_scene(scene)[0]
    logits = logits.clone().requires_grad_()
    valid_mask = torch.ones(logits.shape[:2], dtype=torch.bool)
    loss = multibox_loss(
        Predictions(offsets, logits), nano.priors, scene.make_targets(MOTORCYCLE_LABEL), valid_mask
    )
    loss.classes.backward()
    positive = match_priors(nano, scene)
    mined = logits.grad[0].any(1) & ~positive  # unmined negatives have zero gradient

    subtitle = "Prior centers"
    panel = grid.add_panel(
        scene, f"{positive.sum()} positives, {(~positive).sum():,} negatives", subtitle
    )
    panel.draw_points(nano.priors[~positive, :2].unique(dim=0), NEGATIVE_COLOR, 1.2)
    panel.draw_points(nano.priors[positive, :2], POSITIVE_COLOR, 5)

    area = grid.add_area("Negatives ranked by loss", "Nearly all are easy")
    losses = -logits.detach()[0].log_softmax(-1)[~positive, 0]
    _draw_loss_ranking(area, grid.side, losses, int(mined.sum()))

    panel = grid.add_panel(scene, f"The {mined.sum()} hardest are kept", "Three per positive")
    panel.draw_boxes(scene.box, TRUTH_COLOR, 2.5)
    panel.draw_points(nano.priors[mined, :2], NEGATIVE_COLOR, 5)
    panel.draw_points(nano.priors[positive, :2], POSITIVE_COLOR, 5)
    return grid.figure


def _draw_loss_ranking(area: Element, side: float, losses: Tensor, mined_count: int) -> None:
    """Plot `losses` in descending order against log rank, highlighting the mined ones."""
    left, top, bottom = 22, 22, side - 20
    ranked = losses.sort(descending=True).values
    ranks = torch.arange(1, len(ranked) + 2).log()
    xs = (left + (side - left) * ranks / ranks[-1]).tolist()
    ys = (bottom - (bottom - top) * ranked / ranked[0]).tolist()
    for first, last, color in (
        (0, mined_count, NEGATIVE_COLOR),
        (mined_count, len(ys), "var(--muted)"),
    ):
        steps = "".join(f"V{ys[rank]:.1f}H{xs[rank + 1]:.1f}" for rank in range(first, last))
        add_element(
            area, "path", d=f"M{xs[first]:.1f} {bottom:.1f}{steps}V{bottom:.1f}", fill=color
        )
    add_element(
        area,
        "path",
        d=f"M{left} {top}V{bottom:.1f}H{side:.1f}",
        fill="none",
        stroke="var(--foreground)",
    )
    for rank in (1, 10, 100, 1000):
        add_text(area, xs[rank - 1], side - 4, f"{rank:,}", "note", "middle")
    for loss in range(int(ranked[0]) + 1):
        y = bottom - (bottom - top) * loss / float(ranked[0])
        add_text(area, left - 6, y + 4, str(loss), "note", "end")
    add_text(area, 0, 12, "Loss by rank", "note")
    add_text(area, xs[mined_count] + 8, ys[mined_count] - 4, "ignored")


def draw_nms() -> Element:
    grid, scene = PanelGrid(columns=3), NANO_SCENE
    _, boxes, scores = predict_scene(scene)
    nms_config = nano.card.suppression.replace(score_threshold=NMS_SCORE)
    before, after = (
        postprocess_batch(boxes, scores, [nano.card.size], nano.card, nms_config.replace(iou=iou))[
            0
        ]
        for iou in (1, nms_config.iou)
    )
    candidates = torch.from_numpy(before.boxes)
    panel = grid.add_panel(scene, f"{len(before)} candidates", f"Score above {NMS_SCORE}")
    panel.draw_boxes(candidates, PREDICTION_COLOR, 1)

    same_class = torch.from_numpy(before.labels[1:] == before.labels[0])
    suppressed = candidates[1:][
        same_class & (box_iou(candidates[0], candidates[1:]) > nms_config.iou)
    ]
    subtitle = f"IoU with the top box above {nms_config.iou}"
    panel = grid.add_panel(scene, f"Top box suppresses {len(suppressed)}", subtitle)
    panel.draw_boxes(suppressed, NEGATIVE_COLOR, 1, stroke_dasharray="3 3")
    panel.draw_boxes(candidates[0], PREDICTION_COLOR, 2.5)

    panel = grid.add_panel(scene, "After NMS", "Final detections")
    for detection in after:
        panel.draw_boxes(box := torch.tensor(detection.box), PREDICTION_COLOR, 2.5)
        panel.draw_label(box, f"{detection.name} {detection.score:.2f}", PREDICTION_COLOR)
    return grid.figure


def draw_prediction_matching() -> Element:
    grid, scene = PanelGrid(columns=3), replace(NANO_SCENE, zoom=0.75, offset=(0.12, 0.12))
    predictions, boxes, _ = predict_scene(scene)
    corners, margins = (
        box_coder.cxcywh_to_xyxy(nano.priors),
        compute_class_margins(predictions.logits),
    )
    matches, _ = match_by_prediction(
        corners[None], boxes, margins, scene.make_targets(MOTORCYCLE_LABEL)
    )
    chosen = matches[0] != BACKGROUND
    for positive, title in (
        (match_priors(nano, scene), "paper: by IoU"),
        (chosen, "fast: by IoU and prediction"),
    ):
        panel = grid.add_panel(scene, title, f"Positive priors: {positive.sum()}")
        panel.draw_boxes(corners[positive], POSITIVE_COLOR, 1, opacity=0.6)
        panel.draw_boxes(scene.box, TRUTH_COLOR, 2.5)
        panel.draw_points(nano.priors[positive, :2], POSITIVE_COLOR, 3.5)
    ious = box_iou(scene.box, boxes[0, chosen])
    subtitle = f"Score targets (IoU): {ious.min():.2f} to {ious.max():.2f}"
    panel = grid.add_panel(scene, "Boxes from those priors", subtitle)
    panel.draw_boxes(boxes[0, chosen], PREDICTION_COLOR, 1)
    panel.draw_boxes(scene.box, TRUTH_COLOR, 2.5)
    return grid.figure


FIGURES = {
    "priors": draw_priors,
    "maps": draw_score_maps,
    "matching": draw_matching,
    "box-coding": draw_box_coding,
    "negatives": draw_hard_negatives,
    "nms": draw_nms,
    "fast": draw_prediction_matching,
}

if __name__ == "__main__":
    for name, draw_figure in FIGURES.items():
        save_figure(draw_figure(), name)
