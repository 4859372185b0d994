"""The `predict` command."""

import gc
import logging
from collections import Counter
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Any

import cyclopts

import multibox
from multibox.cli.options import CLASS_OPTIONS, PathOrDash, StringList
from multibox.cli.output import raise_if_failed
from multibox.utils.terminal import escape_control_characters

if TYPE_CHECKING:
    from multibox.inference.counting import Event
    from multibox.inference.pipeline import Result

logger = logging.getLogger(__name__)

_Regions = Annotated[list[str] | None, cyclopts.Parameter(allow_leading_hyphen=True)]
OPTION_TYPES = {
    **CLASS_OPTIONS,
    **dict.fromkeys(("json", "csv", "events"), PathOrDash),
    **dict.fromkeys(("line", "zone"), _Regions),
    "blur": StringList,
    "tile": bool,
}


def run_predict(*source: str, **options: Any) -> None:
    # Imported objects live until exit, so freezing them saves every collection from scanning them.
    gc.disable()
    try:
        import_module("multibox.api.load")
    finally:
        gc.freeze()
        gc.enable()
    has_output = any(options.get(name) for name in ("out", "json", "csv", "crops", "events"))
    is_counting = options.get("line") or options.get("zone")
    if not has_output:
        options |= {"on_event": _print_event} if is_counting else {"on_result": _print_result}
    summary = multibox.predict(source, **options)
    if summary.images > 1 or has_output or is_counting:
        for line in str(summary).splitlines():
            logger.info(line)
    if summary.images_at_limit:
        message = "%d image%s reached the limit on detections: raise --max-detections."
        logger.warning(message, summary.images_at_limit, "s" * (summary.images_at_limit != 1))
    raise_if_failed(len(summary.failures))


def _print_result(result: Result) -> None:
    from multibox.detections import format_counts

    frame = "" if result.frame is None else f", frame {result.frame}"
    counts = format_counts(Counter(result.found.names))
    print(f"{escape_control_characters(result.image)}{frame}: {counts}", flush=bool(frame))


def _print_event(event: Event) -> None:
    details = {"cross": f" ({event.direction})", "exit": f" after {event.seconds or 0:.1f} s"}
    action = f"{event.event} {event.name}{details.get(event.event, '')}"
    line = f"{event.source}, frame {event.frame}: {event.label} #{event.id}: {action}"
    print(escape_control_characters(line), flush=True)
