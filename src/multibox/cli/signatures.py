"""Builds each command from its API function, so that options and help are defined only once.

The attribute `MODULE.NAME` is a command with the signature and docstring of `multibox.NAME` that
calls `commands.MODULE.run_NAME`. It is built on access, because that imports the API module.
"""

import logging
import warnings
from collections.abc import Callable
from importlib import import_module
from inspect import Parameter, Signature, signature
from types import NoneType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import cyclopts

import multibox
from multibox.utils.terminal import log_to_console

_PYTHON_ONLY_OPTIONS = frozenset({"callbacks", "on_result", "on_event"})

_READING_GROUP = cyclopts.Parameter(name="*", group="Reading the data")
_LOGGING_GROUP = cyclopts.Group("Logging", validator=cyclopts.validators.MutuallyExclusive())
_LOGGING_PARAMETERS = [
    Parameter(
        name,
        Parameter.KEYWORD_ONLY,
        default=False,
        annotation=Annotated[bool, cyclopts.Parameter(help=help_text, group=_LOGGING_GROUP)],
    )
    for name, help_text in [
        ("quiet", "Log only warnings and errors, and hide progress. Results are still printed."),
        ("verbose", "Also log debug messages."),
    ]
]


def __getattr__(target: str) -> Callable[..., None]:
    module_name, _, name = target.rpartition(".")
    if not module_name:
        raise AttributeError(target)
    module = import_module(f"multibox.cli.commands.{module_name}")
    handler = getattr(module, f"run_{name}")
    function = getattr(multibox, name) if name != "models" else handler  # no API function
    return _build_command(handler, function, getattr(module, "OPTION_TYPES", {}))


def _build_command(
    handler: Callable[..., None], function: Callable[..., object], cli_types: dict[str, Any]
) -> Callable[..., None]:
    """Wrap `handler` with the signature of `function`, plus `--quiet` and `--verbose`.

    If `handler` takes `*name`, the first parameter `name` of `function` accepts several values.
    """

    def run_command(*args: Any, quiet: bool = False, verbose: bool = False, **options: Any) -> None:
        # The decoder enforces its own pixel limit, which is higher than Pillow's.
        warnings.filterwarnings("ignore", ".* could be decompression bomb")
        level = logging.WARNING if quiet else logging.DEBUG if verbose else logging.INFO
        with log_to_console(level):
            handler(*args, **options)

    parameters = [
        parameter.replace(annotation=cli_types.get(name) or _get_cli_type(parameter))
        for name, parameter in signature(function).parameters.items()
        if name not in _PYTHON_ONLY_OPTIONS
    ]
    if parameters and (variadic := signature(handler).parameters.get(parameters[0].name)):
        keywords = (parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in parameters[1:])
        parameters = [variadic, *keywords]
    parameters += _LOGGING_PARAMETERS
    run_command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run_command.__doc__ = function.__doc__
    return run_command


def _get_cli_type(parameter: Parameter) -> Any:
    """Reduce a union that includes `str`, such as a path or a size, to `str`."""
    hint = parameter.annotation
    if parameter.name == "reading":
        return Annotated[hint, _READING_GROUP]
    if parameter.name == "agnostic_nms":  # the default is the model's, so each value needs a flag
        return Annotated[hint, cyclopts.Parameter(negative="--no-agnostic-nms")]
    union_types = get_args(hint) if get_origin(hint) is Union else ()
    if parameter.name == "recipe":  # only the recipe names, not a `Recipe` object
        return Union[*(item for item in union_types if get_origin(item) is Literal), None]
    if str in union_types and any(get_origin(item) is list for item in union_types):  # repeatable
        return list[str] | None
    if str in union_types:
        return str | None if NoneType in union_types else str
    return hint
