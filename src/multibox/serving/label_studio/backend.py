"""The endpoints that Label Studio calls: `/setup`, `/predict` and `/webhook`."""

import asyncio
import logging
from dataclasses import dataclass
from datetime import datetime
from hashlib import sha256
from http import HTTPStatus
from io import BytesIO
from threading import Event
from typing import Annotated, Any

import msgspec
import numpy as np
from starlette.exceptions import HTTPException

from multibox.data.formats.label_studio_writer import format_results
from multibox.detections import Detections
from multibox.images.decode import DecodedImage, read_header
from multibox.images.transforms import orient_boxes
from multibox.inference.detector import Detector
from multibox.serving.jobs import Job
from multibox.serving.label_studio.client import LabelStudioClient, Task
from multibox.serving.label_studio.config import LabelConfig
from multibox.serving.label_studio.retraining import ProjectModel, Retrainer
from multibox.serving.uploads import Upload
from multibox.serving.workers import WorkerPool
from multibox.utils.class_names import find_classes, format_names
from multibox.utils.errors import MultiboxError
from multibox.utils.files import parse_json

logger = logging.getLogger(__name__)

_INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # the other EXIF orientations are their own inverses

# The project's id and creation time. It also names a directory.
_ProjectKey = Annotated[str, msgspec.Meta(pattern=r"\A[0-9]{1,18}\.[0-9]{1,18}\Z")]


class _SetupRequest(msgspec.Struct):
    project: _ProjectKey
    schema: str


class _PredictRequest(msgspec.Struct):
    project: _ProjectKey
    label_config: str
    tasks: list[Task]


class _Project(msgspec.Struct):
    id: Annotated[int, msgspec.Meta(ge=0)]
    created_at: datetime


class _WebhookRequest(msgspec.Struct):
    action: str
    project: _Project | None = None


@dataclass(frozen=True)
class _PredictionJob(Job):
    """Returns a Label Studio prediction, with the classes of `model` that `config` has."""

    model: ProjectModel
    config: LabelConfig

    def run(self, detector: Detector, cancelled: Event) -> bytes:
        return super().run(self.model.detector, cancelled)

    def _build_response(self, content: bytes, image: DecodedImage, detections: Detections) -> bytes:
        boxes, size = detections.boxes.copy(), detections.size
        if content[8:12] == b"WEBP":  # Chromium displays it without its EXIF orientation
            _, stored_size, orientation = read_header(content)
            inverse = np.full(len(boxes), _INVERSE_ORIENTATIONS.get(orientation, orientation))
            orient_boxes(boxes, np.tile(size, (len(boxes), 1)), inverse)
            size = stored_size
        config, scores = self.config, detections.scores.tolist()
        labels = config.match_labels(detections.classes)
        names = [labels[name] for name in detections.names]
        results = format_results(boxes, names, size, config.control_name, config.image_name)
        prediction = {
            "model_version": self.model.version,
            "score": min(scores, default=0),  # for sorting tasks by their least certain box
            "result": [r | {"score": score} for r, score in zip(results, scores, strict=True)],
        }
        return msgspec.json.encode(prediction)


class LabelStudioBackend:
    """Predicts with a project's retrained model or, until it has one, with `detector`.

    `options` are the server's defaults for `Detector.predict`. Invalid requests raise
    `MultiboxError`.
    """

    def __init__(
        self,
        client: LabelStudioClient,
        detector: Detector,
        options: dict[str, Any],
        max_image_bytes: float,
        retrainer: Retrainer | None,
    ) -> None:
        self._client, self._options, self._retrainer = client, options, retrainer
        self._max_image_bytes = max_image_bytes
        self._reported_projects: set[str] = set()
        digest = sha256(msgspec.json.encode([detector.card, options])).hexdigest()
        self._base_model = ProjectModel(detector, f"{detector.card.arch}-{digest[:8]}")

    def handle_setup(self, body: bytes) -> dict[str, Any]:
        """Label Studio calls this before each prediction, so it also follows each submission."""
        request = parse_json(body, _SetupRequest, "The request")
        LabelConfig.from_xml(request.schema)
        if self._retrainer:
            self._retrainer.request_update(request.project)
        return {"model_version": self._get_model(request.project).version}

    def handle_webhook(self, body: bytes) -> dict[str, Any]:
        request = parse_json(body, _WebhookRequest, "The request")
        is_relevant = request.action.startswith(("ANNOTATION", "START_TRAINING"))
        if self._retrainer and is_relevant and (project := request.project):
            self._retrainer.request_update(f"{project.id}.{int(project.created_at.timestamp())}")
        return {}

    async def handle_predict(self, body: bytes, pool: WorkerPool) -> bytes:
        """Return a list of at most one prediction for each task. A failed task is logged."""
        request = parse_json(body, _PredictRequest, "The request")
        config, model = LabelConfig.from_xml(request.label_config), self._get_model(request.project)
        classes = model.detector.classes
        if model is self._base_model and (requested := self._options.get("classes")):
            classes = tuple(classes[index] for index in find_classes(requested, classes))
        options = self._options | {"classes": list(config.match_labels(classes))}
        if not options["classes"] and request.project not in self._reported_projects:
            self._reported_projects.add(request.project)
            logger.warning(
                "No predictions until a model is retrained: this one has none of the labels %s.",
                format_names(config.labels),
            )

        async def predict_task(task: Task) -> list[msgspec.Raw]:
            arguments = task.id, task.data.get(config.data_key), self._max_image_bytes
            try:
                content = await asyncio.to_thread(self._client.fetch_image, *arguments)
                upload = Upload(BytesIO(content), len(content))
                return [msgspec.Raw(await pool.run(_PredictionJob(upload, options, model, config)))]
            except (MultiboxError, HTTPException) as error:
                if getattr(error, "status_code", None) == HTTPStatus.SERVICE_UNAVAILABLE:
                    raise
                logger.warning("Task %d has no prediction. %s", task.id, error)
                return []

        results = [await predict_task(task) if options["classes"] else [] for task in request.tasks]
        return msgspec.json.encode({"results": results})

    def _get_model(self, project: str) -> ProjectModel:
        models = self._retrainer.models if self._retrainer else {}
        return models.get(project, self._base_model)
