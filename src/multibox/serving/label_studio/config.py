"""A project's labeling configuration: its tag names, and its labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self
from xml.etree.ElementTree import ParseError, fromstring

from multibox.utils.class_names import match_classes
from multibox.utils.errors import MultiboxError


@dataclass(frozen=True)
class LabelConfig:
    """The first `RectangleLabels` tag that applies to an `Image` tag."""

    control_name: str
    image_name: str
    data_key: str  # the key of the image's URL in a task's data
    labels: dict[str, str]  # displayed value -> value in results, which is the `alias` if any

    @classmethod
    def from_xml(cls, text: str) -> Self:
        try:
            root = fromstring(text)
        except ParseError as error:
            raise MultiboxError(f"The labeling configuration is invalid XML ({error}).") from error
        sources = {image.get("name"): image.get("value", "") for image in root.iter("Image")}
        for control in root.iter("RectangleLabels"):
            image_name = control.get("toName", "")
            labels = {
                value: label.get("alias") or value
                for label in control.iter("Label")
                if (value := label.get("value"))
            }
            if labels and (source := sources.get(image_name, "")).startswith("$"):
                return cls(control.get("name", ""), image_name, source[1:], labels)
        raise MultiboxError(
            "The labeling configuration needs a <RectangleLabels> tag with <Label> tags, for an "
            '<Image value="$...">. Use the template "Object Detection with Bounding Boxes".'
        )

    def match_labels(self, classes: Sequence[str]) -> dict[str, str]:
        """Map each of a model's `classes` that the project has to its value in results."""
        values, matches = list(self.labels.values()), dict[str, str]()
        # A retrained model's classes are the values in results, so those take precedence.
        for candidates in (list(self.labels), values):
            indices = zip(classes, match_classes(classes, candidates), strict=True)
            matches |= {name: values[index] for name, index in indices if index is not None}
        return matches
