"""Parsing of file and directory names: split names, sort keys and fuzzy matching."""

import re
from collections.abc import Collection
from functools import lru_cache
from unicodedata import combining, normalize
from urllib.parse import unquote

from multibox.utils.names import casefold_name

STANDARD_SPLITS = ("train", "val", "trainval", "test")
DEFAULT_SUBSET = "default"  # CVAT's name for unsplit data, which is the split `all` here

_SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "valset"), "val"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
    "trainval": "trainval",
}
_DIGITS = re.compile(r"[0-9]+")
# A hash prefix or leftover file extensions. A prefix of eight decimal digits is a date instead.
_AFFIXES = re.compile(r"^(?![0-9]{8})[0-9a-f]{8}_|(_(jpe?g|png|bmp|tiff?|webp|txt|xml|json))+$")


def make_fuzzy_key(name: str) -> str:
    """Return a key for a file name that is invariant to renaming by uploads and exports.

    Tools replace punctuation and accents, percent-encode, append extensions and prepend hashes.
    """
    decomposed = normalize("NFKD", casefold_name(unquote(name)))
    unaccented = "".join(character for character in decomposed if not combining(character))
    return _AFFIXES.sub("", re.sub(r"[\W_]+", "_", unaccented).strip("_"))


def make_natural_key(name: str) -> str:
    """Return a sort key that orders `frame9` before `frame10`."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(20), name)


def get_series_pattern(name: str) -> str:
    """Return a key that is equal for the names of a numbered series: `frame9` and `frame10`."""
    return _DIGITS.sub("0", name)


@lru_cache(maxsize=4096)
def tokenize_name(name: str) -> frozenset[str]:
    """Return normalized tokens: `ValidImages_2017` gives `val`, `images` and `2017`."""
    tokens = re.findall(r"[^\W\d_]+|\d+", casefold_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))
    return frozenset(_SPLIT_ALIASES.get(token, token) for token in tokens)


def infer_split(*path_parts: str) -> str | None:
    """Return the standard split in the last of `path_parts` that names one."""
    for part in reversed(path_parts):
        splits = tokenize_name(part).intersection(STANDARD_SPLITS)
        if splits == {"train", "val"}:
            return "trainval"
        if len(splits) == 1:
            return next(iter(splits))
    return None


def infer_subset_split(name: str, sibling_names: Collection[str]) -> str | None:
    """Return the split for a user-defined subset `name`, or None if it denotes unsplit data.

    `train2017` maps to `train` and `fold1` to itself. `train_small` maps to `train`, unless
    `sibling_names` contains a plain `train`.
    """
    if casefold_name(name) in (DEFAULT_SUBSET, "all"):
        return None
    split = infer_split(name)
    if split is None or (not match_split(name) and split in map(match_split, sibling_names)):
        return name
    return split


def match_split(name: str) -> str | None:
    """Return the split if `name` consists only of a split alias and an optional year."""
    return _SPLIT_ALIASES.get(re.sub(r"[\W_]|\d{4}", "", casefold_name(name)))
