"""Application of the review states that `label` records to the images of a dataset."""

from pathlib import Path

from multibox.data.annotations import EMPTY_LABEL_FILE, RawAnnotations
from multibox.data.file_index import File, select_files_under
from multibox.data.journal import JOURNAL_NAME, LabelJournal
from multibox.data.review_state import ReviewState, compute_review_states

_SKIP_REASONS = {
    ReviewState.UNLABELED: "has not been labeled yet",
    ReviewState.DELETED: "had a draft label, which was deleted",
}


def apply_review_states(raw: RawAnnotations, label_files: list[File]) -> None:
    """Mark the records that are unreviewed drafts, and skip the images that await a label."""
    if not (states := _read_states(raw, label_files)):
        return
    reasons = {
        image: reason
        for image in raw.image_index.files
        if (state := states.get(image.path)) and (reason := _SKIP_REASONS.get(state))
    }
    for record in raw.records:
        record.is_draft = states.get(record.image.path) is ReviewState.DRAFTED
        if record.rows:  # labeled in a file that the journal does not know
            reasons.pop(record.image, None)
    if raw.reading.unlabelled_as_background:
        return
    skipped_paths = {image.path for image in reasons}
    raw.issues[:] = [
        issue
        for issue in raw.issues
        if issue.kind != EMPTY_LABEL_FILE or issue.image not in skipped_paths
    ]
    raw.records = [record for record in raw.records if record.image not in reasons]
    for image, reason in reasons.items():
        raw.skip_image(image, reason)


def _read_states(raw: RawAnnotations, label_files: list[File]) -> dict[Path, ReviewState]:
    """Return the states by image path, from each journal that describes some of `label_files`."""
    states: dict[Path, ReviewState] = {}
    for root in (f.directory for f in raw.file_index.get_files(".jsonl") if f.name == JOURNAL_NAME):
        journal = LabelJournal(root)
        layout = journal.header.layout if journal.header else None
        if layout and select_files_under(label_files, root / layout.label_location):
            by_name = compute_review_states(root, layout, journal.entries.values())
            states |= {layout.get_image_path(root, name): by_name[name] for name in by_name}
    return states
