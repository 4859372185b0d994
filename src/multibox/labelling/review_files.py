"""The files that describe a directory of drafts to its reviewers."""

import csv
from collections import Counter
from collections.abc import Iterable, Sequence
from io import StringIO
from pathlib import Path

from multibox.data.journal import JournalEntry
from multibox.inference.writers import escape_csv_formula
from multibox.labelling.ranking import get_uncertainty
from multibox.utils.files import Overwrite, check_output_file, make_header_matcher, write_file

REVIEW_FILE, NOTICE_FILE = "review.csv", "MODEL_LABELLED.md"

_is_review_list: Overwrite = make_header_matcher(rb'(\xef\xbb\xbf)?"?picture\W+doubt')

_NOTICE_TEMPLATE = """\
# This dataset is model-labelled

`multibox label` generated some or all of these labels with a model. Some may have been corrected
since.

{models}

`review.csv` lists the images that have not been reviewed, in the order in which to review them.

`drafts.jsonl` records each draft. Keep it: multibox uses it to distinguish drafts from reviewed
labels, and to skip the images that were added before.

`multibox label` regenerates this file and `review.csv` at the end of each run.
"""


def check_review_list(directory: Path) -> None:
    """Raise if `directory` has an unrelated file with the name of the review list."""
    check_output_file(directory / REVIEW_FILE, _is_review_list)


def write_review_list(directory: Path, entries: Sequence[JournalEntry]) -> None:
    writer = csv.writer(text := StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(["picture", "doubt", "objects", "why"])
    for entry in entries:
        file_name = escape_csv_formula(entry.file_name)
        writer.writerow([file_name, get_uncertainty(entry), entry.objects, entry.review_reason])
    write_file(directory / REVIEW_FILE, text.getvalue().encode(), overwrite=True)


def write_notice(directory: Path, entries: Iterable[JournalEntry]) -> None:
    """Write the notice that names the models of `entries`, if any has one."""
    if counts := Counter((entry.model, entry.score) for entry in entries if entry.model):
        models = "\n".join(
            f"- Images labeled by `{model}` at score threshold {score:g}: {count:,}"
            for (model, score), count in counts.items()
        )
        content = _NOTICE_TEMPLATE.format(models=models).encode()
        write_file(directory / NOTICE_FILE, content, overwrite=True)
