"""The `audit` command."""

from typing import Any

import multibox
from multibox.cli.options import CLASS_OPTIONS
from multibox.cli.output import print_line, print_report_path

OPTION_TYPES = CLASS_OPTIONS

_MAX_LISTED_FINDINGS = 10


def run_audit(*data: str, **options: Any) -> None:
    from multibox.utils.system import configure_allocator

    configure_allocator()
    audit = multibox.audit(data, **options)
    counts = ", ".join(f"{kind} {count:,}" for kind, count in audit.count_kinds().items())
    print_line(f"Suspected label errors: {len(audit.findings):,} ({counts})", style="bold")
    for finding in audit.findings[:_MAX_LISTED_FINDINGS]:
        print_line(f"  {finding.score:.2f}  {finding.image.name}: {finding.format_description()}")
    if (omitted_count := len(audit.findings) - _MAX_LISTED_FINDINGS) > 0:
        print_line(f"  and {omitted_count:,} more, which --csv lists")
    print_line(f"The model's mAP50 is {audit.map:.3f} on {audit.image_count:,} images.", "dim")
    print_report_path(options.get("out"))
