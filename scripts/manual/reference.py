"""Writes the reference pages from the code: every command, and every public name in Python.

python scripts/manual/reference.py
"""

import ast
import inspect
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, ForwardRef, Literal, Union, get_args, get_origin

from cyclopts import App, Argument
from docstring_parser import Docstring, parse

import multibox
from multibox.cli.app import app
from multibox.images.inputs import PictureLike

REFERENCE = Path(__file__).parents[2] / "docs" / "reference"

_NOTICE = "<!-- Written by `make docs` from the code. Change the docstrings, and not this file. -->"
_LINE = 88  # a longer signature has a line for each parameter
_OWN_OPTIONS = "Parameters"  # cyclopts' name for the group of those that are in no other
# Methods that are public only so that other modules may call them.
_INTERNAL = re.compile(
    r"(Recipe|ModelCard|Targets)\..*|DetectionDataset\.draw"
    r"|Run\.(from_model_path|locked|read_split|require_unused)"
)


def commands_page() -> str:
    verbs = {name: app[name] for name in app if not name.startswith("-")}
    summaries = [
        (f"[`{name}`](#{name})", parse(verb.help).short_description) for name, verb in verbs.items()
    ]
    parts = [
        "# Commands",
        _NOTICE,
        "`multibox COMMAND --help` prints the same in the shell. A command exits with 0 on\n"
        "success, and otherwise prints the cause.",
        _table(("Command", "Does"), summaries),
    ]
    shared: dict[str, dict[str, Argument]] = defaultdict(dict)  # groups that several commands take
    for name, verb in verbs.items():
        groups = _grouped_arguments(verb)
        own = groups.pop(_OWN_OPTIONS, [])
        usage = [_usage(each) for each in own if each.required or _is_positional(each)]
        usage += ["[OPTIONS]"] if len(usage) < len(own) or groups else []
        parts += [f"## {name}", _code(" ".join(["multibox", name, *usage]), "text")]
        parts += [_description(parse(verb.default_command.__doc__ or verb.help)), _options(own)]
        for title, arguments in groups.items():
            shared[title] |= {each.name: each for each in arguments}
            anchor = title.lower().replace(" ", "-")
            parts.append(f"It also takes the options for [{title.lower()}](#{anchor}).")
    for title, arguments in shared.items():
        parts += [f"## {title}", _options(arguments.values())]
    return _join(parts)


def _grouped_arguments(verb: App) -> dict[str, list[Argument]]:
    groups = defaultdict(list)
    arguments = verb.assemble_argument_collection(
        default_parameter=app.default_parameter, parse_docstring=True
    )
    for argument in arguments:
        if argument.show:
            title = argument.parameter.group[0].name
            groups[_OWN_OPTIONS if _is_positional(argument) else title].append(argument)
    return groups


def _is_positional(argument: Argument) -> bool:
    return argument.field_info.kind is not inspect.Parameter.KEYWORD_ONLY


def _spelling(argument: Argument) -> str:
    """As in `DATA`, `--resume` or `--classes TEXT...`."""
    kind = _type_name(argument.hint).removesuffix(" | None")
    several = "..." if kind.startswith(("list", "tuple", "Sequence")) else ""
    if _is_positional(argument):
        return argument.field_info.name.upper() + several
    names = ", ".join(argument.parameter.name)
    if argument.is_flag():
        return names
    if kind.startswith("dict"):
        return f"{names}.NAME VALUE"
    value = {"int": "N", "float": "X"}.get(kind, "CHOICE" if argument.get_choices() else "TEXT")
    return f"{names} {value}{several if argument.parameter.consume_multiple else ''}"


def _usage(argument: Argument) -> str:
    needed = argument.field_info.default is inspect.Parameter.empty
    return _spelling(argument) if needed else f"[{_spelling(argument)}]"


def _options(arguments: Iterable[Argument]) -> str:
    rows = []
    for argument in arguments:
        meaning, default = argument.parameter.help or "", argument.field_info.default
        if choices := argument.get_choices():
            meaning += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
        if isinstance(default, str | int | float) and default is not False:
            meaning += f" Default: `{default}`."
        if _is_positional(argument) and default is not inspect.Parameter.empty:
            meaning += f" It may also be given as `{argument.name}`."
        rows.append((f"`{_spelling(argument)}`", meaning))
    return _table(("Option", "Meaning"), rows)


def python_page() -> str:
    public = {name: getattr(multibox, name) for name in sorted(multibox.__all__)}
    functions = {name: value for name, value in public.items() if not inspect.isclass(value)}
    classes = {name: value for name, value in public.items() if inspect.isclass(value)}
    methods = [method for owner in classes.values() for method in _methods(owner).values()]
    returned = {
        kind.__name__: kind
        for function in (*functions.values(), *filter(callable, methods))
        for kind in _our_classes(inspect.signature(function).return_annotation)
        if kind not in classes.values()
    }
    summaries = [
        (f"[`{name}`](#{name.lower()})", parse(value.__doc__ or "").short_description)
        for name, value in (functions | classes).items()
    ]
    parts = [
        "# Python",
        _NOTICE,
        "These names are all in `multibox`. The verbs take the same options as\n"
        "[the commands](commands.md). A mistake in the input raises `MultiboxError`.\n"
        "A `PictureLike` is a path, a file's bytes, a PIL image or an RGB array.",
        _table(("Name", "What it is"), summaries),
        "## Functions",
    ]
    for name, function in functions.items():
        parts += [f"### {name}", *_function(f"multibox.{name}", function)]
    for title, kinds in (("Classes", classes), ("What they return", returned)):
        parts.append(f"## {title}")
        for name in sorted(kinds):
            parts += [f"### {name}", *_class(kinds[name])]
    return _join(parts)


def _function(name: str, function: Any) -> list[str]:
    docstring = parse(inspect.cleandoc(function.__doc__ or ""))
    rows = [(f"`{each.arg_name}`", each.description) for each in docstring.params]
    signature = _code(_signature(name, function), "python")
    return [signature, _description(docstring), _table(("Argument", "Meaning"), rows)]


def _class(kind: type) -> Iterator[str]:
    docstring = parse(ast.get_docstring(_syntax(kind)) or "")
    yield _description(docstring)
    documented = {each.arg_name: each.description for each in docstring.params}
    rows = [
        (f"`{name}`", f"`{hint}`", documented.get(name, comment))
        for name, hint, comment in _fields(kind)
    ]
    methods = _methods(kind)
    for name, getter in ((n, m.fget) for n, m in methods.items() if isinstance(m, property)):
        hint = _type_name(inspect.signature(getter).return_annotation)
        rows.append((f"`{name}`", f"`{hint}`", getter.__doc__))
    yield _table(("Attribute", "Type", "Meaning"), rows)
    for name, method in methods.items():
        if callable(method):
            yield f"#### {kind.__name__}.{name}"
            yield from _function(name, method)


def _methods(kind: type) -> dict[str, Any]:
    """Its public methods and properties, with those that it inherits from our own classes."""
    return {
        name: getattr(kind, name)
        for owner in filter(_is_ours, kind.__mro__)
        for name, value in vars(owner).items()
        if not (name.startswith("_") or _INTERNAL.fullmatch(f"{kind.__name__}.{name}"))
        and (inspect.isfunction(value) or isinstance(value, property | classmethod))
    }


def _fields(kind: type) -> Iterator[tuple[str, str, str]]:
    """Each field's name, its type with its default, and the comments above and beside it."""
    for owner in filter(_is_ours, reversed(kind.__mro__)):
        lines = inspect.getsource(owner).splitlines()
        for node in _syntax(owner).body:
            if not isinstance(node, ast.AnnAssign) or ast.unparse(node.target).startswith("_"):
                continue
            first = node.lineno - 1
            while lines[first - 1].lstrip().startswith("#"):
                first -= 1
            comment = " ".join(re.findall("# (.*)", "\n".join(lines[first : node.end_lineno])))
            name = ast.unparse(node.target)
            hint = _type_name(inspect.get_annotations(owner)[name])
            if node.value and not isinstance(node.value, ast.Call):
                hint += f" = {ast.unparse(node.value)}"
            yield name, hint, comment


def _syntax(kind: type) -> ast.ClassDef:
    return ast.parse(inspect.getsource(kind)).body[0]


def _is_ours(kind: object) -> bool:
    return inspect.isclass(kind) and kind.__module__.startswith("multibox.")


def _our_classes(hint: Any) -> Iterator[type]:
    if _is_ours(hint):
        yield hint
    for part in get_args(hint):
        yield from _our_classes(part)


def _signature(name: str, function: Any) -> str:
    signature, parts = inspect.signature(function), []
    for each in signature.parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(part[0] == "*" for part in parts):
            parts.append("*")
        if each.name != "self":
            stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
            default = "" if each.default is each.empty else f" = {each.default!r}"
            parts.append(f"{stars}{each.name}: {_type_name(each.annotation)}{default}")
    returns = f" -> {_type_name(signature.return_annotation)}"
    line = f"{name}({', '.join(parts)}){returns}"
    if len(line) <= _LINE:
        return line
    return "\n".join([f"{name}(", *(f"    {part}," for part in parts), f"){returns}"])


def _type_name(hint: Any) -> str:
    """With no module paths, and the same in every version of Python."""
    origin, parts = get_origin(hint), get_args(hint)
    if isinstance(hint, str | ForwardRef):
        return getattr(hint, "__forward_arg__", hint)
    if isinstance(hint, list):
        return f"[{', '.join(map(_type_name, hint))}]"
    if origin is Annotated:
        return _type_name(parts[0])
    if origin is Union:
        if set(parts) >= (images := set(get_args(PictureLike))):
            parts = ("PictureLike", *(part for part in parts if part not in images))
        return " | ".join(dict.fromkeys(map(_type_name, parts)))
    if origin is Literal:
        return f"Literal{list(parts)}"
    if origin:
        return f"{origin.__name__}[{', '.join(map(_type_name, parts))}]".replace(
            "Like[str]", "Like"
        )
    return {None: "None", NoneType: "None", ...: "..."}.get(hint) or hint.__name__


def _description(docstring: Docstring) -> str:
    gap = "\n\n" if docstring.blank_after_short_description else "\n"
    return gap.join(filter(None, (docstring.short_description, docstring.long_description)))


def _table(headings: tuple[str, ...], rows: list[tuple[str | None, ...]]) -> str:
    def line(cells: Iterable[str | None]) -> str:
        texts = (" ".join((cell or "").split()).replace("|", r"\|") for cell in cells)
        return f"| {' | '.join(texts)} |"

    rule = "|---" * len(headings) + "|"
    return "\n".join([line(headings), rule, *map(line, rows)]) if rows else ""


def _code(source: str, language: str) -> str:
    return f"```{language}\n{source}\n```"


def _join(parts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, parts)) + "\n"


PAGES = {"commands.md": commands_page, "python.md": python_page}

if __name__ == "__main__":
    for file_name, page in PAGES.items():
        (REFERENCE / file_name).write_text(page(), "utf-8", newline="\n")
