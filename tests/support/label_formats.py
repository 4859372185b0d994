"""Independent writers for the read-only label formats, following each format's documentation.

Each takes images as (file name, (width, height), [(class, x0, y0, x1, y1)]) and the class names,
and returns {path: text}.
"""

import csv
import io
import json
from xml.sax.saxutils import escape, quoteattr


def get_stem(name):
    return name.rpartition(".")[0]


def format_csv(header, rows):
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows([header.split(), *rows])
    return text.getvalue()


def join_lines(items):
    return "".join(f"{item}\n" for item in items)


def format_json(value):
    return json.dumps(value, ensure_ascii=False)


def format_labelme(images, classes):
    return {
        f"{get_stem(name)}.json": format_json(
            {
                "version": "5.4.1",
                "shapes": [
                    {"label": label, "points": [[x0, y0], [x1, y1]], "shape_type": "rectangle"}
                    for label, x0, y0, x1, y1 in objects
                ],
                "imagePath": name,
                "imageData": None,
                "imageHeight": height,
                "imageWidth": width,
            }
        )
        for name, (width, height), objects in images
    }


def format_cvat(images, classes):
    labels = "".join(f"<label><name>{escape(name)}</name></label>" for name in classes)
    image_elements = join_lines(
        f'<image id="{index}" name={quoteattr(name)} width="{width}" height="{height}">\n'
        + join_lines(
            f'<box label={quoteattr(label)} xtl="{x0}" ytl="{y0}" xbr="{x1}" ybr="{y1}"></box>'
            for label, x0, y0, x1, y1 in objects
        )
        + "</image>"
        for index, (name, (width, height), objects) in enumerate(images)
    )
    meta = f"<version>1.1</version><meta><task><labels>{labels}</labels></task></meta>"
    return {"annotations.xml": f"<annotations>{meta}\n{image_elements}</annotations>"}


def format_label_studio(images, classes):
    def make_result(width, height, label, x0, y0, x1, y1):
        value = {
            "x": 100 * x0 / width,
            "y": 100 * y0 / height,
            "width": 100 * (x1 - x0) / width,
            "height": 100 * (y1 - y0) / height,
            "rotation": 0,
            "rectanglelabels": [label],
        }
        size = {"original_width": width, "original_height": height}
        return {**size, "value": value, "from_name": "label", "type": "rectanglelabels"}

    tasks = (
        {
            "annotations": [{"result": [make_result(*size, *item) for item in objects]}],
            "data": {"image": f"/data/upload/1/0a1b2c3d-{name}"},
        }
        for name, size, objects in images
    )
    return {"project-1.json": f"[{','.join(map(format_json, tasks))}]"}


def format_tensorflow_csv(images, classes):
    rows = ((name, *size, *item) for name, size, objects in images for item in objects)
    return {"labels.csv": format_csv("filename width height class xmin ymin xmax ymax", rows)}


def format_open_images(images, classes):
    codes = {name: f"/m/0{index}" for index, name in enumerate(classes)}
    rows = (
        (
            get_stem(name),
            "xclick",
            codes[label],
            1,
            x0 / width,
            x1 / width,
            y0 / height,
            y1 / height,
            0,
        )
        for name, (width, height), objects in images
        for label, x0, y0, x1, y1 in objects
    )
    header = "ImageID Source LabelName Confidence XMin XMax YMin YMax IsGroupOf"
    return {
        "annotations-bbox.csv": format_csv(header, rows),
        "class-descriptions.csv": format_csv(
            "LabelName DisplayName", ((codes[c], c) for c in classes)
        ),
    }


def format_createml(images, classes):
    def make_annotation(label, x0, y0, x1, y1):
        box = {"x": (x0 + x1) / 2, "y": (y0 + y1) / 2, "width": x1 - x0, "height": y1 - y0}
        return {"label": label, "coordinates": box}

    entries = (
        {"image": name, "annotations": [make_annotation(*item) for item in objects]}
        for name, _, objects in images
    )
    return {"annotations.json": f"[{','.join(map(format_json, entries))}]"}


def format_huggingface(images, classes):
    def format_line(name, objects):
        boxes = [[x0, y0, x1 - x0, y1 - y0] for _, x0, y0, x1, y1 in objects]
        indices = [classes.index(item[0]) for item in objects]
        return format_json({"file_name": name, "objects": {"bbox": boxes, "categories": indices}})

    metadata = join_lines(format_line(name, objects) for name, _, objects in images)
    return {"metadata.jsonl": metadata, "classes.txt": join_lines(classes)}


def format_kitti(images, classes):
    return {
        f"label_2/{get_stem(name)}.txt": join_lines(
            f"{label} 0.00 0 -1.57 {x0:.2f} {y0:.2f} {x1:.2f} {y1:.2f} 1.5 1.6 3.9 0 1.5 20 0"
            for label, x0, y0, x1, y1 in objects
        )
        for name, _, objects in images
    }


def format_keras_yolo(images, classes):
    def format_line(name, objects):
        boxes = (",".join(map(str, [*box, classes.index(label)])) for label, *box in objects)
        return " ".join([name, *boxes])

    annotations = join_lines(format_line(name, objects) for name, _, objects in images)
    return {"_annotations.txt": annotations, "_classes.txt": join_lines(classes)}


def make_via_region(label, x0, y0, x1, y1):
    shape = {"name": "rect", "x": x0, "y": y0, "width": x1 - x0, "height": y1 - y0}
    return {"shape_attributes": shape, "region_attributes": {"species": label}}


def format_via(images, classes):
    entries = {
        f"{name}1234": {
            "filename": name,
            "size": 1234,
            "regions": [make_via_region(*item) for item in objects],
            "file_attributes": {},
        }
        for name, _, objects in images
    }
    return {"via_region_data.json": format_json(entries)}


def format_via_csv(images, classes):
    rows = (
        (name, 1234, "{}", len(objects), index, *map(format_json, region.values()))
        for name, _, objects in images
        for index, region in enumerate(
            [make_via_region(*item) for item in objects] or [{"shape": {}, "attributes": {}}]
        )
    )
    header = "filename file_size file_attributes region_count region_id"
    return {"via.csv": format_csv(f"{header} region_shape_attributes region_attributes", rows)}


def format_edge_impulse(images, classes):
    boxes = {
        name: [
            {"label": label, "x": x0, "y": y0, "width": x1 - x0, "height": y1 - y0}
            for label, x0, y0, x1, y1 in objects
        ]
        for name, _, objects in images
    }
    document = {"version": 1, "type": "bounding-box-labels", "boundingBoxes": boxes}
    return {"bounding_boxes.labels": format_json(document)}


def format_ultralytics_ndjson(images, classes):
    records = [{"type": "dataset", "task": "detect", "class_names": dict(enumerate(classes))}]
    for name, (w, h), objects in images:
        boxes = [
            [
                classes.index(label),
                (x0 + x1) / 2 / w,
                (y0 + y1) / 2 / h,
                (x1 - x0) / w,
                (y1 - y0) / h,
            ]
            for label, x0, y0, x1, y1 in objects
        ]
        fields = {"file": name, "width": w, "height": h, "annotations": {"boxes": boxes}}
        records.append({"type": "image", **fields})
    return {"export.ndjson": join_lines(map(format_json, records))}


def write_parquet(path, images, classes, read_image):
    """Write a Hugging Face shard. `read_image` returns the bytes of an image from its name."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = [
        {
            "image": {"bytes": read_image(name), "path": name},
            "objects": {
                "bbox": [[x0, y0, x1 - x0, y1 - y0] for _, x0, y0, x1, y1 in objects],
                "category": [classes.index(item[0]) for item in objects],
            },
        }
        for name, _, objects in images
    ]
    category = {"names": classes, "_type": "ClassLabel"}
    features = {"objects": {"feature": {"category": category}, "_type": "Sequence"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows, metadata=metadata), path, row_group_size=100)


WRITERS = {
    "labelme": format_labelme,
    "cvat": format_cvat,
    "label-studio": format_label_studio,
    "tensorflow-csv": format_tensorflow_csv,
    "open-images": format_open_images,
    "createml": format_createml,
    "huggingface": format_huggingface,
    "kitti": format_kitti,
    "keras-yolo": format_keras_yolo,
    "via": format_via,
    "via-csv": format_via_csv,
    "edge-impulse": format_edge_impulse,
    "ultralytics-ndjson": format_ultralytics_ndjson,
}
