"""The web application (the prediction endpoints, `GET /health` and a demo page) and its server."""

import asyncio
import logging
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse, HTMLResponse, JSONResponse
from jinja2 import Environment, FileSystemLoader
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from multibox import __version__
from multibox.images.drawing import get_class_color
from multibox.inference.detector import Detector
from multibox.models.config import ModelCard
from multibox.serving.access import AccessMiddleware, AccessPolicy
from multibox.serving.connections import Server, get_connection_limit
from multibox.serving.jobs import AnnotateJob, Job, PreviewJob
from multibox.serving.schema import (
    ANNOTATE_RESPONSES,
    PREDICT_BODY,
    PREDICT_RESPONSES,
    RECORD_COMPONENTS,
    Health,
    PredictOptions,
    Status,
)
from multibox.serving.uploads import RequestLimits, UploadReceiver
from multibox.serving.workers import WorkerPool
from multibox.utils.errors import MultiboxError

if TYPE_CHECKING:
    from multibox.serving.label_studio.backend import LabelStudioBackend

logger = logging.getLogger(__name__)

_PAGE_DIRECTORY = Path(__file__).with_name("page")
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'"
)
_MIN_SLIDER_SCORE = 0.05
_HEADER_TIMEOUT_SECONDS = 10
_REQUEST_BODY = {"requestBody": PREDICT_BODY}

_QueryOptions = Annotated[PredictOptions, Query()]


class _Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Add what FastAPI cannot derive: the record's msgspec schemas, and the API key."""
        document = super().openapi()
        document["components"]["schemas"] |= RECORD_COMPONENTS
        document["components"]["securitySchemes"] = {"apiKey": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"apiKey": []}, {}]  # the empty entry makes the key optional
        return document


def create_app(
    detector: Detector,
    defaults: dict[str, Any],
    limits: RequestLimits,
    access: AccessPolicy,
    backend: LabelStudioBackend | None = None,
) -> FastAPI:
    """Create the application. A request's options override `defaults` for `Detector.predict`."""
    pool, uploads, card = WorkerPool(detector, limits), UploadReceiver(limits), detector.card
    score = defaults.get("score")
    thresholds = card.get_thresholds() if score is None else [score] * len(card.classes)
    health = Health(
        arch=card.arch,
        classes=card.classes,
        size=card.size,
        score=card.default_score if score is None else score,
        thresholds=dict(zip(card.classes, thresholds, strict=True)),
        max_megabytes=limits.max_megabytes,
        max_megapixels=limits.max_megapixels,
    )
    html = _render_page(card, health, has_api_key=access.api_key is not None)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        pool.close()

    app = _Application(
        title="multibox",
        version=__version__,
        lifespan=lifespan,
        exception_handlers={
            RequestValidationError: _handle_validation_error,
            ClientDisconnect: _handle_disconnect,
        },
        docs_url=None,  # FastAPI's documentation pages load scripts from other hosts
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )

    app.state.pool = pool
    app.add_middleware(AccessMiddleware, access)
    if access.cors_origins:  # added last, so that it also handles preflights and access errors
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["Retry-After"],
        )

    async def run_job(job_type: type[Job], request: Request, query: PredictOptions) -> Response:
        pool.check_capacity()  # reject early, instead of after the upload
        async with uploads.receive(request) as upload:
            overrides = query.merge_form_fields(upload.fields).model_dump(exclude_none=True)
            job = job_type(upload, defaults | overrides)
            body = await _run_while_connected(request, pool.run(job))
        return Response(body, media_type=job.media_type)

    @asynccontextmanager
    async def receive_backend_request(
        request: Request,
    ) -> AsyncIterator[tuple[LabelStudioBackend, bytes]]:
        try:
            if backend is None:
                raise MultiboxError("To connect Label Studio, restart with --label-studio URL.")
            async with uploads.receive(request) as upload:
                yield backend, upload.read_content()
        except MultiboxError as error:
            logger.warning(error)  # Label Studio displays only the status code
            raise HTTPException(HTTPStatus.BAD_REQUEST, str(error)) from error

    @app.post("/predict", responses=PREDICT_RESPONSES, openapi_extra=_REQUEST_BODY)
    async def predict(request: Request, options: _QueryOptions) -> Response:
        """Detect objects in one image, sent as the body or as the file of a multipart form."""
        if backend and request.headers.get("content-type", "").startswith("application/json"):
            async with receive_backend_request(request) as (_, body):
                content = await _run_while_connected(request, backend.handle_predict(body, pool))
            return Response(content, media_type="application/json")
        return await run_job(Job, request, options)

    @app.post("/setup", include_in_schema=False)
    async def set_up_project(request: Request) -> dict[str, Any]:
        async with receive_backend_request(request) as (handler, body):
            return handler.handle_setup(body)

    @app.post("/webhook", include_in_schema=False)
    async def receive_webhook(request: Request) -> dict[str, Any]:
        async with receive_backend_request(request) as (handler, body):
            return handler.handle_webhook(body)

    @app.post(
        "/annotate",
        response_class=Response,
        responses=ANNOTATE_RESPONSES,
        openapi_extra=_REQUEST_BODY,
    )
    async def annotate(request: Request, options: _QueryOptions) -> Response:
        """Like `/predict`, but return the image with its detections drawn on it."""
        return await run_job(AnnotateJob, request, options)

    @app.post("/preview", include_in_schema=False)  # for the page only
    async def preview(request: Request, options: _QueryOptions) -> Response:
        return await run_job(PreviewJob, request, options)

    @app.get("/health", name="health")  # `name` determines the OpenAPI operation id
    async def get_health(request: Request) -> Health | Status:
        """Report that the server is up, with its model and its limits."""
        return health if access.is_authorized(request) else Status()

    @app.get("/", include_in_schema=False)
    async def get_page() -> Response:
        return HTMLResponse(html, headers={"Content-Security-Policy": _CONTENT_SECURITY_POLICY})

    @app.get("/page.js", include_in_schema=False)
    async def get_script() -> Response:
        return FileResponse(_PAGE_DIRECTORY / "page.js", media_type="text/javascript")

    @app.get("/page.css", include_in_schema=False)
    async def get_stylesheet() -> Response:
        return FileResponse(_PAGE_DIRECTORY / "page.css", media_type="text/css")

    return app


def create_server(app: FastAPI) -> Server:
    """Create a server that, on SIGTERM or Ctrl-C, stops listening and finishes active requests."""
    return Server(app, _HEADER_TIMEOUT_SECONDS, get_connection_limit())


async def _run_while_connected(request: Request, work: Coroutine[Any, Any, bytes]) -> bytes:
    """Return the result of `work`, or cancel it if the client disconnects first."""

    async def cancel_on_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        task.cancel()

    task, monitor = asyncio.create_task(work), asyncio.create_task(cancel_on_disconnect())
    try:
        return await task
    except asyncio.CancelledError:
        if monitor.done():
            raise ClientDisconnect from None
        raise
    finally:
        monitor.cancel()


def _render_page(card: ModelCard, health: Health, has_api_key: bool) -> str:
    environment = Environment(loader=FileSystemLoader(_PAGE_DIRECTORY), autoescape=True)
    return environment.get_template("index.html").render(
        model=health.model_dump() | {"thresholds": list(health.thresholds.values())},
        has_api_key=has_api_key,
        min_score=min(
            *health.thresholds.values(), max(_MIN_SLIDER_SCORE, card.suppression.score_threshold)
        ),
        colors=[get_class_color(label) for label in range(len(card.classes))],
    )


async def _handle_validation_error(_: Request, error: RequestValidationError) -> Response:
    """Return `detail` as a string, as for all other errors, instead of FastAPI's list."""
    option_names = ", ".join(PredictOptions.model_fields)
    overrides = {"extra_forbidden": f"Unknown option. Choose from: {option_names}"}
    messages = [
        f"{item['loc'][-1]}: {overrides.get(item['type'], item['msg'])}." for item in error.errors()
    ]
    return JSONResponse({"detail": " ".join(messages)}, HTTPStatus.UNPROCESSABLE_ENTITY)


async def _handle_disconnect(_: Request, error: ClientDisconnect) -> Response:
    """End the request without logging a traceback. The response is discarded."""
    return Response(status_code=HTTPStatus.BAD_REQUEST)
