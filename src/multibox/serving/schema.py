"""Request and response schemas, for validation and for the OpenAPI document."""

from collections.abc import Iterable
from typing import Any, Literal, Self

import msgspec
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from multibox.inference.records import ImageRecord

MAX_DETECTIONS = 10_000  # upper bound on the `max_detections` option


class PredictOptions(BaseModel):
    """A request's query parameters or form fields. Omitted ones take the server's defaults."""

    model_config = ConfigDict(extra="forbid")  # reject a misspelled option instead of ignoring it

    score: float | None = Field(None, ge=0, le=1, description="The score threshold.")
    iou: float | None = Field(None, ge=0, le=1, description="The IoU threshold of NMS.")
    max_detections: int | None = Field(None, ge=1, le=MAX_DETECTIONS)
    agnostic_nms: bool | None = Field(None, description="Suppress boxes across classes.")
    classes: list[str] | None = Field(None, description="A class to report. May be repeated.")

    def merge_form_fields(self, fields: Iterable[tuple[str, str]]) -> Self:
        """Return these options plus the form's `fields`. Conflicting values are an error."""
        options = self.model_dump(exclude_none=True)
        for name, text in fields:
            if not text and name in type(self).model_fields:  # a blank input of an HTML form
                continue
            if name == "classes":
                options.setdefault(name, []).append(text)
                continue
            try:
                value = getattr(self.model_validate({name: text}), name)
            except ValidationError as error:
                raise RequestValidationError(error.errors()) from error
            if options.setdefault(name, value) != value:
                message = f"Given as both {options[name]} and {value}"
                raise RequestValidationError([{"type": "conflict", "loc": [name], "msg": message}])
        return self.model_validate(options)


class Status(BaseModel):
    """The response of `GET /health` to a client without the API key."""

    status: Literal["ok"] = "ok"


class Health(Status):
    arch: str
    classes: tuple[str, ...]
    size: tuple[int, int] = Field(description="The width and height of the network's input.")
    score: float = Field(description="The score threshold for requests that specify none.")
    thresholds: dict[str, float] = Field(description="The same by class, which takes precedence.")
    max_megabytes: float
    max_megapixels: float


class Error(BaseModel):
    detail: str


_BINARY = {"type": "string", "format": "binary"}
_FORM_FIELDS = {"file": _BINARY, **PredictOptions.model_json_schema()["properties"]}
PREDICT_BODY: dict[str, Any] = {
    "required": True,
    "content": {
        "application/octet-stream": {"schema": _BINARY},
        "multipart/form-data": {"schema": {"type": "object", "properties": _FORM_FIELDS}},
    },
}

# The response is the record that `predict --json` writes, so its schema comes from that type.
(_RECORD_REFERENCE,), RECORD_COMPONENTS = msgspec.json.schema_components(
    [ImageRecord], ref_template="#/components/schemas/{name}"
)
_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    400: {"model": Error, "description": "The image is unreadable, or a class is unknown."},
    401: {"model": Error, "description": "The server has an API key, and the request does not."},
    403: {"model": Error, "description": "The Host header is not allowed."},
    408: {"model": Error, "description": "The upload timed out."},
    413: {"model": Error, "description": "The body or the image is over the server's limit."},
    422: {"model": Error, "description": "An option is unknown or out of range."},
    503: {"model": Error, "description": "The server is busy."},
}
PREDICT_RESPONSES = _ERROR_RESPONSES | {
    200: {
        "description": "One line of `multibox predict --json`. `image` is the name of the form's "
        "file, or else `upload`. Detections are sorted by descending score.",
        "content": {"application/json": {"schema": _RECORD_REFERENCE}},
    },
}
ANNOTATE_RESPONSES = _ERROR_RESPONSES | {
    200: {"description": "The annotated image.", "content": {"image/jpeg": {"schema": _BINARY}}},
}
