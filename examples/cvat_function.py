"""A CVAT auto-annotation function: add a model's detections to a task as rectangles.

pip install cvat-cli
cvat-cli task auto-annotate TASK_ID --function-file examples/cvat_function.py \\
    -p model=str:runs/cells --allow-unmatched-labels

CVAT matches the model's classes to the task's labels by name. `-p classes=str:helmet,vest` selects
classes and sets their spelling; for a text-prompted model, these are the prompts.
"""

import cvat_sdk.auto_annotation as cvataa
from PIL.Image import Image

import multibox
from multibox.utils.class_names import find_classes


class DetectionFunction:
    def __init__(self, model: str | None = None, classes: str | None = None) -> None:
        names = [name.strip() for name in classes.split(",")] if classes else None
        self._detector = multibox.load(model, classes=names)
        names = names or list(self._detector.classes)
        indices = find_classes(names, self._detector.classes)
        self._classes = names
        self.spec = cvataa.DetectionFunctionSpec(
            labels=[
                cvataa.label_spec(name, index, type="rectangle")
                for name, index in zip(names, indices, strict=True)
            ]
        )

    def detect(
        self, context: cvataa.DetectionFunctionContext, image: Image
    ) -> list[cvataa.DetectionAnnotation]:
        # A `conf_threshold` of None selects the model's own thresholds.
        detections = self._detector.predict(
            image, score=context.conf_threshold, classes=self._classes
        )
        rows = zip(detections.labels.tolist(), detections.boxes.tolist(), strict=True)
        return [cvataa.rectangle(label, box) for label, box in rows]


create = DetectionFunction  # cvat-cli calls this with the `-p` parameters
