"""Writes a recipe's anchors as keys for YOLOv5's model YAML, with the layers that other strides need."""

from typing import Any

from anchorkit.assign.yolo import SideRatioAssigner
from anchorkit.errors import AnchorkitError
from anchorkit.interop.configs import writing
from anchorkit.interop.configs.writing import Export, literal
from anchorkit.interop.configs.yolov5.read import level_weights, would_reverse
from anchorkit.recipes.recipe import Recipe

_USUAL_STRIDES = 8, 16, 32
_BLOCKS = {4: 3, 8: 6, 16: 9}  # in the backbone's stage of each stride; the others have 3
_WIDEST = 1024

_USAGE = """\
# Replace these keys in a copy of your model YAML, and name that copy when you train:
#   python train.py --cfg YOUR_COPY.yaml --weights yolov5s.pt --noautoanchor --imgsz {size}
# Without --cfg, the anchors in the weights are trained instead, and without --noautoanchor they may be
# replaced. Remove any anchors: line from the hyperparameter file, since it overrides these."""


def export_yolov5(recipe: Recipe) -> Export:
    """Return the keys to replace in a model YAML, with comments on how to train with them."""
    anchors = writing.yolo_shapes(recipe)
    writing.anchors_per_cell(anchors)
    level_weights(anchors.strides)
    if would_reverse(anchors.shapes, anchors.strides):
        raise AnchorkitError(
            "it would reverse the levels, because the finest has larger shapes than the coarsest. Swap them."
        )
    lines = [
        _USAGE.format(size=max(recipe.resize.input_size)),
        f"nc: {recipe.num_classes}",
        "anchors:",
        *(
            f"  - {literal([side for shape in shapes for side in shape])}  # stride {stride}"
            for shapes, stride in zip(anchors.shapes, anchors.strides, strict=True)
        ),
        f"strides: {literal(anchors.strides)}  # for anchorkit; YOLOv5 finds them from its layers",
        *(_network(anchors.strides) if anchors.strides != _USUAL_STRIDES else ()),
    ]
    assigner = recipe.assigner
    if type(assigner) is not SideRatioAssigner or not assigner.neighbours:
        return Export("\n".join(lines) + "\n", anchors, writing.other_rule(recipe, "yolov5"))
    lines.append(f"# In the hyperparameter file, set anchor_t: {literal(assigner.max_side_ratio)}")
    return Export("\n".join(lines) + "\n", anchors)


def _network(strides: tuple[int, ...]) -> list[str]:
    """Return the lines of a backbone and a path-aggregation neck that give maps of these strides."""
    pyramid, rows = _pyramid(strides), _Rows()
    add = rows.add

    # Down to stride 32, the backbone's layers are numbered and sized as in the released weights.
    width = {stride: min(32 * stride, _WIDEST) for stride in pyramid}
    add("Conv", 64, 6, 2, 2)
    stages = {}
    for stride in pyramid:
        add("Conv", width[stride], 3, 2)
        stages[stride] = add("C3", width[stride], repeats=_BLOCKS.get(stride, 3))
    top = add("SPPF", _WIDEST, 5)

    levels = pyramid[pyramid.index(strides[0]) :]
    laterals = {}
    output = top
    for stride in reversed(levels[:-1]):
        laterals[2 * stride] = add("Conv", width[stride], 1, 1)
        add("nn.Upsample", None, 2, "nearest")
        add("Concat", 1, sources=[-1, stages[stride]])
        output = add("C3", width[stride], False, repeats=3)
    outputs = {strides[0]: output}
    for stride in levels[1 : levels.index(strides[-1]) + 1]:
        add("Conv", width[stride // 2], 3, 2)
        add("Concat", 1, sources=[-1, laterals[stride]])
        outputs[stride] = add("C3", width[stride], False, repeats=3)
    add("Detect", "nc", "anchors", sources=[outputs[stride] for stride in strides])
    return [
        "# These layers give those strides. If your model's already do, keep its own.",
        *rows.lines(top),
    ]


class _Rows:
    """Collects the layers of a YOLOv5 model YAML."""

    def __init__(self) -> None:
        self._rows: list[str] = []

    def add(self, module: str, *arguments: Any, sources: Any = -1, repeats: int = 1) -> int:
        """Append a layer, and return its number."""
        self._rows.append(f"  - [{sources}, {repeats}, {module}, [{', '.join(map(str, arguments))}]]")
        return len(self._rows) - 1

    def lines(self, last_of_backbone: int) -> list[str]:
        """Return the `backbone` and `head` sections, which part after this layer."""
        return [
            "backbone:",
            *self._rows[: last_of_backbone + 1],
            "head:",
            *self._rows[last_of_backbone + 1 :],
        ]


def _pyramid(strides: tuple[int, ...]) -> list[int]:
    """Return the strides of the stages of a YOLO backbone that has maps of these `strides`."""
    stages = [2**level for level in range(2, 9) if 2**level <= max(32, *strides)]
    if [stride for stride in stages if stride in strides] != list(strides):
        raise AnchorkitError(
            f"its strides must be powers of two from 4 to 256, and not {list(strides)}. Change strides."
        )
    return stages
