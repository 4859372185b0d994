"""Interruptions and failures must leave a run that resumes to bit-identical weights."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.training import RESUMABLE_OPTIONS, assert_resumes_to, train_until_interrupted

import multibox
from multibox import MultiboxError, Run
from multibox.models.storage import read_network
from multibox.training import trainer
from multibox.training.checkpoint import Checkpoint

# Saves a checkpoint after step 6, and receives SIGKILL after step 9.
KILLED_PROGRAM = f"""
import os, signal, sys, multibox
from multibox.training import trainer
original_step = trainer.TrainStep.step
def run_step(self, *arguments):
    trainer.PeriodicTask.is_due = lambda *_: self.step_count == 6
    if self.step_count == 9:
        os.kill(os.getpid(), signal.SIGKILL)
    return original_step(self, *arguments)
trainer.TrainStep.step = run_step
multibox.train(sys.argv[1], out=sys.argv[2], **{RESUMABLE_OPTIONS})
"""


@pytest.mark.slow
def test_killed_run_resumes(shapes, tmp_path, reference_weights):
    process = subprocess.run([sys.executable, "-c", KILLED_PROGRAM, shapes, tmp_path], timeout=240)
    assert process.returncode == -signal.SIGKILL
    assert Checkpoint.load(Run(tmp_path).checkpoint).state["steps"] == 6
    assert_resumes_to(reference_weights, shapes, tmp_path)


@pytest.mark.parametrize(("signal_number", "workers"), [(signal.SIGINT, 0), (signal.SIGTERM, 2)])
def test_signal_saves_the_model_and_logs_a_resume_hint(
    shapes, tmp_path, reference_weights, before_step, caplog, signal_number, workers
):
    before_step(3, lambda _: signal.raise_signal(signal_number))
    with pytest.raises(KeyboardInterrupt):
        multibox.train(shapes, out=tmp_path, workers=workers, **RESUMABLE_OPTIONS)
    assert "--resume" in caplog.text
    assert read_network(Run(tmp_path).model).card.arch == "nano"
    with pytest.raises(MultiboxError, match="not started with --epochs 3"):
        multibox.train(shapes, out=tmp_path, resume=True, epochs=3)
    assert_resumes_to(reference_weights, shapes, tmp_path, epochs=2, workers=workers)


def test_non_finite_loss_reports_its_step_and_images(
    shapes, tmp_path, reference_weights, before_step, monkeypatch
):
    monkeypatch.setattr(trainer, "SAVE_SECONDS", 0)
    before_step(2, lambda train_step: next(train_step.network.parameters()).data.fill_(torch.nan))
    message = r"(?s)loss of step 3 is not finite.*\d+\.jpg.*--weights"
    with pytest.raises(MultiboxError, match=message):
        multibox.train(shapes, out=tmp_path, **RESUMABLE_OPTIONS)
    monkeypatch.undo()
    assert_resumes_to(reference_weights, shapes, tmp_path)


def test_full_disk_preserves_the_last_checkpoint(
    shapes, tmp_path, reference_weights, before_step, monkeypatch
):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(trainer, "SAVE_SECONDS", 0)
    before_step(2, lambda _: monkeypatch.setattr(os, "fsync", raise_disk_full))
    with pytest.raises(MultiboxError, match=r"step 3.*No space left"):
        multibox.train(shapes, out=tmp_path, **RESUMABLE_OPTIONS)
    monkeypatch.undo()
    assert not list(tmp_path.glob(".*"))
    assert_resumes_to(reference_weights, shapes, tmp_path)


def test_image_deleted_during_training_is_reported(
    shapes, tmp_path, reference_weights, before_step
):
    data = shutil.copytree(shapes, tmp_path / "data")
    image_path, backup_path = next(data.rglob("00003.jpg")), tmp_path / "backup"
    before_step(2, lambda _: image_path.rename(backup_path))
    with pytest.raises(MultiboxError, match=r"step \d+.*00003\.jpg"):
        multibox.train(data, out=tmp_path / "run", cache=0, **RESUMABLE_OPTIONS)
    backup_path.rename(image_path)
    assert_resumes_to(reference_weights, data, tmp_path / "run")


def test_locked_checkpoint_file_does_not_stop_the_run(
    shapes, tmp_path, reference_weights, before_step, monkeypatch
):
    original_replace, pending_failures, memory_maps = Path.replace, [], Path("/proc/self/maps")

    def replace_as_on_windows(source, target):
        is_mapped = memory_maps.exists() and str(target) in memory_maps.read_text()
        if is_mapped or (pending_failures and pending_failures.pop()):
            raise PermissionError(errno.EACCES, "Access is denied")
        return original_replace(source, target)

    train_until_interrupted(shapes, tmp_path, **RESUMABLE_OPTIONS)
    monkeypatch.setattr(Path, "replace", replace_as_on_windows)
    monkeypatch.setattr("multibox.utils.files.sleep", lambda _: None)
    monkeypatch.setattr(trainer, "SAVE_SECONDS", 0)
    before_step(10, lambda _: pending_failures.extend([True] * 7))
    assert_resumes_to(reference_weights, shapes, tmp_path)
    assert not pending_failures


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_disk_during_a_tensorboard_write_is_reported(shapes, tmp_path, before_step):
    def redirect_event_file(_):
        (event_file := next(tmp_path.glob("events.*"))).unlink()
        event_file.symlink_to("/dev/full")

    before_step(1, redirect_event_file)
    with pytest.raises(MultiboxError, match=r"(?s)No space left.*--resume"):
        multibox.train(shapes, out=tmp_path, **RESUMABLE_OPTIONS)


def test_out_of_memory_suggests_a_smaller_batch(shapes, tmp_path, before_step):
    before_step(1, lambda _: torch.empty(2**50))
    with pytest.raises(MultiboxError, match=r"(?s)out of memory.*--batch under 4"):
        multibox.train(shapes, out=tmp_path, **RESUMABLE_OPTIONS)
