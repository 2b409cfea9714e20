"""A small file of each specific format. Each has BOX twice, in an image "a" of 100 × 200."""

import csv
import io
import json

BOX = [20, 10, 60, 40]

_SHAPE = {"label": "cat", "points": [[20, 10], [60, 40]], "shape_type": "rectangle", "group_id": None}
_REGION = {
    "from_name": "label",
    "original_width": 200,
    "original_height": 100,
    "value": {"x": 10, "y": 10, "width": 20, "height": 30, "rotation": 0, "rectanglelabels": ["cat"]},
}
_BODY = {"tag": "person", "fbox": [20, 10, 40, 30], "extra": {"ignore": 0}}
_CORNERS = 'xtl="20" ytl="10" xbr="60" ybr="40" rotation="0"'

_RECT = {"name": "rect", "x": 20, "y": 10, "width": 40, "height": 30}
_VIA = {"shape_attributes": _RECT, "region_attributes": {"kind": "cat"}}
_CENTRED = {"label": "cat", "coordinates": {"x": 40, "y": 25, "width": 40, "height": 30}}
_BOX2D = {"category": "car", "box2d": {"x1": 20, "y1": 10, "x2": 60, "y2": 40}}
_FLAT_REGION = _REGION["value"] | {"original_width": 200, "original_height": 100}
_NDJSON_IMAGE = {"type": "image", "file": "a.png", "width": 200, "height": 100}


def table(*rows):
    """Return the text of a CSV. A cell that is a list or a dict is written as JSON."""
    text = io.StringIO()
    cells = ([json.dumps(cell) if isinstance(cell, list | dict) else cell for cell in row] for row in rows)
    csv.writer(text, lineterminator="\n").writerows(cells)
    return text.getvalue()


FORMAT_SAMPLES = {
    "cvat": (
        "annotations.xml",
        "<annotations><meta><original_size><width>200</width><height>100</height></original_size></meta>\n"
        f'<image name="a.png" width="200" height="100"><box label="cat" {_CORNERS}/></image>\n'
        f'<track label="cat"><box frame="0" outside="0" {_CORNERS}/></track></annotations>\n',
    ),
    "labelme": (
        "a.json",
        json.dumps({"shapes": [_SHAPE] * 2, "imagePath": "a.png", "imageHeight": 100, "imageWidth": 200}),
    ),
    "labelstudio": (
        "export.json",
        json.dumps([{"id": 1, "data": {"image": "a.png"}, "annotations": [{"result": [_REGION] * 2}]}]),
    ),
    "huggingface": (
        "metadata.jsonl",
        json.dumps({"file_name": "a.png", "objects": {"bbox": [[20, 10, 40, 30]] * 2, "category": [0, 1]}}),
    ),
    "openimages": (
        "boxes.csv",
        "ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf\n" + "a,/m/01,0.1,0.3,0.1,0.4,0\n" * 2,
    ),
    "widerface": ("gt.txt", "a.png\n2\n" + "20 10 40 30 0 0 0 0 0 0 \n" * 2),
    "visdrone": ("annotations/a.txt", "20,10,40,30,1,4,0,0\n" * 2),
    "dota": (
        "labelTxt/a.txt",
        "imagesource:GoogleEarth\ngsd:null\n" + "20 20 40 10 60 30 30 40 ship 0\n" * 2,
    ),
    "kitti": ("label_2/a.txt", "Car 0.00 0 -1.2 20 10 60 40 2 1.8 4.5 1 1.6 20 -1.15\n" * 2),
    "crowdhuman": ("annotation.odgt", json.dumps({"ID": "a", "gtboxes": [_BODY] * 2})),
    "via": ("via.json", json.dumps({"a.png9": {"filename": "a.png", "size": 9, "regions": [_VIA] * 2}})),
    "via csv": (
        "via.csv",
        table(
            ["filename", "region_shape_attributes", "region_attributes"],
            *[["a.png", _RECT, {"kind": "cat"}]] * 2,
        ),
    ),
    "labelstudio csv": ("project.csv", table(["id", "image", "label"], [1, "a.png", [_FLAT_REGION] * 2])),
    "createml": ("boxes.json", json.dumps([{"image": "a.png", "annotations": [_CENTRED] * 2}])),
    "bdd100k": ("det.json", json.dumps([{"name": "a.png", "labels": [_BOX2D] * 2}])),
    "ndjson": (
        "export.ndjson",
        '{"type": "dataset", "class_names": {"0": "cat"}}\n'
        + json.dumps(_NDJSON_IMAGE | {"annotations": {"boxes": [[0, 0.2, 0.25, 0.2, 0.3]] * 2}}),
    ),
}
