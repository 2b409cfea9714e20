"""Finds the model YAMLs that Ultralytics knows by name, such as yolo11n.yaml.

The four main families are described here, so their names work where Ultralytics is not installed.
"""

import os
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from anchorkit.interop.configs.ultralytics.installed import shipped_yamls
from anchorkit.interop.configs.ultralytics.network import ModelYaml

_SCALE = re.compile(r"(?<=\d)[nsmlx]")
_Block = tuple[int, str, list[Any]]  # repeats, module and arguments


class _Family(NamedTuple):
    """Lists a family's blocks. Released weights load only into layers of the same number and shape."""

    stages: list[_Block]  # the backbone's, at strides 4 to 32
    top: list[_Block]  # the layers after the last stage
    neck: _Block  # without its width, which comes first among the arguments
    last: _Block  # the neck's block at stride 32
    scales: dict[str, list[float]]  # depth, width and the most channels
    settings: dict[str, Any]


_V8 = _Family(
    [(repeats, "C2f", [width, True]) for repeats, width in ((3, 128), (6, 256), (6, 512), (3, 1024))],
    [(1, "SPPF", [1024, 5])],
    (3, "C2f", []),
    (3, "C2f", [1024]),
    {
        "n": [0.33, 0.25, 1024],
        "s": [0.33, 0.5, 1024],
        "m": [0.67, 0.75, 768],
        "l": [1, 1, 512],
        "x": [1, 1.25, 512],
    },
    {},
)
_11 = _Family(
    [
        (2, "C3k2", arguments)
        for arguments in ([256, False, 0.25], [512, False, 0.25], [512, True], [1024, True])
    ],
    [(1, "SPPF", [1024, 5]), (2, "C2PSA", [1024])],
    (2, "C3k2", [False]),
    (2, "C3k2", [1024, True]),
    {"n": [0.5, 0.25, 1024], "s": [0.5, 0.5, 1024], "m": [0.5, 1, 512], "l": [1, 1, 512], "x": [1, 1.5, 512]},
    {},
)
_12 = _11._replace(
    stages=[*_11.stages[:2], (4, "A2C2f", [512, True, 4]), (4, "A2C2f", [1024, True, 1])],
    top=[],
    neck=(2, "A2C2f", [False, -1]),
)
_26 = _11._replace(
    top=[(1, "SPPF", [1024, 5, 3, True]), _11.top[1]],
    neck=(2, "C3k2", [True]),
    last=(1, "C3k2", [1024, True, 0.5, True]),
    settings={"end2end": True, "reg_max": 1},
)
FAMILIES = {"yolov8": _V8, "yolo11": _11, "yolo12": _12, "yolo26": _26}


def family_yaml(name: str) -> ModelYaml | None:
    """Return the network of a name such as yolo11, yolo11s or yolo11s-obb.yaml, and otherwise None."""
    found = re.fullmatch(r"yolov?(8|11|12|26)([nsmlx]?)(-obb|)(\.ya?ml)?", name.strip().lower())
    if not found:
        return None
    family_name = "yolov8" if found[1] == "8" else f"yolo{found[1]}"
    family = FAMILIES[family_name]
    backbone, head = _rows(family)
    if found[3]:
        head[-1][2:] = "OBB26" if family is _26 else "OBB", ["nc", 1]
    values = {"nc": 80, **family.settings, "scales": family.scales, "backbone": backbone, "head": head}
    return ModelYaml(values | {"scale": found[2], "yaml_file": f"{family_name}{found[2]}{found[3]}.yaml"})


def find_yaml(name: str) -> Path | ModelYaml | None:
    """Return what Ultralytics would build for a name that is not itself a file, or None.

    It tries the file without the scale's letter, and then looks among the YAMLs that it ships.
    """
    path = Path(name.strip())
    has_suffix = path.suffix.lower() in (".yaml", ".yml")
    if not re.fullmatch(r"yolo[\w.+-]{1,100}", path.name, re.IGNORECASE):
        return None
    unscaled = path.with_name(_SCALE.sub("", path.name, count=1))
    if has_suffix and os.path.isfile(unscaled):  # noqa: PTH113 - Path.is_file raises on a name that is too long.
        return unscaled
    if path.parent != Path():
        return None
    if network := family_yaml(name):
        return network

    shipped = shipped_yamls()
    stem = (path.stem if has_suffix else path.name).lower()
    found = shipped.get(stem) or shipped.get(_SCALE.sub("", stem, count=1))
    if found and stem.startswith(("yolov3", "yolov5")):  # The originals have these names too.
        if not has_suffix:
            return None
        warnings.warn(
            f"{name} is not a file here, so it is taken to be Ultralytics' remake, which has anchor points. "
            f"For the original, with anchor boxes, give its file or the preset {stem[:6]}.",
            stacklevel=2,
        )
    return found


def _rows(family: _Family) -> tuple[list[list[Any]], list[list[Any]]]:
    """Return the rows of the backbone, and those of a path-aggregation neck and the head."""
    rows: list[list[Any]] = []

    def add(block: _Block, sources: Any = -1) -> int:
        repeats, module, arguments = block
        rows.append([sources, repeats, module, list(arguments)])
        return len(rows) - 1

    def merge(stride: int) -> None:
        add((1, "Concat", [1]), [-1, latest[stride]])
        repeats, module, arguments = family.neck
        latest[stride] = add(family.last if stride == 32 else (repeats, module, [32 * stride, *arguments]))

    latest = {}  # by stride, the last layer so far
    add((1, "Conv", [64, 3, 2]))
    for stride, stage in zip((4, 8, 16, 32), family.stages, strict=True):
        add((1, "Conv", [32 * stride, 3, 2]))
        latest[stride] = add(stage)
    for block in family.top:
        latest[32] = add(block)
    backbone_length = len(rows)

    for stride in (16, 8):
        add((1, "nn.Upsample", ["None", 2, "nearest"]))
        merge(stride)
    for stride in (16, 32):
        add((1, "Conv", [16 * stride, 3, 2]))
        merge(stride)
    add((1, "Detect", ["nc"]), [latest[8], latest[16], latest[32]])
    return rows[:backbone_length], rows[backbone_length:]
