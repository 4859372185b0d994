"""The `export` command."""

import logging
from typing import TYPE_CHECKING, Any

import multibox
from multibox.cli.options import CLASS_OPTIONS
from multibox.cli.output import print_line, show_spinner

if TYPE_CHECKING:
    from multibox.exporting.int8 import Int8Report

logger = logging.getLogger(__name__)

OPTION_TYPES = CLASS_OPTIONS

_MIN_SPEEDUP = 1.1  # a smaller one is within the timing noise


def run_export(*args: Any, **options: Any) -> None:
    with show_spinner("Exporting"):
        exported = multibox.export(*args, **options)
    if exported.int8:
        _print_int8_report(exported.int8)
    names = " and ".join(map(str, exported.files))
    megabytes = sum(path.stat().st_size for path in exported.files) / 1e6
    logger.info("Wrote %s (%.1f MB), verified against the source model.", names, megabytes)
    logger.info("Wrote %s for other programs.", " and ".join(map(str, exported.sidecars)))
    logger.info("%s", exported.preprocessing)


def _print_int8_report(report: Int8Report) -> None:
    print_line(f"On {report.images} images of {report.split}, and this CPU:")
    for name, result in (("before", report.before), ("INT8", report.after)):
        print_line(f"  {name:6}  mAP50 {result.map:.3f}  {result.milliseconds:7.1f} ms")
    if report.float_layers:
        print_line(
            f"{report.float_layers} of {report.layers} layers stay in float, to keep the mAP."
        )
    if report.speed_up < _MIN_SPEEDUP:
        print_line("INT8 is not faster on this CPU: only the file is smaller.")
    else:
        print_line(f"INT8 is {report.speed_up:.1f} times as fast.")
