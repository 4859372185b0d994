"""Mapping of a model's classes to a dataset's, by `--classes` and `--rename`."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from multibox.utils.class_names import find_classes, format_names, match_classes, parse_class_name
from multibox.utils.errors import MultiboxError

_UNKNOWN_CLASS_HINT = """\
To draft a class that the model lacks, either:
- use its name as a text prompt, with --model hf:google/owlv2-base-patch16-ensemble; or
- label about 20 images yourself (--model none adds them without labels), run `multibox train`, \
and pass that run as --model."""


class DatasetClasses(NamedTuple):
    """The classes of the output directory. Both fields are empty if it is new."""

    names: tuple[str, ...] = ()
    # Drafts must cover these, or some images would contain unlabeled objects of a labeled class.
    required: tuple[str, ...] = ()


class ClassMap(NamedTuple):
    classes: tuple[str, ...]  # of the dataset
    labels: dict[str, int]  # the index in `classes` of each model class to draft


def list_prompts(
    requested: Sequence[str] | None, renames: Mapping[str, str], dataset: DatasetClasses
) -> list[str]:
    """Return the classes to draft, under their names before `renames`; empty if unspecified."""
    prompts = []
    for name in dataset.required if requested is None else requested:
        old_names = [old for old, new in renames.items() if match_classes([new], [name]) == [0]]
        prompts += old_names or [name]
    return list(dict.fromkeys(prompts))


def map_classes(
    model_classes: Sequence[str],
    requested: Sequence[str] | None,
    renames: Mapping[str, str],
    dataset: DatasetClasses,
) -> ClassMap:
    """Select and rename `model_classes`.

    Args:
        model_classes: The classes that the model detects.
        requested: Names from before or after renaming. None selects the classes of `dataset`, or
            all classes if it is new.
        renames: New names by old name. Classes with the same new name are merged.
        dataset: The classes of the output directory.
    """
    new_names = {name: name for name in model_classes}
    for old_name, new_name in renames.items():
        new_names[_find_model_class(old_name, model_classes)] = new_name
    if requested is not None:
        if not requested:
            raise MultiboxError("classes must contain at least one class name.")
        new_names = _select_classes(new_names, requested, renames.values())
    unique_names = list(dict.fromkeys(new_names.values()))
    classes = dataset.names or tuple(unique_names)
    labels = dict(zip(unique_names, match_classes(unique_names, classes), strict=True))
    if requested is not None and (unknown := [name for name in labels if labels[name] is None]):
        raise _make_mismatch_error(f"has no class {format_names(unknown)}", classes)
    omitted_labels = set(match_classes(dataset.required, classes)) - set(labels.values())
    if omitted := [name for label, name in enumerate(classes) if label in omitted_labels]:
        if requested is not None:
            raise _make_mismatch_error(f"also has {format_names(omitted)}", classes)
        raise MultiboxError(
            f"--out has {format_names(omitted)}, but the model has only "
            f"{format_names(model_classes)}. If only the names differ, use --rename OLD=NEW. "
            + _UNKNOWN_CLASS_HINT
        )
    matches = {old_name: labels[new_name] for old_name, new_name in new_names.items()}
    return ClassMap(classes, {name: label for name, label in matches.items() if label is not None})


def _select_classes(
    new_names: dict[str, str], requested: Sequence[str], rename_targets: Collection[str]
) -> dict[str, str]:
    """Return the items of `new_names` whose new name, or else old name, is `requested`.

    A class takes its requested spelling, such as `sofa` for `couch`, unless `--rename` names it.
    """
    unique_names, selected = list(dict.fromkeys(new_names.values())), set()
    spellings = {}
    for name in requested:
        if (index := match_classes([name], unique_names)[0]) is None:
            selected.add(_find_model_class(name, list(new_names)))
        else:
            selected |= {old for old, new in new_names.items() if new == unique_names[index]}
            if unique_names[index] not in rename_targets:
                spellings[unique_names[index]] = parse_class_name(name, "--classes")
    return {old: spellings.get(new, new) for old, new in new_names.items() if old in selected}


def _find_model_class(name: str, model_classes: Sequence[str]) -> str:
    try:
        return model_classes[find_classes(name, model_classes)[0]]
    except MultiboxError as error:
        raise MultiboxError(f"{error}\n{_UNKNOWN_CLASS_HINT}") from None


def _make_mismatch_error(mismatch: str, classes: Sequence[str]) -> MultiboxError:
    return MultiboxError(
        f"--out {mismatch}, but all its images must be labeled for the same classes. Set --classes "
        f"to {format_names(classes)}, use --rename OLD=NEW, or set --out to a new directory."
    )
