import json
import os
import re
import shutil
import subprocess
from base64 import b64decode
from dataclasses import replace
from html import unescape
from io import BytesIO

import numpy as np
import pytest
from PIL import Image
from support.evaluation import (
    generate_scenes,
    make_box_grid,
    make_detections,
    make_sample,
    write_voc,
)

from multibox.data.dataset import Dataset, DatasetIssue
from multibox.data.statistics import SmallBoxes
from multibox.evaluation.summary import evaluate_detections
from multibox.reports.charts import Axis
from multibox.reports.dataset import write_dataset_report
from multibox.reports.evaluation import write_evaluation_report

SPECIAL_CLASS_NAMES = ('<b id="injected">&amp;{{ 1 }}', "كلب 犬 café")
SMALL_BOXES = SmallBoxes(0.25, 640, (320, 320))
HISTORY = [
    *({"step": n, "minutes": n / 100, "loss": 9 / n, "rate": 1e-3} for n in range(1, 500)),
    {"step": 499, "minutes": 5, "map": 0.5},
]


def write_samples(root, samples, classes):
    write_voc(root, samples, classes)
    return [replace(sample, path=root / sample.path) for sample in samples]


def render_evaluation_report(root, samples, detections, classes, metric="voc", **options):
    samples, path = write_samples(root, samples, classes), root / "evaluation.html"
    evaluation = evaluate_detections(samples, detections, classes, metric)
    write_evaluation_report(path, evaluation, title=classes[0], **options)
    return path


def render_dataset_report(root, samples, classes, issues=()):
    dataset = Dataset(root, "voc", classes, {"all": write_samples(root, samples, classes)}, issues)
    write_dataset_report(path := root / "dataset.html", dataset, SMALL_BOXES)
    return path


def extract_text(path):
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", path.read_text("utf-8"))).split())


def test_gallery_gives_cause_of_each_error(tmp_path):
    classes = ("cat", "dog")
    box, disjoint, shifted = [100, 100, 200, 200], [400, 300, 450, 350], [100, 100, 200, 140]
    predictions = [([box], 1), ([shifted], 0), ([disjoint], 0), ([box, box], 0)]
    detections = [make_detections(boxes, 0.9, label, classes) for boxes, label in predictions]
    detections.append(make_detections([box, *make_box_grid(30)], 0.1, 0, classes))
    samples = [make_sample([box], path=f"{index}.jpg") for index in range(5)]
    text = extract_text(render_evaluation_report(tmp_path, samples, detections, classes))
    false_negatives, false_positives = text.split("Worst ")[1:]
    for caption in ("Misclassified as dog 0", "IoU 0.40 1", "Not detected 2", "score 0.10 4"):
        assert f"{caption}.jpg" in false_negatives
    for caption in ("Labeled as cat 0", "IoU 0.40 1", "labeled object 2", "Duplicate detection 3"):
        assert f"{caption}.jpg" in false_positives


def test_16_bit_thumbnail_uses_dataset_intensity_range(tmp_path):
    pixels = np.full((480, 640), 29_000, np.uint16)
    pixels[:, 320:] = 31_000
    Image.fromarray(pixels).save(tmp_path / "a.png")
    samples, path = [make_sample([[0, 0, 640, 480]], path=tmp_path / "a.png")], tmp_path / "a.html"
    evaluation = evaluate_detections(samples, [make_detections([])], ["cat"], "voc")
    write_evaluation_report(path, evaluation, title="a")
    jpeg = b64decode(re.search(r"data:image/jpeg;base64,([\w+/=]+)", path.read_text("utf-8"))[1])
    assert np.ptp(np.array(Image.open(BytesIO(jpeg)))) > 200


def test_gallery_includes_rare_class(tmp_path):
    classes = ("cat", "dog")
    samples = [make_sample([[0, 0, 200, 200]], path=f"{index}.jpg") for index in range(20)]
    samples.append(make_sample([[0, 0, 20, 20]], labels=1, path="rare.jpg"))
    detections = [make_detections([], classes=classes)] * len(samples)
    text = extract_text(render_evaluation_report(tmp_path, samples, detections, classes))
    gallery, table = text.split("List all 21 false negatives")
    assert "rare.jpg" in gallery
    assert all(f" {sample.path} " in table for sample in samples)


@pytest.mark.parametrize(
    ("true_boxes", "predicted_boxes", "expected"),
    [
        (make_box_grid(2), make_box_grid(2), "No false negatives"),
        (make_box_grid(2), [], "Not detected"),
        ([], make_box_grid(2), "n/a"),
        ([], [], "n/a"),
    ],
)
def test_report_handles_perfect_and_empty_results(tmp_path, true_boxes, predicted_boxes, expected):
    samples, detections = [make_sample(true_boxes)], [make_detections(predicted_boxes)]
    text = extract_text(render_evaluation_report(tmp_path, samples, detections, ("cat",), "coco"))
    assert expected in text
    assert "mAP50-95 (coco)" in text
    assert "nan" not in text.split()
    assert "Training" not in text


def test_reports_list_1000_classes_in_small_file(tmp_path):
    samples, detections, classes = generate_scenes(0, 3, 700, 1000, 1000)
    for path in (
        render_evaluation_report(tmp_path, samples, detections, classes),
        render_dataset_report(tmp_path, samples, classes),
    ):
        assert set(re.findall(r"class \d+", extract_text(path))) == set(classes)
        assert path.stat().st_size < 1_500_000


def test_dataset_report_lists_issues_with_images(tmp_path):
    (empty_image := tmp_path / "empty.jpg").touch()
    image = tmp_path / "a.jpg"
    issues = [
        DatasetIssue(tmp_path / "a.xml", "object 2 has no area", "boxes with no area", image),
        DatasetIssue(empty_image, "empty file", "unreadable pictures", empty_image),
        DatasetIssue(tmp_path / "\udcff\x1b.xml", "no image", "labels with no picture"),
    ]
    samples = [make_sample(make_box_grid(3))]
    text = extract_text(render_dataset_report(tmp_path, samples, ("cat", "dog"), issues))
    assert "Boxes with no area · 1 a.xml object 2 has no area" in text
    assert "Unreadable image empty file empty.jpg" in text
    assert "\\udcff\\x1b.xml" in text
    assert "cat 3 100.0% dog unused" in text
    assert "--size 640" in text


@pytest.mark.parametrize(
    ("max_value", "last_tick"), [(0, 0.2), (1, 1), (0.0013, 0.0015), (2401, 2500)]
)
def test_axis_ends_on_round_number(max_value, last_tick):
    assert Axis.from_max("", max_value).ticks[-1] == pytest.approx(last_tick)


# The reports' content security policy blocks scripts, so this page inspects them in iframes.
INSPECTOR_HTML = """<meta charset="utf-8">
<iframe src="evaluation.html" width="1200"></iframe><iframe src="dataset.html" width="400"></iframe>
<script>
onload = async () => {
  const results = await Promise.all(Array.from(frames, async ({document: page, innerWidth}) => ({
    names: Array.from(page.querySelectorAll("#classes td.name"), cell => cell.innerText.trim()),
    isInjected: page.getElementById("injected") !== null,
    overflows: page.documentElement.scrollWidth > innerWidth,
    chartsDrawn: Array.from(page.querySelectorAll(".chart"), chart => Array.from(
      chart.querySelectorAll("polyline, rect, circle")).some(shape => shape.getBBox().width > 0)),
    imageWidths: await Promise.all(Array.from(page.querySelectorAll("image"), image =>
      new Promise(resolve => Object.assign(new Image(), {
        onload() { resolve(this.width) }, onerror() { resolve(0) }, src: image.href.baseVal })))),
  })));
  document.body.textContent = "RESULTS" + JSON.stringify(results) + "RESULTS";
};
</script>"""


def test_reports_render_in_browser(tmp_path):
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    samples, detections, _ = generate_scenes(0, 4, 6, 12, 2)
    detections = [replace(result, classes=SPECIAL_CLASS_NAMES) for result in detections]
    render_evaluation_report(tmp_path, samples, detections, SPECIAL_CLASS_NAMES, history=HISTORY)
    render_dataset_report(tmp_path, samples, SPECIAL_CLASS_NAMES)
    (inspector := tmp_path / "inspector.html").write_text(INSPECTOR_HTML)
    flags = [
        *("headless", "disable-gpu", "disable-quic", "no-first-run", "disable-sync"),
        *("disable-background-networking", "disable-component-update"),
        *("allow-file-access-from-files", "virtual-time-budget=5000", "dump-dom"),
        f"user-data-dir={tmp_path / 'profile'}",
        *["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
    ]
    command = [browser, *(f"--{flag}" for flag in flags), inspector.as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    results = json.loads(unescape(dom.split("RESULTS")[1]))
    for result, chart_count in zip(results, (5, 4), strict=True):
        assert sorted(result["names"]) == sorted(SPECIAL_CLASS_NAMES)
        assert not result["isInjected"]
        assert not result["overflows"]
        assert result["chartsDrawn"] == [True] * chart_count
        assert min(result["imageWidths"]) > 0
