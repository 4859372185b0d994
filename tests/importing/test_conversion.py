"""`multibox import`: project detection, options and error messages."""

import json

import pytest
import torch
from support.checkpoints import make_zero_state_dict, save_as_sgrvinod

import multibox
from multibox import MultiboxError
from multibox.cli.app import main
from multibox.importing.conversion import convert_checkpoint
from multibox.importing.labels import COCO_CLASSES, VOC_CLASSES
from multibox.models.metadata import read_card
from multibox.models.network import compute_model_stats

SSDLITE = "torchvision's SSDLite320"


@pytest.fixture
def write_checkpoint(tmp_path):
    def write(state, name="checkpoint.pth"):
        torch.save(state, tmp_path / name)
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("project", "variant", "parameter_count", "prior_count", "prior_checksum"),
    [
        ("amdegroot's SSD300", None, 26_285_486, 8732, 11906.59),
        ("lufficc's SSD300", None, 26_285_486, 8732, 11906.59),
        ("torchvision's SSD300", None, 26_285_486, 8732, 11231.83),
        ("sgrvinod's SSD300", None, 26_285_486, 8732, 11764.80),
        ("lufficc's SSD512", None, 27_188_676, 24_564, 30854.00),
        (SSDLITE, None, 2_469_860, 3234, 5064.80),
        ("RefineDet.PyTorch", None, 34_440_884, 6375, 8241.22),
        ("RFBNet300", None, 36_531_296, 11_620, 15500.05),
        ("M2Det on VGG-16", {"sfam": True}, 93_344_324, 12_810, 16077.04),
    ],
)
def test_project_is_detected_and_its_priors_are_preserved(
    project, variant, parameter_count, prior_count, prior_checksum, write_checkpoint
):
    network = convert_checkpoint(write_checkpoint(make_zero_state_dict(project, 20, variant)))
    assert network.card.notes["origin"].endswith(project)
    assert network.card.classes == VOC_CLASSES
    assert network.card.normalisation.antialias == project.startswith("sgrvinod")
    stats = compute_model_stats(network)
    assert (stats.parameters, stats.priors) == (parameter_count, prior_count)
    checksum = float(network.priors.double().sum()) / network.card.size[0]
    assert checksum == pytest.approx(prior_checksum, abs=0.02)


@pytest.mark.parametrize(
    ("project", "class_count", "priors", "min_size"),
    [
        ("amdegroot's SSD300", 3, "coco", 21),
        ("amdegroot's SSD300", 3, "voc", 30),
        ("lufficc's SSD300", 20, None, 30),
        ("lufficc's SSD300", 80, None, 21),
    ],
)
def test_prior_sizes_follow_the_project_or_the_option(
    project, class_count, priors, min_size, write_checkpoint
):
    card = convert_checkpoint(
        write_checkpoint(make_zero_state_dict(project, class_count)), priors=priors
    ).card
    assert card.priors.levels[0].shapes[0] == (min_size, min_size)
    assert ("--priors" in card.notes["assumed"]) == (priors is None)


def test_unknown_priors_are_not_guessed(write_checkpoint):
    checkpoint = write_checkpoint(make_zero_state_dict("lufficc's SSD300", 3))
    choices = "--size 300 --priors voc, or --size 300 --priors coco"
    with pytest.raises(MultiboxError, match=f"does not record which priors .* Pass {choices}"):
        convert_checkpoint(checkpoint)


def test_input_size_comes_from_the_option_or_the_file_name(write_checkpoint):
    state = make_zero_state_dict("RefineDet.PyTorch", 20)
    assert convert_checkpoint(
        write_checkpoint(state, "RefineDet_VOC_51200.pth"), size=512
    ).priors.shape == (
        16_320,
        4,
    )
    assert convert_checkpoint(write_checkpoint(state, "RefineDet_VOC_51200.pth")).card.size == (
        320,
        320,
    )
    with pytest.raises(MultiboxError, match="only --size 320, or --size 512"):
        convert_checkpoint(write_checkpoint(state), size=400)
    m2det = convert_checkpoint(
        write_checkpoint(
            make_zero_state_dict("M2Det on VGG-16", 80, {"sfam": False}), "m2det512_vgg.pth"
        )
    )
    assert (m2det.card.classes, m2det.card.variant["sfam"]) == (COCO_CLASSES, False)
    assert m2det.priors.shape == (32_760, 4)


def test_priors_stored_in_a_pickled_model_are_used(write_checkpoint, tmp_path):
    state = make_zero_state_dict("sgrvinod's SSD300", 20)
    custom_priors = convert_checkpoint(write_checkpoint(state)).priors * torch.tensor(
        [1, 1, 0.5, 0.7]
    )
    save_as_sgrvinod(state, tmp_path / "checkpoint_ssd300.pth.tar", custom_priors / 300)
    torch.testing.assert_close(
        convert_checkpoint(tmp_path / "checkpoint_ssd300.pth.tar").priors, custom_priors
    )


def test_ssdlite_full_tail_is_detected(write_checkpoint):
    network = convert_checkpoint(
        write_checkpoint(make_zero_state_dict(SSDLITE, 2, {"reduced_tail": False}))
    )
    assert network.card.variant["reduced_tail"] is False
    assert network.card.classes == ("class 1", "class 2")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("names.txt", "red cell\ncafé\n"),
        ("names.txt", "\ufeff__background__\r\nred cell \r\n\r\ncafé"),
        ("label_map.json", json.dumps({"café": 2, "red cell": 1, "background": 0})),
    ],
)
def test_class_names_come_from_a_file(name, content, write_checkpoint, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    checkpoint, out = (
        write_checkpoint(make_zero_state_dict(SSDLITE, 2)),
        tmp_path / "cells.safetensors",
    )
    main(["import", str(checkpoint), "--out", str(out), "--classes", str(tmp_path / name)])
    assert read_card(out).classes == ("red cell", "café")


def test_class_name_count_must_match(write_checkpoint):
    with pytest.raises(MultiboxError, match="gives 20 names, but the checkpoint has 2 classes"):
        convert_checkpoint(write_checkpoint(make_zero_state_dict(SSDLITE, 2)), classes="voc")


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (
            lambda state: state.pop("backbone.extra.3.2.0.weight"),
            "no weights for 'neck.3.2.0.weight'",
        ),
        (lambda state: state.update(mask=torch.ones(1)), "unexpected keys: 'mask'"),
        (
            lambda state: state.update({"backbone.features.0.0.0.weight": torch.ones(16, 1, 3, 3)}),
            r"has shape \[16, 1, 3, 3\], not \[16, 3, 3, 3\]",
        ),
    ],
)
def test_modified_architecture_is_rejected(modify, message, write_checkpoint):
    state = make_zero_state_dict(SSDLITE, 2)
    modify(state)
    with pytest.raises(MultiboxError, match=f"resembles {SSDLITE}, but .*{message}.*Supported: "):
        convert_checkpoint(write_checkpoint(state))


def test_copies_of_a_shared_layer_must_be_equal(write_checkpoint):
    state = make_zero_state_dict("M2Det on VGG-16", 2)
    state["leach.3.1.bias"] = torch.ones(128)
    with pytest.raises(MultiboxError, match=r"'leach\.3\.1\.bias' differs"):
        convert_checkpoint(write_checkpoint(state))


def test_unknown_architecture_is_rejected(write_checkpoint):
    path = write_checkpoint({"fc.weight": torch.ones(2, 2), "fc.bias": torch.ones(2)})
    with pytest.raises(MultiboxError, match=r"2 tensors \('fc.weight', .*Supported: .*RFBNet300"):
        convert_checkpoint(path)


def test_nan_weights_are_rejected(write_checkpoint):
    state = make_zero_state_dict(SSDLITE, 2) | {
        "backbone.features.0.0.1.bias": torch.ones(16) * torch.nan
    }
    with pytest.raises(MultiboxError, match="NaN"):
        convert_checkpoint(write_checkpoint(state))


def test_existing_output_is_not_overwritten(write_checkpoint, tmp_path):
    (out := tmp_path / "existing.safetensors").write_text("user data")
    with pytest.raises(MultiboxError, match="already exists"):
        multibox.import_checkpoint(write_checkpoint(make_zero_state_dict(SSDLITE, 2)), out=out)
    assert out.read_text() == "user data"
