"""Each architecture matches its authors' design, and supports any input size."""

import pytest
import torch

from multibox.cli.app import main
from multibox.importing.labels import VOC_CLASSES
from multibox.models.architectures.dssd import DeconvolutionModule
from multibox.models.heads import Predictions
from multibox.models.network import compute_model_stats
from multibox.models.registry import (
    BUILTIN_ARCHITECTURES,
    build_uninitialized_network,
    create_card,
    get_architecture,
)

# M2Det's authors run their shared reduction layer eight times on one input; multibox runs it once.
REDUNDANT_GMACS = 7 * 768 * 128 * 40 * 40 / 1e9


def build_uninitialized(arch, classes=VOC_CLASSES, **options):
    return build_uninitialized_network(create_card(arch, classes, **options))


@pytest.mark.parametrize(
    ("arch", "variant", "parameter_count", "gmacs", "prior_count", "prior_checksum"),
    [
        ("ssd300", None, 26_285_486, 31.374, 8732, 11908.75),
        ("ssd512", None, 27_188_676, 90.208, 24_564, 30775.11),  # Caffe's integer prior sizes
        ("ssdlite320", None, 2_469_860, 0.443, 3234, 5064.80),
        ("dssd321", None, 172_380_912, 53.879, 17_080, 22040.40),
        ("fssd300", None, 33_719_932, 37.814, 8682, 11640.50),
        ("refinedet320", None, 34_440_884, 37.773, 6375, 8247.79),  # unclipped, unlike the port's
        ("rfbnet300", None, 36_531_296, 36.056, 11_620, 15500.05),
        ("m2det320", None, 93_344_324, 60.140 - REDUNDANT_GMACS, 12_810, 16077.04),
        ("m2det320", {"sfam": False}, 92_817_860, 60.137 - REDUNDANT_GMACS, 12_810, 16077.04),
        ("pelee304", None, 5_425_892, 1.205, 5142, 7359.74),
    ],
)
def test_counts_match_the_original_design(
    arch, variant, parameter_count, gmacs, prior_count, prior_checksum
):
    network = build_uninitialized(arch, variant=variant)
    stats = compute_model_stats(network)
    assert (stats.parameters, stats.priors) == (parameter_count, prior_count)
    assert stats.multiply_adds / 1e9 == pytest.approx(gmacs, abs=6e-4)
    checksum = float(network.priors.double().sum()) / network.card.size[0]
    assert checksum == pytest.approx(prior_checksum, abs=0.02)


@pytest.mark.parametrize("size", [64, 256, (150, 97), (513, 400)])
@pytest.mark.parametrize("arch", BUILTIN_ARCHITECTURES)
def test_any_input_size_gives_one_prediction_per_prior(arch, size):
    network = build_uninitialized(arch, ["cell"], size=size).eval()
    width, height = network.card.size
    for stage in network(torch.empty(0, 3, height, width)):
        assert stage.offsets.shape == (0, len(network.priors), 4)
        assert stage.logits.shape == (0, len(network.priors), 2)


def test_vgg_backbones_have_interchangeable_weights():
    def get_shapes(arch):
        state = build_uninitialized(arch).backbone.state_dict()
        return {name: tensor.shape for name, tensor in state.items()}

    for arch in ("ssd512", "fssd300", "refinedet320", "rfbnet300", "m2det320"):
        assert get_shapes(arch) == get_shapes("ssd300")


def test_dssd_first_stage_has_no_decoder_and_its_own_schedule():
    first, second = (build_uninitialized("dssd321", variant={"decoder": v}) for v in (False, True))
    assert not list(first.neck.decoder.parameters())
    assert first.neck.extras.state_dict().keys() == second.neck.extras.state_dict().keys()
    dssd = get_architecture("dssd321")
    assert dssd.get_paper_training(first.card.variant).steps == 80_000
    assert dssd.get_paper_training(second.card.variant).steps == 30_000


def test_dssd_decoder_multiplies_its_inputs():
    """With a zero gate, a product gives zeros, whereas a sum would pass the finer map through."""
    decoder = build_uninitialized("dssd321").neck.decoder[0].eval().requires_grad_(False)
    for parameter in decoder.parameters():
        parameter.fill_(0.01)
    fine, coarse = torch.ones(1, 512, 2, 2), torch.ones(1, 512, 1, 1)
    assert decoder(fine, coarse).all()
    for parameter in decoder.up.parameters():
        parameter.zero_()
    assert not decoder(fine, coarse).any()


def test_untrained_dssd_decoder_preserves_the_finer_map():
    torch.manual_seed(0)
    decoder = DeconvolutionModule(fine=16, coarse=16, width=16, kernel=2, stride=2)
    fine, coarse = torch.randn(4, 16, 8, 8), torch.randn(4, 16, 4, 4)
    outputs = torch.stack([decoder(fine, coarse).flatten(), decoder.side(fine).relu().flatten()])
    assert outputs.corrcoef()[0, 1] > 0.98


def test_refinedet_decodes_both_stages_and_filters_by_objectness():
    network = build_uninitialized("refinedet320", ["cell"], size=64)
    prior_count = len(network.priors)
    offsets = torch.tensor([1.0, 0, 0, 0]).expand(1, prior_count, 4)  # right by 0.1 * width
    first_logits, second_logits = torch.zeros(2, 1, prior_count, 2)
    first_logits[0, 0, 0] = 5  # objectness 0.007
    stages = [Predictions(offsets, first_logits), Predictions(offsets, second_logits)]
    boxes, scores = network.decode(stages)
    center_x, width = network.priors[:, 0], network.priors[:, 2]
    torch.testing.assert_close(boxes[0, :, 0], center_x + (0.2 - 0.5) * width)
    assert scores[0, :2, 0].tolist() == [0, 0.5]


def test_models_command_lists_every_architecture_with_published_accuracy(capsys):
    main(["models"])
    output = capsys.readouterr().out
    rows = [line.split() for line in output.splitlines()]
    assert ["ssd300", "26,285,486", "31.37", "G", "8,732", "77.2", "25.1"] in rows
    assert all(arch in output for arch in BUILTIN_ARCHITECTURES)
    assert "As published, not measured here" in output
