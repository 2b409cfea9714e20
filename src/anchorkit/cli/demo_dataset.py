"""The demo's synthetic dataset: a harbour from above, with objects that the default anchors fit badly."""

import io
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from anchorkit.outputs import OutputFolder

_IMAGES, _HEIGHT, _WIDTH = 160, 600, 900
_Box = tuple[float, float, float, float]


class _Kind(NamedTuple):
    name: str
    per_image: float
    length: float  # the median, in pixels
    slimness: float  # length over width
    colour: str


_KINDS = (
    _Kind("barge", 1.5, 190, 6.5, "#5b6670"),
    _Kind("ferry", 1.5, 95, 2.4, "#e8ecef"),
    _Kind("sailboat", 6, 36, 2.6, "#fbf7ee"),
    _Kind("kayak", 4, 26, 4.0, "#b9d98a"),
    _Kind("buoy", 5, 12, 1.0, "#f5f0d0"),
    _Kind("swimmer", 5, 9, 1.2, "#e9c9b0"),
)


def write_harbour(output: OutputFolder, subfolder: str) -> Path:
    """Write the pictures and a COCO file into a subfolder, the same each time. Return the file's path."""
    random = np.random.default_rng(0)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image in range(1, _IMAGES + 1):
        objects = _lay_out(random)
        name = f"images/{image:03}.jpg"
        output.write(Path(subfolder, name), _picture(objects, random))
        images.append({"id": image, "file_name": name, "height": _HEIGHT, "width": _WIDTH})
        for kind, (x1, y1, x2, y2) in objects:
            ids = {"id": len(annotations) + 1, "image_id": image, "category_id": _KINDS.index(kind) + 1}
            annotations.append({**ids, "bbox": [x1, y1, x2 - x1, y2 - y1], "iscrowd": 0})
    document = {
        "info": {"description": "Synthetic pictures and labels, drawn by anchorkit demo."},
        "categories": [{"id": index, "name": kind.name} for index, kind in enumerate(_KINDS, 1)],
        "images": images,
        "annotations": annotations,
    }
    output.write(Path(subfolder, "annotations.json"), json.dumps(document))
    return output.path / subfolder / "annotations.json"


def _lay_out(random: np.random.Generator) -> list[tuple[_Kind, _Box]]:
    objects: list[tuple[_Kind, _Box]] = []
    for kind in _KINDS:
        for _ in range(random.poisson(kind.per_image)):
            length = kind.length * random.lognormal(0, 0.22)
            sides = random.permutation([length, length / kind.slimness * random.lognormal(0, 0.1)])
            centre = random.uniform((0, 0), (_WIDTH, _HEIGHT))
            if objects and kind.length < 30 and random.random() < 0.8:  # Small objects come in clusters.
                x1, y1, x2, y2 = objects[-random.integers(1, min(len(objects), 3) + 1)][1]
                centre = np.array([x2 + 1 + sides[0] / 2, random.uniform(y1, y2)])
            x1, y1, x2, y2 = np.concatenate([centre - sides / 2, centre + sides / 2]).round().tolist()
            inside = x1 >= 0 and y1 >= 0 and x2 <= _WIDTH and y2 <= _HEIGHT
            if inside and all(x2 <= a or y2 <= b or x1 >= c or y1 >= d for _, (a, b, c, d) in objects):
                objects.append((kind, (x1, y1, x2, y2)))
    return objects


def _picture(objects: list[tuple[_Kind, _Box]], random: np.random.Generator) -> bytes:
    swell = random.normal(0, 3, (20, 12, 1)) + np.array([22, 52, 78])
    picture = Image.fromarray(swell.astype(np.uint8)).resize((_WIDTH, _HEIGHT), Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(picture)
    for kind, (x1, y1, x2, y2) in objects:
        width, height = x2 - x1, y2 - y1
        radius = min(width, height) * (0.15 if kind.name == "barge" else 0.45)
        pen.rounded_rectangle((x1, y1, x2 - 1, y2 - 1), radius, kind.colour)
        if kind.slimness > 1:
            pen.rectangle(
                (x1 + 0.3 * width, y1 + 0.3 * height, x2 - 0.3 * width, y2 - 0.3 * height), "#8a97a3"
            )
    jpeg = io.BytesIO()
    picture.save(jpeg, "JPEG", quality=85)
    return jpeg.getvalue()
