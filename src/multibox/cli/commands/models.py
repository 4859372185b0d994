"""The `import`, `info`, `bench` and `models` commands."""

import logging
from typing import Any

import multibox
from multibox.cli.output import print_line, show_spinner
from multibox.utils.terminal import stdout

logger = logging.getLogger(__name__)


def run_import_checkpoint(*args: Any, **options: Any) -> None:
    card = multibox.import_checkpoint(*args, **options)
    logger.info("%s, %d classes, %d x %d.", card.notes["origin"], len(card.classes), *card.size)
    logger.info("Wrote %s", options["out"])


def run_info(*args: Any, **options: Any) -> None:
    print(multibox.info(*args, **options))


def run_bench(*args: Any, **options: Any) -> None:
    from rich.box import SIMPLE_HEAD
    from rich.table import Column, Table

    with show_spinner("Benchmarking"):
        timings = multibox.bench(*args, **options)
    headers = ("Network, ms", "Latency, ms", "Throughput, images/s")
    table = Table(
        "Device",
        "Precision",
        *(Column(header, justify="right") for header in headers),
        box=SIMPLE_HEAD,
        caption="Latency and throughput are from file to detections.",
    )
    for timing in timings:
        values = (timing.network_ms, timing.latency_ms, timing.pictures_per_second)
        table.add_row(timing.device, timing.precision, *(f"{value:,.1f}" for value in values))
    stdout.print(table)


def run_models() -> None:
    """List the architectures, with their cost and their published accuracy."""
    from rich.table import Column, Table

    from multibox.importing.labels import VOC_CLASSES
    from multibox.importing.torchvision_weights import TORCHVISION_WEIGHTS
    from multibox.models import registry
    from multibox.models.network import compute_model_stats

    headers = ("Parameters", "Multiply-adds", "Priors", "VOC*", "COCO*")
    table = Table("Name", *(Column(header, justify="right") for header in headers), box=None)
    summaries = Table.grid(padding=(0, 2), pad_edge=False)
    for architecture in map(registry.get_architecture, registry.list_architectures()):
        card = registry.create_card(architecture.name, VOC_CLASSES)
        stats = compute_model_stats(registry.build_uninitialized_network(card))
        published = (architecture.published.voc, architecture.published.coco)
        table.add_row(
            architecture.name,
            f"{stats.parameters:,}",
            f"{stats.multiply_adds / 1e9:.2f} G",
            f"{stats.priors:,}",
            *("-" if value is None else f"{100 * value:.1f}" for value in published),
        )
        summaries.add_row(f" {architecture.name}", architecture.summary)
    stdout.print(table, "", summaries, "", sep="\n")
    pretrained_names = ", ".join(TORCHVISION_WEIGHTS)
    print_line("Counted with VOC's 20 classes, for one image at the default input size.")
    print_line("* As published, not measured here: VOC2007 test mAP50 (VOC07+12), COCO mAP50-95.")
    print_line(f"Trained by torchvision, for --model and --weights: {pretrained_names}.")
