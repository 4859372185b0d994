import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.inference import make_card

import multibox
from multibox.cli.app import main
from multibox.models.config import Score
from multibox.models.metadata import BUNDLED_MODEL_PATH


def test_model_description_escapes_control_characters(tmp_path, capfd):
    card = replace(
        make_card((448, 256), ["cat", "\x1b[2Jdog"]),
        default_score=0.45,
        score=Score("coco", 0.5, "val", 1200),
        notes={"trained on": "pets, 300 images"},
        terms=("CC BY 4.0", "for research"),
    )
    save_file({"weight": np.zeros(1)}, path := tmp_path / "a.safetensors", card.to_metadata())
    main(["info", str(path)])
    assert capfd.readouterr().out.splitlines() == [
        "Model       blobs",
        "Classes     2: cat, \\x1b[2Jdog",
        "Input size  448 x 256",
        "Threshold   0.45",
        "NMS         IoU 0.45, at most 200 detections",
        "Accuracy    mAP50-95 0.500 (coco) on 1,200 images of val",
        "Trained on  pets, 300 images",
        "License     CC BY 4.0",
        "            for research",
    ]


def test_training_images_are_counted_without_a_note(tmp_path):
    metadata = replace(make_card(), seen=bytes(range(18))).to_metadata()
    save_file({"weight": np.zeros(1)}, path := tmp_path / "a.safetensors", metadata)
    assert multibox.info(path).facts["Trained on"] == ["3 images"]


def test_non_model_file_is_rejected():
    with pytest.raises(multibox.MultiboxError, match=r"test_info\.py: not a multibox model"):
        multibox.info(__file__)


def test_info_works_without_pytorch():
    export = Path(__file__).parents[1] / "releases/version1/model.onnx"
    program = f"""
import sys
sys.modules.update(torch=None, onnx=None)
from multibox.cli.app import main
for model in ([], [{str(BUNDLED_MODEL_PATH)!r}], [{str(export)!r}]):
    main(["info", *model])
"""
    output = subprocess.check_output([sys.executable, "-c", program], timeout=100, text=True)
    assert all(text in output for text in (multibox.__version__, "OpenVINO 20", "cores"))
    bundled_class_count = len(multibox.info("bundled").card.classes)
    assert f"{bundled_class_count}: aeroplane, bicycle" in output
    assert "3: circle, square" in output
