"""Evidence that a labeling task is unfinished, so that its unlabeled images may contain objects."""

from collections.abc import Callable, Container, Sequence

from multibox.data.file_index import File
from multibox.data.naming import get_series_pattern, make_fuzzy_key, make_natural_key, tokenize_name

_MIN_SUSPECT_COUNT = 5  # fewer unlabeled images may be last by chance
_MAX_UNORDERED_FRACTION = 0.25  # of unlabeled images, if the order of labeling is unknown
_BACKGROUND_TOKENS = frozenset(
    {"background", "backgrounds", "bg", "blank", "empty", "neg", "negative", "negatives", "null"}
)


def find_unfinished_evidence(images: Sequence[File], unlabeled: Container[File]) -> str | None:
    """Describe why the `unlabeled` ones among `images` appear not to have been looked at.

    `images` are those of one directory, split list or label file, in the order of that listing.
    """
    unlabeled_count = sum(image in unlabeled for image in images)
    if 2 * unlabeled_count > len(images):
        return _describe_fraction(unlabeled_count, len(images))
    if unlabeled_count < _MIN_SUSPECT_COUNT:
        return None

    # A name such as `background_01` marks a true background, unless labeled images have it too.
    labeled_stems = (image.stem for image in images if image not in unlabeled)
    tokens = _BACKGROUND_TOKENS.difference(*map(tokenize_name, labeled_stems))
    images = [i for i in images if i not in unlabeled or tokens.isdisjoint(tokenize_name(i.stem))]
    suspect_count = sum(image in unlabeled for image in images)
    if suspect_count < _MIN_SUSPECT_COUNT:
        return None

    keys = {image: make_fuzzy_key(image.stem) for image in images}  # without an upload's hash
    is_numbered = 2 * len({get_series_pattern(keys[image]) for image in images}) <= len(images)
    # Tools present images by name, or as they list them. Converters may list backgrounds last, so
    # the listing counts only if the names give no order.
    sort_keys: list[Callable[[File], str]] = [lambda image: make_natural_key(keys[image])]
    if not is_numbered:
        sort_keys += [lambda image: image.name, lambda image: image.name.lower(), lambda _: ""]
    for sort_key in sort_keys:
        last_first = sorted(images, key=sort_key)[::-1]
        tail_length = next(i for i, image in enumerate(last_first) if image not in unlabeled)
        if tail_length >= _MIN_SUSPECT_COUNT and 2 * tail_length > suspect_count:
            last_stem = last_first[tail_length].stem
            return f"the labels stop at {last_stem}, so the labeling appears incomplete"
    if not is_numbered and suspect_count > _MAX_UNORDERED_FRACTION * len(images):
        return _describe_fraction(suspect_count, len(images))
    return None


def _describe_fraction(unlabeled_count: int, image_count: int) -> str:
    return f"{unlabeled_count:,} of {image_count:,} images in its directory or split are unlabeled"
