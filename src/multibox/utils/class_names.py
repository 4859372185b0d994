"""Class names: the matching rule that every command uses, validation, and `--rename`."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from multibox.utils.errors import MultiboxError, make_unknown_name_error
from multibox.utils.names import INVALID_CHARACTERS, casefold_name, normalize_name

Classes = str | Sequence[str]
Renames = str | Sequence[str] | Mapping[str, str]  # `OLD=NEW` strings, or a mapping

_MAX_NAMES_IN_MESSAGE = 8
_WORD_SEPARATOR = re.compile(r"(?<=[^\W\d_])[\s_-]+(?=[^\W\d_])")
# COCO's `dining table` and `potted plant` differ from VOC's names only by the space.
_COCO_TO_VOC = {
    "airplane": "aeroplane",
    "couch": "sofa",
    "motorcycle": "motorbike",
    "tv": "tvmonitor",
}


def match_classes(names: Sequence[str], candidates: Sequence[str]) -> list[int | None]:
    """Return the index in `candidates` of each name, or None. Distinct names never share an index.

    These rules apply in order, each to the names and candidates that are still unmatched:

    1. The names are equal.
    2. They differ only in case, or in spaces, hyphens and underscores between words:
       `Dining table` matches `diningtable`.
    3. They are the COCO and VOC names of one class: `couch` matches `sofa`.

    A rule does not apply if it would match several names or several candidates.
    """
    unmatched = {name: index for index, name in enumerate(candidates)}
    matches = {name: unmatched.pop(name) for name in set(names) & unmatched.keys()}
    for get_key in (_get_spelling_key, _get_synonym_key):
        candidate_groups = _group_names(unmatched, get_key)
        for key, group in _group_names(set(names) - matches.keys(), get_key).items():
            if len(group) == len(candidate_groups.get(key, ())) == 1:
                matches[group[0]] = unmatched.pop(candidate_groups[key][0])
    return [matches.get(name) for name in names]


def find_classes(names: Classes, candidates: Sequence[str]) -> list[int]:
    """Return the unique indices in `candidates` of user-specified `names`. All must match."""
    indices = []
    for name in [names] if isinstance(names, str) else names:
        if (index := match_classes([name], candidates)[0]) is None:
            raise make_unknown_name_error("class", name, candidates)
        indices.append(index)
    return list(dict.fromkeys(indices))


def parse_renames(rename: Renames) -> dict[str, str]:
    """Parse the `--rename` option into a mapping from old to new class names."""
    if isinstance(rename, Mapping):
        pairs = list(rename.items())
    else:
        texts = [rename] if isinstance(rename, str) else rename
        if malformed := [text for text in texts if "=" not in text]:
            raise MultiboxError(f"--rename takes OLD=NEW, not {malformed[0]!r}.")
        pairs = [(old, new) for old, _, new in (text.partition("=") for text in texts)]
    renames: dict[str, str] = {}
    for old, new in pairs:
        new = parse_class_name(new, "--rename")
        if renames.setdefault(normalize_name(old), new) != new:
            raise MultiboxError(f"--rename gives {old!r} two new names.")
    return renames


def parse_class_name(text: str, source: object) -> str:
    """Normalize and validate a class name. The error message starts with `source`."""
    if not (name := normalize_name(text)) or re.search(INVALID_CHARACTERS, name):
        raise MultiboxError(
            f"{source}: the class name {name!r} is empty or has control characters."
        )
    return name


def format_names(names: Iterable[str]) -> str:
    """Format `names` as a quoted, comma-separated list, truncated for use in a message."""
    quoted = list(map(repr, names))
    omitted_count = len(quoted) - _MAX_NAMES_IN_MESSAGE
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(quoted[:_MAX_NAMES_IN_MESSAGE]) + suffix


def _get_spelling_key(name: str) -> str:
    return _WORD_SEPARATOR.sub("", casefold_name(name))


def _get_synonym_key(name: str) -> str:
    key = _get_spelling_key(name)
    return _COCO_TO_VOC.get(key, key)


def _group_names(names: Iterable[str], get_key: Callable[[str], str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[get_key(name)].append(name)
    return groups
