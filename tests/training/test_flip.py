import cv2
import numpy as np
import pytest
import torch
from support.training import TINY_OPTIONS, make_targets

import multibox
from multibox.training import flip
from multibox.training.data.batches import Batch
from multibox.training.distributed import Distributed
from multibox.training.flip import compute_flip_probabilities, flip_batch
from multibox.training.probe import ProbeScores, score_images
from multibox.training.step import TrainStep

POLYGONS = {  # in a unit square; `a` and `b` are mirror images
    "a": [(0, 0), (0, 1), (1, 0.5)],
    "b": [(1, 0), (1, 1), (0, 0.5)],
    "c": [(0, 0), (1, 0), (1, 1), (0, 1)],
}


def write_polygon_dataset(root):
    rng = np.random.default_rng(0)
    root.mkdir()
    (root / "classes.txt").write_text("\n".join(POLYGONS))
    for split, count in (("train", 24), ("val", 12)):
        for subdirectory in ("images", "labels"):
            (root / subdirectory / split).mkdir(parents=True)
        for index in range(count):
            pixels, label = rng.integers(0, 90, (64, 64, 3), np.uint8), index % 3
            corner, side = rng.integers(2, 26, 2), rng.integers(30, 37)
            polygon = corner + side * np.array(list(POLYGONS.values())[label])
            cv2.fillPoly(pixels, [polygon.astype(np.int32)], rng.integers(150, 256, 3).tolist())
            box = np.array([*(corner + side / 2), side, side]) / 64
            cv2.imwrite(str(root / "images" / split / f"{index}.png"), pixels)
            (root / "labels" / split / f"{index}.txt").write_text(" ".join(map(str, [label, *box])))
    return root


@pytest.mark.slow
def test_default_flip_keeps_mirrored_classes_apart(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(flip, "_TRAINING_IMAGES_PER_PROBE_IMAGE", 10)  # probes at step 40 of 64
    data = write_polygon_dataset(tmp_path / "data")
    options = TINY_OPTIONS | {"batch": 12, "rate": 0.01, "mosaic": 0, "epochs": 32}
    run = multibox.train(data, out=tmp_path / "run", recipe={"augmentation": "gentle"}, **options)
    assert "horizontal, except for images with 'a', 'b'" in caplog.text
    assert run.score.map > 0.9  # `flip="horizontal"` gives 0.78


def test_checkpoint_state_contains_the_decision():
    network = multibox.build("nano", ["a", "b"], backbone="lcnet_035", size=64)
    original, resumed = (
        TrainStep(network, multibox.Recipe(ema=False), Distributed(torch.device("cpu")), "fp32")
        for _ in range(2)
    )
    original.transform_state["flip_probabilities"] = torch.tensor([0.5, 0])
    resumed.load_state_dict(original.state_dict())
    assert resumed.transform_state["flip_probabilities"].tolist() == [0.5, 0]


@pytest.mark.parametrize(
    ("class_scores", "expected"),
    [
        ([[0.8, 0.1], [0.1, 0.8], [0.1, 0.1]], [0.5, 0.5]),
        ([[0.1, 0.8], [0.8, 0.1], [0.1, 0.1]], [0, 0]),  # a mirrored pair
        ([[0.8, 0.1], [0.8, 0.1], [0.1, 0.1]], [0, 0]),  # not yet separated from a rare one
        ([[0.5, 0.1], [0.1, 0.8], [0.5, 0.1]], [0, 0.5]),  # an unlabeled look-alike
        ([[0.5, 0.1], [0.1, 0.8], [0.43, 0.1]], [0.25, 0.5]),  # perhaps only missing labels
        ([[0.1, 0.0], [0.0, 0.8], [0.0, 0.0]], [0, 0.5]),  # not yet detected
    ],
)
def test_class_is_flipped_if_it_outscores_every_group_of_images(class_scores, expected):
    # Rows: 100 images of class 0, 8 of class 1, and 8 of background.
    groups = np.repeat([0, 1, 2], [100, 8, 8])
    scores, present = np.array(class_scores)[groups], groups[:, None] == np.arange(2)
    actual = compute_flip_probabilities(ProbeScores(present, scores * present, scores * ~present))
    assert actual == pytest.approx(expected)


def test_image_is_flipped_with_the_lowest_probability_of_its_classes():
    pixels = torch.zeros(3, 10, 20, 3, dtype=torch.uint8)
    pixels[:, 1:4, 2:6] = 255
    box, mirrored_box = [2, 1, 6, 4], [14, 1, 18, 4]
    targets = make_targets([box] * 4, images=[0, 1, 1, 2], labels=[0, 0, 1, 0], crowds=[box])
    probabilities, draws = torch.tensor([0.25, 0]), torch.tensor([0.1, 0.1, 0.3])
    batch = flip_batch(Batch(pixels.clone(), None, targets, None), probabilities, draws)
    assert batch.pixels.equal(torch.cat([pixels[:1].flip(2), pixels[1:]]))
    assert batch.targets.boxes.tolist() == [mirrored_box, box, box, box]
    assert batch.targets.crowd_boxes.tolist() == [mirrored_box]


def test_probe_ignores_crowds_loose_boxes_and_unannotated_classes():
    boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 30], [40, 0, 50, 10], [80, 0, 90, 10]])
    scores = torch.tensor([[0.7, 0.2], [0.9, 0.9], [0.8, 0.8], [0.3, 0.6]])
    targets = make_targets(boxes[0], crowds=boxes[2])._replace(
        labelled=torch.tensor([[True, False]])
    )
    result = score_images(lambda _: (boxes[None], scores[None]), torch.empty(1), targets)
    np.testing.assert_allclose(result, [[[1, 0]], [[0.7, 0]], [[0.3, 0.2]]], rtol=1e-6)
