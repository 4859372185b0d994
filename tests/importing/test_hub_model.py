"""Tiny detectors with random weights, served by a mock hub on localhost."""

import json
import logging
import pickle
import shutil

import numpy as np
import pytest
import torch
import transformers as tf
from huggingface_hub import constants
from PIL import Image
from safetensors.torch import load_file, save_file
from support.hub import COMMIT, serve_mock_hub

import multibox
from multibox import MultiboxError
from multibox.images.inputs import generate_test_image
from multibox.importing.labels import COCO_CLASSES, COCO_CLASSES_BY_ID

NAMES = {0: "N/A", 1: "cat", 2: "N/A", 3: "traffic light"}
LAYERS = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
RESIZE = {"shortest_edge": 64, "longest_edge": 112}
WIDE_IMAGE, TALL_IMAGE = generate_test_image((150, 100)), generate_test_image((60, 130), 1)


def make_resnet_config(*stages):
    sizes = {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4}
    return tf.ResNetConfig(**sizes, out_indices=list(stages))


def make_detr(names=NAMES, **backbone):
    backbone = backbone or {"backbone_config": make_resnet_config(4)}
    config = tf.DetrConfig(**backbone, **LAYERS, d_model=16, num_queries=12, id2label=names)
    return tf.DetrForObjectDetection(config), tf.DetrImageProcessor(size=RESIZE)


def make_rt_detr(**preprocessing):
    config = tf.RTDetrConfig(
        backbone_config=make_resnet_config(2, 3, 4),
        encoder_in_channels=[8] * 3,
        decoder_in_channels=[16] * 3,
        encoder_hidden_dim=16,
        d_model=16,
        num_queries=12,
        id2label=NAMES,
        **LAYERS,
    )
    preprocessing = preprocessing or {"size": {"height": 64, "width": 96}}
    return tf.RTDetrForObjectDetection(config), tf.RTDetrImageProcessor(**preprocessing)


def make_yolos():
    sizes = {"hidden_size": 12, "num_hidden_layers": 1, "intermediate_size": 8}
    config = tf.YolosConfig(**sizes, image_size=[64, 96], num_detection_tokens=12, id2label=NAMES)
    processor = tf.YolosImageProcessor(size=RESIZE, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    return tf.YolosForObjectDetection(config), processor


def save_detector(directory, factory=make_detr, **options):
    torch.manual_seed(0)
    network, processor = factory(**options)
    for name, weight in network.named_parameters():  # make the queries' outputs differ
        if weight.ndim == 2 or "token" in name:
            torch.nn.init.normal_(weight, std=0.3)
        elif "class" in name and len(weight) in (4, 5):
            weight.data[[1, 3]] += 4  # favor the classes that have names
    network.eval().save_pretrained(directory)
    processor.save_pretrained(directory)
    return network, processor


def update_config(directory, **changes):
    config = directory / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))


def predict_with_transformers(network, processor, pixels, canvas=None):
    """Return rows of clipped box, score and label, best first, without `N/A` or padding."""
    with torch.no_grad():
        outputs = network(**processor(images=Image.fromarray(pixels), return_tensors="pt"))
    [result] = processor.post_process_object_detection(outputs, 0, [canvas or pixels.shape[:2]])
    boxes = result["boxes"].numpy().clip(0, pixels.shape[1::-1] * 2)
    rows = np.column_stack([boxes, result["scores"], result["labels"]])
    rows = rows[np.isin(rows[:, 5], [1, 3]) & (boxes[:, :2] < pixels.shape[1::-1]).all(1)]
    assert len(rows) > 1
    return rows[np.argsort(-rows[:, 4], stable=True)]


def assert_matches_rows(detections, rows):
    assert detections.names == [NAMES[label] for label in rows[:, 5]]
    np.testing.assert_allclose(detections.scores, rows[:, 4], atol=1e-5)
    np.testing.assert_allclose(detections.boxes, rows[:, :4], atol=0.01)


@pytest.fixture(scope="module")
def detr_directory(tmp_path_factory):
    save_detector(directory := tmp_path_factory.mktemp("detr"))
    return directory


@pytest.fixture
def hub(detr_directory, tmp_path, monkeypatch):
    directory = shutil.copytree(detr_directory, tmp_path / "repository")
    with serve_mock_hub(directory, tmp_path / "cache", monkeypatch) as server:
        yield server


@pytest.mark.parametrize("factory", [make_detr, make_rt_detr, make_yolos])
def test_detections_match_transformers(factory, tmp_path):
    network, processor = save_detector(tmp_path, factory)
    detector = multibox.load(f"hf:{tmp_path}")
    assert detector.classes == ("cat", "traffic light")
    for detections, pixels in zip(
        detector.predict([WIDE_IMAGE, TALL_IMAGE], score=0), [WIDE_IMAGE, TALL_IMAGE], strict=True
    ):
        assert_matches_rows(detections, predict_with_transformers(network, processor, pixels))


def test_boxes_are_in_unpadded_image_coordinates(tmp_path):
    size, square = {"max_height": 96, "max_width": 96}, {"height": 96, "width": 96}
    network, processor = save_detector(
        tmp_path, make_rt_detr, size=size, do_pad=True, pad_size=square
    )
    detector = multibox.load(f"hf:{tmp_path}")
    pixels = generate_test_image((96, 128), 1)  # resizes to 72 x 96 without rounding
    assert_matches_rows(
        detector.predict(pixels, score=0),
        predict_with_transformers(network, processor, pixels, canvas=(128, 128)),
    )
    assert not detector.predict(WIDE_IMAGE, score=0)  # all of its boxes are in the padding


@pytest.mark.parametrize(
    ("factory", "size", "expected"),
    [
        (make_detr, 32, {"shortest_edge": 32, "longest_edge": 56}),
        (make_detr, "96x48", {"max_width": 96, "max_height": 48}),
        (make_rt_detr, "128x96", {"width": 128, "height": 96}),
    ],
)
def test_size_replaces_the_input_size(factory, size, expected, tmp_path):
    network, processor = save_detector(tmp_path, factory)
    detections = multibox.load(f"hf:{tmp_path}", size=size).predict(WIDE_IMAGE, score=0)
    processor = type(processor)(size=expected)
    assert_matches_rows(detections, predict_with_transformers(network, processor, WIDE_IMAGE))


def test_unsupported_size_is_rejected_on_load(tmp_path):
    save_detector(tmp_path, make_rt_detr)
    with pytest.raises(MultiboxError, match="cannot run it at 100x100"):
        multibox.load(f"hf:{tmp_path}", size=100)
    with pytest.raises(MultiboxError, match="--size applies only to transformers models"):
        multibox.load(size=640)


def test_unused_coco_ids_are_not_classes(tmp_path):
    names = ["N/A", *(name.replace("N/A", "hat") for name in COCO_CLASSES_BY_ID)]
    save_detector(tmp_path, names=dict(enumerate(names)))
    assert multibox.info(f"hf:{tmp_path}").card.classes == COCO_CLASSES


@pytest.mark.parametrize("name", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_huge_timeout_does_not_break_downloads(hub, monkeypatch, name):
    monkeypatch.setattr(constants, name, 10**9)
    assert multibox.load("hf:acme/tiny").card.notes["commit"] == COMMIT


def test_download_happens_once_with_a_log_record_and_no_telemetry(hub, caplog):
    caplog.set_level(logging.INFO, "multibox")
    (hub.directory / "pytorch_model.bin").write_bytes(b"a pickle")
    first = multibox.load("hf:acme/tiny")
    assert caplog.text.count("Downloading hf:acme/tiny") == 1
    files = {path.rpartition("/")[2] for path, _ in hub.requests}
    assert files == {"config.json", "preprocessor_config.json", "model.safetensors"}
    assert not any("torch" in agent for _, agent in hub.requests)
    assert not constants.HF_HUB_DISABLE_TELEMETRY
    assert not constants.HF_HUB_OFFLINE
    assert first.card.notes["commit"] == COMMIT

    hub.requests.clear()
    caplog.clear()
    multibox.load("hf:acme/tiny").predict(WIDE_IMAGE)
    assert not hub.requests
    assert not caplog.records


def test_config_cannot_load_remote_code(hub):
    update_config(
        hub.directory,
        auto_map={"AutoModelForObjectDetection": "own.Detector"},
        attn_implementation="kernels-community/attention",
        transformers_weights="adapter_model.bin",
    )
    multibox.load("hf:acme/tiny").predict(WIDE_IMAGE)
    assert all(path.endswith((".json", ".safetensors")) for path, _ in hub.requests)


def test_backbone_name_in_config_causes_no_request(hub, tmp_path):
    options = {"out_indices": [4], "in_chans": 3}
    backbone = tf.TimmBackboneConfig(backbone="test_resnet", out_indices=[4])
    network, processor = save_detector(tmp_path / "old", backbone_config=backbone)
    update_config(
        tmp_path / "old", backbone="test_resnet", backbone_config=None, backbone_kwargs=options
    )
    detections = multibox.load(f"hf:{tmp_path / 'old'}").predict(WIDE_IMAGE, score=0)
    assert_matches_rows(detections, predict_with_transformers(network, processor, WIDE_IMAGE))
    assert not hub.requests


def test_shards_are_fetched(hub):
    network, processor = save_detector(hub.directory)
    (hub.directory / "model.safetensors").unlink()
    network.save_pretrained(hub.directory, max_shard_size="30KB")
    detections = multibox.load("hf:acme/tiny").predict(WIDE_IMAGE, score=0)
    assert_matches_rows(detections, predict_with_transformers(network, processor, WIDE_IMAGE))


def drop_head(directory):
    tensors = load_file(directory / "model.safetensors")
    remaining = {name: tensor for name, tensor in tensors.items() if "class_labels" not in name}
    save_file(remaining, directory / "model.safetensors")


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: (path / "config.json").unlink(), "no config.json"),
        (
            lambda path: (path / "model.safetensors").rename(path / "pytorch_model.bin"),
            "no model.safet",
        ),
        (lambda path: update_config(path, architectures=["DetrModel"]), "not an object detector"),
        (lambda path: update_config(path, model_type="own"), "own code is never run"),
        (
            lambda path: update_config(path, model_type="pp_ocrv5_server_det", architectures=None),
            "pp_ocrv5_server_det outputs no class logits",
        ),
        (lambda path: update_config(path, d_model=32), "cannot load it"),
        (drop_head, "2 tensors are missing"),
    ],
)
def test_invalid_repository_raises_a_one_line_error(hub, corrupt, message):
    corrupt(hub.directory)
    with pytest.raises(MultiboxError, match=rf"^hf:acme/tiny: .*{message}.*\.$"):
        multibox.load("hf:acme/tiny")


def test_invalid_name_and_network_errors_state_the_cause(hub, caplog):
    with pytest.raises(MultiboxError, match="hf:acme/tinny: the hub has no model of this name"):
        multibox.load("hf:acme/tinny")
    with pytest.raises(MultiboxError, match="expected hf:OWNER/NAME"):
        multibox.load("hf:tiny")
    hub.shutdown()
    hub.server_close()
    with pytest.raises(MultiboxError, match=r"hf:acme/tiny: could not be downloaded .* network"):
        multibox.load("hf:acme/tiny")
    assert "Retrying" not in caplog.text


def test_commands_accept_or_reject_hub_models(hub, shapes, tmp_path):
    model = "hf:acme/tiny"
    with pytest.raises(MultiboxError, match="cannot be fine-tuned or exported"):
        multibox.export(model, out=tmp_path / "model.onnx")
    with pytest.raises(MultiboxError, match="cannot be fine-tuned or exported"):
        multibox.train(shapes, weights=model, epochs=1, out=tmp_path / "run")
    assert all(path.endswith("/config.json") for path, _ in hub.requests)

    Image.fromarray(WIDE_IMAGE).save(image := tmp_path / "wide.png")
    drafts = multibox.label(image, to="coco", out=tmp_path / "drafts", model=model, score=0.1)
    assert f"{model}@{COMMIT}" in (drafts.out / "MODEL_LABELLED.md").read_text()
    assert multibox.evaluate(drafts.out, model).map == pytest.approx(1)
    assert multibox.bench(model, precision="fp32", seconds=0.01)[0].latency_ms > 0


def test_detector_pickles_and_merges_tiles(detr_directory):
    detector = pickle.loads(pickle.dumps(multibox.load(f"hf:{detr_directory}")))
    merged = detector.predict(WIDE_IMAGE, score=0, tile=80)
    assert 0 < len(merged) < len(detector.predict(WIDE_IMAGE, score=0, iou=0.999, tile=80))
