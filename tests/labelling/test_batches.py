"""No sequence of runs, edits and crashes may lose or replace a reviewed label."""

import os
import random
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from support.labelling import LabelEditor, read_states, write_image

import multibox
from multibox.data.journal import LabelJournal

FORMATS = ("voc", "coco", "yolo")
IMAGE_COUNT, STEP_COUNT = 8, 16
SEED_COUNT = int(os.environ.get("MULTIBOX_TEST_SEEDS", "6"))


class Killed(BaseException):
    pass


@contextmanager
def intercept_writes(callback):
    """Call `callback(destination)` before each operation that changes which files are visible."""

    def wrap_function(function):
        def call_with_callback(target, *arguments, **options):
            callback(arguments[0] if arguments else target)
            return function(target, *arguments, **options)

        return call_with_callback

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace", "unlink"):
            patch.setattr(Path, name, wrap_function(getattr(Path, name)))
        patch.setattr(LabelJournal, "_append_bytes", wrap_function(LabelJournal._append_bytes))
        yield


def run_until_killed(out, write_count, **options):
    """Run `label`, and leave `out` as a kill before write number `write_count` would.

    An exception would let cleanup handlers run, so the directory is restored from a snapshot.
    """
    snapshot, remaining = out.with_name("snapshot"), iter(range(write_count, -1, -1))

    def kill_at_zero(destination):
        if next(remaining, None) == 0:
            shutil.copytree(out, snapshot)
            if isinstance(destination, bytes):  # a partial append to the journal
                with (snapshot / "drafts.jsonl").open("ab") as file:
                    file.write(destination[: len(destination) * 2 // 3])
            raise Killed

    try:
        with intercept_writes(kill_at_zero):
            multibox.label(out=out, **options)
    except Killed:
        shutil.rmtree(out)
        snapshot.rename(out)
        return True
    return False


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_random_sequence_preserves_reviewed_labels(seed, tmp_path, out, engine):
    rng = random.Random(seed)
    paths = [tmp_path / f"{index}.png" for index in range(IMAGE_COUNT)]
    for index, path in enumerate(paths):
        write_image(path, index)
    multibox.label(paths[:3], to=FORMATS[seed % len(FORMATS)], out=out)
    editor, originals, reviewed, deleted = LabelEditor(out), {}, {}, set()
    image_directory = out / editor.layout.image_directory

    for _ in range(STEP_COUNT):
        action = rng.choice(["run", "kill", "kill", "kill", "edit", "edit", "accept", "delete"])
        names = sorted(path.name for path in image_directory.iterdir())
        if action in ("run", "kill") or not names:
            engine.offset = rng.choice([None, 0, 1, 2])
            options = {"pictures": rng.sample(paths, 2), "redraft": rng.random() < 0.8}
            run_until_killed(out, rng.randrange(16) if action == "kill" else 999, **options)
        elif action == "delete":
            (image_directory / (name := rng.choice(names))).unlink()
            deleted.add(name)
        elif action == "accept":
            reviewed[name] = editor.read_label(name := rng.choice(names))
            multibox.label(out=out, accept=name)
        else:
            original = originals.setdefault(name := rng.choice(names), editor.read_label(name))
            editor.write_label(name, width=rng.choice([0, rng.randrange(5, 99)]))
            reviewed[name] = editor.read_label(name)
            if reviewed[name] == original:  # a label that equals its draft must be accepted
                multibox.label(out=out, accept=name)
        assert {name: editor.read_label(name) for name in reviewed} == reviewed

    engine.offset = 5
    drafts = multibox.label(paths, out=out, redraft=True)
    assert {name: editor.read_label(name) for name in reviewed} == reviewed
    expected = {path.name: "drafted" for path in paths} | dict.fromkeys(reviewed, "reviewed")
    assert read_states(out) == expected | dict.fromkeys(deleted, "deleted")
    assert {path.name for path in image_directory.iterdir()} == expected.keys() - deleted
    assert drafts.pictures == len(expected.keys() - reviewed.keys() - deleted)


@pytest.mark.parametrize("to", ["coco", "yolo"])
def test_edit_that_equals_uncommitted_draft_stays_reviewed(to, inputs, out, engine):
    """A redraft to an empty label is killed at each step, and then a person clears that label."""
    for write_count in range(999):
        shutil.rmtree(out, ignore_errors=True)
        engine.offset = 0
        multibox.label(inputs / "0.png", to=to, out=out)
        engine.offset, editor = None, LabelEditor(out)
        run_until_killed(out, write_count, redraft=True)
        if not editor.read_label("0.png"):  # the redraft was committed
            break
        editor.write_label("0.png", width=0)
        assert multibox.label(out=out).reviewed == 1
    assert write_count > 2
    assert multibox.label(out=out).reviewed == 0


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize("trigger", ["batch", "pending"])
def test_edit_during_redraft_is_preserved(to, trigger, inputs, out, engine):
    """A person saves a label before, or after, the run compares it with the journal."""
    multibox.label(inputs, to=to, out=out)
    editor, saved_labels = LabelEditor(out), []

    def edit_once(destination):
        is_triggered = isinstance(destination, Path) and trigger in destination.parts[-2:]
        if is_triggered and not saved_labels:
            editor.write_label("1.png", width=30)
            saved_labels.append(editor.read_label("1.png"))

    engine.offset = 2
    with intercept_writes(edit_once):
        multibox.label(out=out, redraft=True)
    assert [editor.read_label("1.png")] == saved_labels
    assert list(read_states(out).values()) == ["drafted", "reviewed", "drafted", "drafted"]
