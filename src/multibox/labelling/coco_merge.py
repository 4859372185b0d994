"""Merging of drafts into a COCO document, which keeps its other rows and its unknown fields."""

from collections.abc import Mapping
from itertools import count
from typing import Any

from multibox.labelling.layouts import PROVENANCE_NOTE, split_reference
from multibox.utils.class_names import match_classes
from multibox.utils.names import normalize_name

Row = dict[str, Any]


def create_coco_document() -> dict[str, Any]:
    tables: dict[str, list[Row]] = {"images": [], "categories": [], "annotations": []}
    return {"info": {"description": PROVENANCE_NOTE}, "licenses": [], **tables}


def merge_coco_documents(
    document: dict[str, Any], batch: dict[str, Any], file_names: Mapping[str, str]
) -> None:
    """Add the images of `batch` to `document`, replacing the annotations of those that it lists.

    Args:
        document: Modified in place. New ids follow its ids, which a tool may have reassigned.
        batch: A document from `write_dataset`.
        file_names: The name in `document` of each image to merge, by its name in `batch`.
    """
    images, annotations = document["images"], document["annotations"]
    category_ids = _merge_categories(document["categories"], batch["categories"])
    rows_by_name = {normalize_name(split_reference(row["file_name"])[1]): row for row in images}
    directory = split_reference(images[0]["file_name"])[0] if images else ""
    # Include orphaned annotations, so that they do not become attached to a new image.
    new_image_ids = count(1 + max(_get_max_id(images, "id"), _get_max_id(annotations, "image_id")))
    new_annotation_ids = count(1 + _get_max_id(annotations, "id"))

    image_ids = {}
    for image in batch["images"]:
        if (name := file_names.get(image["file_name"])) is None:
            continue
        if (row := rows_by_name.get(normalize_name(name))) is None:
            images.append(row := image | {"id": next(new_image_ids), "file_name": directory + name})
        row.pop("background", None)
        row |= {"background": True} if "background" in image else {}
        image_ids[image["id"]] = row["id"]

    replaced_ids = set(map(str, image_ids.values()))
    annotations[:] = [row for row in annotations if str(row.get("image_id")) not in replaced_ids]
    annotations += [
        annotation
        | {
            "id": next(new_annotation_ids),
            "image_id": image_ids[annotation["image_id"]],
            "category_id": category_ids[annotation["category_id"]],
        }
        for annotation in batch["annotations"]
        if annotation["image_id"] in image_ids
    ]


def _merge_categories(categories: list[Row], batch_categories: list[Row]) -> dict[int, Any]:
    """Append the missing `batch_categories`, and map each of their ids to one in `categories`."""
    names = [str(row["name"]) for row in categories]
    matches = match_classes([row["name"] for row in batch_categories], names)
    category_ids = {}
    for category, index in zip(batch_categories, matches, strict=True):
        if index is None:
            categories.append(category | {"id": _get_max_id(categories, "id") + 1})
        category_ids[category["id"]] = categories[-1 if index is None else index]["id"]
    return category_ids


def _get_max_id(rows: list[Row], key: str) -> int:
    return max((int(text) for row in rows if (text := str(row.get(key))).isdecimal()), default=0)
