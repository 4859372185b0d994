"""The KITTI reader."""

from support.datasets import BOX, IMAGE, get_boxes, get_split_paths, write_and_load
from support.evaluation import make_detections

from multibox.evaluation.tables import DetectionTable
from multibox.training.data.image_cache import ImageCache
from multibox.training.data.targets import CROWD


def test_official_directory_layout(tmp_path):
    row = "{} 0 0 0 10 20 50 60 1 1 1 0 0 0 0\n"
    files = {"ImageSets/train.txt": "0", "ImageSets/val.txt": "1", "ImageSets/test.txt": "0\n1"}
    for n in "01":
        files |= {f"{d}/{n}.png": IMAGE for d in ("training/image_2", "training/image_3")}
        files[f"testing/image_2/{n}.png"] = IMAGE
        files[f"training/calib/{n}.txt"] = "P0: 700 0 32 0 0 700 24 0 0 0 1 0"
        files[f"training/label_2/{n}.txt"] = row.format("Car") + row.format("DontCare")
    dataset = write_and_load(tmp_path, files)
    assert get_split_paths(dataset) == {
        "train": ["training/image_2/0.png"],
        "val": ["training/image_2/1.png"],
    }
    assert (dataset.classes, get_boxes(dataset)) == (("Car",), [BOX] * 2)


def test_dont_care_regions_are_neither_objects_nor_background(tmp_path):
    rows = ["Car 0 0 0 10 20 50 60", "DontCare -1 -1 -10 0 10 70 900"]
    files = {"a.png": IMAGE, "a.txt": "".join(f"{row} 1 1 1 0 0 0 0\n" for row in rows)}
    [sample] = (dataset := write_and_load(tmp_path, files)).samples
    assert dataset.count_objects().tolist() == [1]
    assert sample.get_unannotated_boxes().tolist() == [[0, 10, 70, 80]]
    image = ImageCache([sample], (64, 64), max_bytes=0)[0]
    assert (image.labels.tolist(), image.boxes[1].tolist()) == ([0, CROWD], [0, 0.125, 0.7, 1])
    outside = [65, 20, 95, 40]
    detections = make_detections([BOX, [55, 20, 72, 40], outside], classes=dataset.classes)
    table = DetectionTable.from_detections([detections], dataset.classes, [sample])
    assert table.boxes.tolist() == [BOX, outside]
