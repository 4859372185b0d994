"""The `serve` command."""

import logging
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from math import inf
from pathlib import Path

from multibox.utils.errors import MultiboxError
from multibox.utils.options import Model, Precision, SizeOption, check_unit_interval
from multibox.utils.paths import StrPath

logger = logging.getLogger(__name__)


def serve(
    model: Model | None = None,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    score: float | None = None,
    classes: Sequence[str] | None = None,
    agnostic_nms: bool | None = None,
    size: SizeOption | None = None,
    device: str = "auto",
    precision: Precision = "auto",
    max_megabytes: float = 32,
    max_megapixels: float = 70,
    max_requests: int = 64,
    cors: Sequence[str] | None = None,
    allowed_hosts: Sequence[str] | None = None,
    label_studio: str | None = None,
    retrain_minutes: float = 1,
    out: StrPath = "runs/label-studio",
    image_origins: Sequence[str] | None = None,
) -> None:
    """Serve `POST /predict` over HTTP, with a demo page at `/`, until interrupted.

    If `MULTIBOX_API_KEY` is set, requests must send it as `Authorization: Bearer KEY`.

    Args:
        model: A model file, an export, a run directory, or `hf:OWNER/NAME`. Defaults to the
            bundled model.
        host: The address to listen on. `0.0.0.0` accepts connections from other machines.
        port: The port to listen on. 0 selects a free port.
        score: The score threshold for requests that specify none. Defaults to the model's own.
        classes: The classes for requests that specify none. For a text-prompted model, these are
            the prompts.
        agnostic_nms: Suppress overlapping boxes across classes. Defaults to the model's setting.
        size: The input size of a transformers model, as in 640 or 640x480.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. Defaults to a GPU if one is available.
        precision: Defaults to fp16 on a GPU, bf16 on a capable CPU, and fp32 for transformers.
        max_megabytes: The maximum size of a request body.
        max_megapixels: The maximum size of an image.
        max_requests: The maximum number of queued and running requests. More get status 503.
        cors: An origin whose pages may call the server, such as `http://localhost:3000`, or `*`.
            May be repeated.
        allowed_hosts: A name to accept in the Host header, such as a reverse proxy's, or `*`. May
            be repeated. On loopback, only `localhost` and IP addresses are accepted by default.
        label_studio: Also serve as an ML backend for the Label Studio at this URL. Requires an
            access token in `LABEL_STUDIO_API_KEY`.
        retrain_minutes: The duration of each background run on a Label Studio project's
            annotations. 0 disables retraining.
        out: The directory for each Label Studio project's dataset and retrained model.
        image_origins: An origin other than Label Studio from which to download its tasks' images,
            such as `https://images.example.com`. May be repeated.
    """
    from multibox.utils.dependencies import require_extra

    check_unit_interval("--score", score)
    if not 0 <= retrain_minutes < inf:
        raise MultiboxError(f"--retrain-minutes must be 0 or more, not {retrain_minutes}.")
    require_extra("serve", "Serving")
    if label_studio and retrain_minutes:
        require_extra("train", "Retraining (disable it with --retrain-minutes 0)")

    from multibox.api.load import load
    from multibox.serving.access import AccessPolicy
    from multibox.serving.app import create_app, create_server
    from multibox.serving.connections import create_listener, format_url
    from multibox.serving.uploads import RequestLimits
    from multibox.utils.class_names import find_classes

    limits = RequestLimits(max_megabytes, max_megapixels, max_requests)
    access = AccessPolicy.from_options(host, allowed_hosts, cors)
    with create_listener(host, port) as listener, ExitStack() as cleanup:
        detector = load(model, classes=classes, size=size, device=device, precision=precision)
        find_classes(classes or (), detector.classes)  # fails here, and not on every request
        defaults = {"score": score, "classes": classes or None, "agnostic_nms": agnostic_nms}
        backend = retrainer = None
        if label_studio:
            from multibox.serving.label_studio.backend import LabelStudioBackend
            from multibox.serving.label_studio.client import LabelStudioClient
            from multibox.serving.label_studio.retraining import Retrainer, RetrainingOptions
            from multibox.utils.files import lock_directory

            client = LabelStudioClient.from_options(label_studio, image_origins)
            max_image_bytes = max_megabytes * 1e6
            if retrain_minutes:
                cleanup.enter_context(lock_directory(Path(out), "serve"))
                command = _build_train_command(model, retrain_minutes, device)
                load_model = partial(load, device=device, precision=precision)
                options = RetrainingOptions(Path(out), command, load_model, max_image_bytes)
                retrainer = cleanup.enter_context(closing(Retrainer(client, detector, options)))
            backend = LabelStudioBackend(client, detector, defaults, max_image_bytes, retrainer)
        app = create_app(detector, defaults, limits, access, backend)
        logger.info("Serving %s at %s  (Ctrl-C to stop)", detector.card.arch, format_url(listener))
        create_server(app).run([listener])


def _build_train_command(model: Model | None, minutes: float, device: str) -> list[str]:
    """Fine-tune `model` if it is a model file or a run, and otherwise use the default weights."""
    from multibox.loading import resolve_model

    command = [sys.executable, "-P", "-m", "multibox", "train", "--quiet"]
    with suppress(MultiboxError):  # a transformers model
        path = None if model is None else resolve_model(model)
        if isinstance(path, Path) and path.suffix == ".safetensors":
            command.append(f"--weights={path.absolute()}")
    return [*command, f"--minutes={minutes}", f"--device={device}"]
