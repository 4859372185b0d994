"""Tiny OWLv2 and Grounding DINO models with random weights, compared with transformers."""

import pickle
import shutil
from string import ascii_lowercase

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image
from support.hub import serve_mock_hub

import multibox
from multibox import MultiboxError
from multibox.images.inputs import generate_test_image

CLASSES = ["helmet", "safety vest"]
IMAGES = [generate_test_image((96, 64)), generate_test_image((50, 110), 1)]
TRANSFORMER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def make_owlv2():
    tokens = ["!", *ascii_lowercase, *(f"{letter}</w>" for letter in ascii_lowercase)]
    tokens += ["<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = tf.CLIPTokenizer(vocab=vocabulary, merges=[], pad_token="!", model_max_length=16)
    config = tf.Owlv2Config(
        text_config={**TRANSFORMER, "vocab_size": len(tokens)},
        vision_config={**TRANSFORMER, "image_size": 64, "patch_size": 16},
        projection_dim=16,
    )
    image_processor = tf.Owlv2ImageProcessor(size={"height": 64, "width": 64})
    return tf.Owlv2ForObjectDetection(config), tf.Owlv2Processor(image_processor, tokenizer)


def make_grounding_dino():
    tokens = [f"[unused{index}]" for index in range(1030)]  # the model hard-codes BERT's ids
    tokens[100:104] = "[UNK]", "[CLS]", "[SEP]", "[MASK]"
    tokens[200:206] = "helmet", "safety", "vest", "##s", "cat", "dog"
    tokens[0], tokens[1012], tokens[1029] = "[PAD]", ".", "?"
    tokenizer = tf.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})
    config = tf.GroundingDinoConfig(
        backbone_config=tf.SwinConfig(
            embed_dim=8, depths=[1, 1], num_heads=[1, 1], window_size=2, out_indices=[1, 2]
        ),
        text_config={**TRANSFORMER, "vocab_size": len(tokens)},
        d_model=32,
        encoder_layers=1,
        decoder_layers=2,
        encoder_ffn_dim=16,
        decoder_ffn_dim=16,
        num_feature_levels=2,
        num_queries=12,
        max_text_len=8,
    )
    image_processor = tf.GroundingDinoImageProcessor(size={"shortest_edge": 48, "longest_edge": 96})
    processor = tf.GroundingDinoProcessor(image_processor, tokenizer)
    return tf.GroundingDinoForObjectDetection(config), processor


def save_detector(directory, factory):
    torch.manual_seed(0)
    network, processor = factory()
    for name, weight in network.named_parameters():  # varied and unsaturated scores
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.15)
        elif "decoder.layer_norm.weight" in name:
            torch.nn.init.constant_(weight, 0.2)
    network.eval().save_pretrained(directory)
    processor.save_pretrained(directory)
    return f"hf:{directory}", network, processor


@pytest.fixture(scope="module")
def owlv2(tmp_path_factory):
    return save_detector(tmp_path_factory.mktemp("owlv2"), make_owlv2)


@pytest.fixture(scope="module")
def grounding_dino(tmp_path_factory):
    return save_detector(tmp_path_factory.mktemp("grounding_dino"), make_grounding_dino)


@pytest.fixture(params=["owlv2", "grounding_dino"])
def model(request):
    return request.getfixturevalue(request.param)


def assert_matches_result(detections, boxes, scores, names, box_tolerance=0.01):
    """Compare with the reference boxes that are in the image, clipped and sorted by score."""
    boxes, scores = np.asarray(boxes), np.asarray(scores)
    order = [i for i in np.argsort(-scores, stable=True) if (boxes[i, :2] < detections.size).all()]
    assert len(order) > 3
    assert detections.names == [names[index] for index in order]
    np.testing.assert_allclose(detections.scores, scores[order], atol=1e-5)
    expected_boxes = boxes[order].clip(0, detections.size * 2)
    np.testing.assert_allclose(detections.boxes, expected_boxes, atol=box_tolerance)


def test_one_prompt_matches_the_transformers_pipeline(model):
    name, network, processor = model
    pipeline = tf.ZeroShotObjectDetectionPipeline(
        model=network, tokenizer=processor.tokenizer, image_processor=processor.image_processor
    )
    detector = multibox.load(name, classes="helmet")
    prompt = "helmet" if detector.card.arch == "owlv2" else "helmet."
    for pixels in IMAGES:
        rows = pipeline(Image.fromarray(pixels), candidate_labels=[prompt], threshold=0)
        detections = detector.predict(pixels, score=0, iou=1)
        boxes = np.array([list(row["box"].values()) for row in rows]).clip(0, detections.size * 2)
        errors = abs(detections.boxes[:, None] - boxes).max(2)  # the pipeline truncates to integers
        assert len(detections) > 3
        assert errors.min(1).max() < 1
        # For Grounding DINO, the pipeline takes the maximum over the special tokens too.
        scores = np.array([row["score"] for row in rows])[errors.argmin(1)]
        if detector.card.arch == "owlv2":
            np.testing.assert_allclose(detections.scores, scores, atol=1e-5)
        assert (detections.scores < scores + 1e-5).all()


@pytest.mark.parametrize("size", [None, 96])
def test_owlv2_matches_its_processor(owlv2, size):
    name, network, processor = owlv2
    detector = multibox.load(name, classes=["helmet", "safety_vest"], size=size)
    side = size or 64
    for pixels in IMAGES:
        inputs = processor(
            Image.fromarray(pixels),
            [CLASSES],
            size={"height": side, "width": side},
            return_tensors="pt",
        )
        with torch.no_grad():
            outputs = network(**inputs, interpolate_pos_encoding=bool(size))
        [result] = processor.post_process_grounded_object_detection(
            outputs, 0, [pixels.shape[:2]], [detector.classes]
        )
        assert len(set(result["text_labels"])) == 2
        detections = detector.predict(pixels, score=0, iou=1)
        assert_matches_result(detections, result["boxes"], result["scores"], result["text_labels"])


def test_grounding_dino_scores_each_class_by_its_tokens(grounding_dino):
    name, network, processor = grounding_dino
    # Four classes exceed `max_text_len`, so they take two captions.
    captions = {
        ("helmet", "safety vest"): {"Helmet": [1], "safety.vest": [3, 4]},
        ("cats", "dog"): {"cats": [1, 2], "dog": [4]},
    }
    pixels, boxes, scores, names = IMAGES[0], [], [], []
    for prompts, columns in captions.items():
        inputs = processor(Image.fromarray(pixels), list(prompts), return_tensors="pt")
        with torch.no_grad():
            outputs = network(**inputs)
        [result] = processor.post_process_grounded_object_detection(
            outputs, threshold=0, target_sizes=[pixels.shape[:2]]
        )
        boxes += result["boxes"].tolist()
        for row in outputs.logits[0].sigmoid():
            score, class_name = max((row[ids].max().item(), key) for key, ids in columns.items())
            scores.append(score)
            names.append(class_name)
    assert len(set(names)) > 2
    detector = multibox.load(name, classes=["Helmet", "safety.vest", "cats", "dog"])
    assert_matches_result(detector.predict(pixels, score=0), boxes, scores, names)


def test_batches_and_pickles_give_the_same_detections(model):
    detector = multibox.load(model[0], classes=CLASSES)
    images = [IMAGES[0], IMAGES[0][::-1]]
    for pixels, actual in zip(
        images, pickle.loads(pickle.dumps(detector)).predict(images, score=0), strict=True
    ):
        expected = detector.predict(pixels, score=0)
        assert_matches_result(actual, expected.boxes, expected.scores, expected.names)


def test_owlv2_downscales_large_images_before_padding(owlv2):
    detector = multibox.load(owlv2[0], classes=CLASSES)
    small, large = (
        detector.predict(np.full((height, 2 * height, 3), 90, np.uint8), score=0, iou=1)
        for height in (64, 640)
    )
    assert_matches_result(large, small.boxes * 10, small.scores, small.names)


def test_commands_use_class_names_as_prompts(owlv2, tmp_path):
    Image.fromarray(IMAGES[0]).save(image := tmp_path / "site.png")
    options, results = {"model": owlv2[0], "size": 96}, []
    multibox.predict(image, classes=CLASSES, on_result=results.append, **options)
    drafts = multibox.label(image, to="coco", out=tmp_path / "drafts", classes=CLASSES, **options)
    assert set(results[0].found.names) == set(CLASSES)
    assert drafts.objects == len(results[0].found)
    assert multibox.evaluate(drafts.out, **options).map == pytest.approx(1)


def test_invalid_prompts_and_sizes_state_the_cause(owlv2, grounding_dino):
    assert multibox.info(owlv2[0]).card.classes == ()
    with pytest.raises(MultiboxError, match=r"text-prompted detector.*--classes"):
        multibox.load(owlv2[0])
    with pytest.raises(MultiboxError, match="22 tokens, and the model's limit is 16"):
        multibox.load(owlv2[0], classes="x" * 20)
    with pytest.raises(MultiboxError, match="multiple of 16, not 100x100"):
        multibox.load(owlv2[0], classes=CLASSES, size=100)
    with pytest.raises(MultiboxError, match="'หมวก' is not in the model's vocabulary"):
        multibox.load(grounding_dino[0], classes="หมวก")


def test_tokenizer_is_downloaded_and_required(owlv2, tmp_path, monkeypatch):
    directory = shutil.copytree(owlv2[0].removeprefix("hf:"), tmp_path / "repository")
    with serve_mock_hub(directory, tmp_path / "cache", monkeypatch):
        actual = multibox.load("hf:acme/tiny", classes=CLASSES).predict(IMAGES[0], score=0)
    expected = multibox.load(owlv2[0], classes=CLASSES).predict(IMAGES[0], score=0)
    assert_matches_result(actual, expected.boxes, expected.scores, expected.names)
    (directory / "tokenizer.json").unlink()
    with pytest.raises(MultiboxError, match=r"has no tokenizer\.json"):
        multibox.load(f"hf:{directory}", classes=CLASSES)
