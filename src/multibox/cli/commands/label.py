"""The `label` command."""

from typing import Any

import multibox
from multibox.cli.options import CLASS_OPTIONS, StringList
from multibox.cli.output import print_line, raise_if_failed
from multibox.utils.terminal import stdout

OPTION_TYPES = CLASS_OPTIONS | {"accept": StringList, "tile": bool}

_MAX_REVIEW_IMAGES = 5


def run_label(*pictures: str, **options: Any) -> None:
    drafts = multibox.label(pictures, **options)
    stdout.print(repr(drafts))
    if drafts.review:
        review_path = drafts.out / "review.csv"
        print_line(f"Review these first ({review_path} lists {len(drafts.review):,}):")
        for image, reason in drafts.review[:_MAX_REVIEW_IMAGES]:
            print_line(f"  {image.name}: {reason}")
    raise_if_failed(len(drafts.failures))
