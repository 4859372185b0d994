"""Background retraining of one model for each Label Studio project."""

import logging
import shutil
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path, PurePosixPath
from threading import Condition, Thread
from typing import NamedTuple

import msgspec

from multibox.data.formats.label_studio_writer import IMAGE_DIRECTORY, TASKS_FILE
from multibox.data.loading import load_dataset
from multibox.evaluation.metrics import compute_scores
from multibox.evaluation.predictions import predict_samples
from multibox.images.decode import IMAGE_SUFFIXES
from multibox.inference.detector import Detector
from multibox.run_directory import Run, restore_split
from multibox.serving.label_studio.client import LabelStudioClient, Task
from multibox.serving.label_studio.config import LabelConfig
from multibox.utils.class_names import match_classes
from multibox.utils.errors import MultiboxError
from multibox.utils.files import compute_sha256, write_file

logger = logging.getLogger(__name__)

MIN_TRAINING_IMAGES = 10  # annotated images with at least one box

_DIRECTORY_PREFIX, _MODEL_FILE = "project-", "model.safetensors"
_PREVIOUS_MODEL_FILE = "previous.safetensors"  # no longer served, but kept for the user
_DIGEST_FILE = "trained.sha256"  # of the tasks that the last completed run was trained on


class ProjectModel(NamedTuple):
    detector: Detector
    version: str  # Label Studio requests new predictions when it changes


@dataclass(frozen=True)
class RetrainingOptions:
    directory: Path  # contains a subdirectory for each project
    command: Sequence[str]  # a `multibox train` command, without DATA and --out
    load_model: Callable[[Path], Detector]
    max_image_bytes: float
    check_interval_seconds: float = 5  # minimum time between two listings of annotations


class Retrainer:
    """Trains in a child process, on one project at a time, whenever its annotations have changed.

    Each run starts from the same weights, so a corrected or deleted annotation has no lasting
    effect. A project is identified as in Label Studio's requests, by `ID.CREATION_TIME`.
    """

    def __init__(
        self, client: LabelStudioClient, base_detector: Detector, options: RetrainingOptions
    ) -> None:
        self._client, self._base_detector, self._options = client, base_detector, options
        self.models = {
            path.parent.name.removeprefix(_DIRECTORY_PREFIX): self._load_model(path)
            for path in options.directory.glob(f"{_DIRECTORY_PREFIX}*/{_MODEL_FILE}")
        }
        self._pending: dict[str, None] = {}  # project keys, oldest request first
        self._failed_digests: dict[str, bytes] = {}
        self._process: subprocess.Popen[str] | None = None
        self._is_closed, self._condition = False, Condition()
        self._thread = Thread(target=self._process_requests, name="multibox-retrain", daemon=True)
        self._thread.start()

    def request_update(self, project: str) -> None:
        """Schedule `update_project`. Requests that arrive during a run are merged into one."""
        with self._condition:
            self._pending[project] = None
            self._condition.notify()

    def close(self) -> None:
        """Stop a run in progress. The next server repeats it."""
        with self._condition:
            self._is_closed = True
            self._condition.notify()
            if self._process:
                self._process.terminate()
        self._thread.join()

    def update_project(self, project: str) -> None:
        """Retrain if the annotations have changed, and serve the model if it is more accurate."""
        project_id = int(project.partition(".")[0])
        directory = self._options.directory / f"{_DIRECTORY_PREFIX}{project}"
        config = LabelConfig.from_xml(self._client.fetch_label_config(project_id))
        tasks = [_select_fields(t, config) for t in self._client.fetch_annotated_tasks(project_id)]
        if sum(map(_has_boxes, tasks)) < MIN_TRAINING_IMAGES:
            return
        tasks = self._write_dataset(tasks, directory / "dataset")
        digest, digest_path = sha256(msgspec.json.encode(tasks)).digest(), directory / _DIGEST_FILE
        is_trained = digest_path.is_file() and digest_path.read_bytes() == digest.hex().encode()
        if is_trained or digest == self._failed_digests.get(project) or self._is_closed:
            return
        logger.info("Project %d: training on %d annotated images.", project_id, len(tasks))
        self._failed_digests[project] = digest  # a failed run is repeated only with other labels
        self._run_training(directory / "dataset", run := Run(directory / "run"))
        if self._is_closed:
            return
        model = self._load_model(run.model)
        if self._is_better_than_base(model.detector, directory / "dataset", run):
            write_file(directory / _MODEL_FILE, run.model.read_bytes(), overwrite=True)
            self.models[project] = model
            logger.info("Project %d: now serving %s.", project_id, directory / _MODEL_FILE)
        else:
            logger.info("Project %d: serving --model, which is at least as accurate.", project_id)
            if self.models.pop(project, None):  # it was trained on annotations that have changed
                path = (directory / _MODEL_FILE).replace(directory / _PREVIOUS_MODEL_FILE)
                logger.info("Project %d: moved the previous model to %s.", project_id, path)
        write_file(digest_path, digest.hex().encode(), overwrite=True)
        del self._failed_digests[project]

    def _process_requests(self) -> None:
        while project := self._wait_for_request():
            try:
                self.update_project(project)
            except (MultiboxError, OSError) as error:
                logger.warning("Project %s: not retrained. %s", project.partition(".")[0], error)
            except Exception:  # the thread must keep serving the other requests
                logger.exception("Project %s: retraining failed.", project.partition(".")[0])
            with self._condition:
                interval = self._options.check_interval_seconds
                self._condition.wait_for(lambda: self._is_closed, interval)

    def _wait_for_request(self) -> str | None:
        with self._condition:
            self._condition.wait_for(lambda: self._pending or self._is_closed)
            if self._is_closed:
                return None
            del self._pending[project := next(iter(self._pending))]
            return project

    def _write_dataset(self, tasks: list[Task], directory: Path) -> list[Task]:
        """Mirror `tasks` as a Label Studio export, and return those whose image is available."""
        image_directory, local_tasks = directory / IMAGE_DIRECTORY, {}
        image_directory.mkdir(parents=True, exist_ok=True)
        # The format is detected from the start of the file, which must therefore have a box.
        for task in sorted(tasks, key=_has_boxes, reverse=True):
            path = image_directory / _get_file_name(reference := task.data["image"])
            if not path.is_file():
                if self._is_closed:
                    return []
                try:
                    content = self._client.fetch_image(
                        task.id, reference, self._options.max_image_bytes
                    )
                except MultiboxError as error:
                    logger.warning("Task %d is not trained on. %s", task.id, error)
                    continue
                write_file(path, content, overwrite=True)
            data = {"image": f"{IMAGE_DIRECTORY}/{path.name}"}
            local_tasks[task.id] = msgspec.structs.replace(task, data=data)
        paths = {directory / task.data["image"] for task in local_tasks.values()}
        for path in set(image_directory.iterdir()) - paths:  # its annotation was deleted
            path.unlink()
        tasks = list(local_tasks.values())
        write_file(directory / TASKS_FILE, msgspec.json.encode(tasks), overwrite=True)
        return tasks

    def _run_training(self, dataset_directory: Path, run: Run) -> None:
        shutil.rmtree(run.folder, ignore_errors=True)
        with self._condition:
            if self._is_closed:
                return
            self._process = process = subprocess.Popen(
                [
                    *self._options.command,
                    dataset_directory.absolute(),
                    "--out",
                    run.folder.absolute(),
                ],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
                errors="replace",
                process_group=0,  # Ctrl-C stops it through `close`, and not as a failure
            )
        messages = process.communicate()[1].strip()
        if process.returncode and not self._is_closed:
            raise MultiboxError(f"`train` exited with status {process.returncode}: {messages}")

    def _is_better_than_base(self, detector: Detector, dataset_directory: Path, run: Run) -> bool:
        """Compare mAP50 on the run's validation images: a fine-tuned model can be less accurate.

        The project's previous model is not compared, because it was trained on some of them.
        """
        dataset = restore_split(run, load_dataset(dataset_directory))
        labels = match_classes(self._base_detector.classes, dataset.classes)
        if all(label is None for label in labels) or not dataset.count_objects("val").any():
            return True
        samples = dataset.split("val")
        new_map, base_map = (
            compute_scores(samples, predict_samples(candidate, samples), dataset.classes, "voc").map
            for candidate in (detector, self._base_detector)
        )
        return new_map > base_map or not base_map

    def _load_model(self, path: Path) -> ProjectModel:
        version = f"retrained-{compute_sha256(path).hex()[:8]}"
        return ProjectModel(self._options.load_model(path), version)


def _select_fields(task: Task, config: LabelConfig) -> Task:
    """Keep only the image and the boxes of `config`: a project may have other tags too."""
    annotations = [
        msgspec.structs.replace(
            annotation,
            result=[
                r for r in annotation.result or () if r.get("from_name") == config.control_name
            ],
        )
        for annotation in task.annotations
    ]
    return Task(task.id, {"image": task.data.get(config.data_key)}, annotations)


def _has_boxes(task: Task) -> bool:
    return any(a.result and not a.was_cancelled for a in task.annotations)


def _get_file_name(reference: object) -> str:
    """Name a download after its URL. The decoder detects the format from the content."""
    suffixes = (PurePosixPath(part).suffix.lower() for part in str(reference).split("?"))
    suffix = next((suffix for suffix in suffixes if suffix in IMAGE_SUFFIXES), ".jpg")
    return sha256(str(reference).encode()).hexdigest()[:16] + suffix
