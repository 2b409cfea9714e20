"""A recipe's levels as a whole model YAML for Ultralytics, with the input size to train it at."""

from typing import Any, NamedTuple

from anchorkit.errors import AnchorkitError
from anchorkit.geometry.points import AnchorPoints
from anchorkit.interop.configs import writing
from anchorkit.interop.configs.ultralytics import read as ultralytics
from anchorkit.interop.configs.writing import Export, Rows, literal
from anchorkit.recipes.recipe import Recipe

_WIDEST = 1024
_USAGE = """\
# Save this as {family}n-fitted.yaml. The letter after "{family}" picks the model's scale. Then:
#   yolo train model={family}n-fitted.yaml pretrained={family}n.pt imgsz={size} data=YOUR_DATA.yaml"""


class _Family(NamedTuple):
    """What a released model is made of. Its weights load only into layers of the same number and shape."""

    block: str
    stages: dict[int, tuple[int, list[Any]]]  # by stride: the block's repeats and arguments
    top: list[tuple[int, str, list[Any]]]  # the layers after the last stage
    neck_repeats: int
    neck_arguments: list[Any]  # after the width
    last_block: tuple[int, list[Any]]  # the same two, on the coarsest level
    scales: dict[str, tuple[float, float, int]]  # depth, width and the most channels


_V8 = _Family(
    "C2f",
    {4: (3, [128, True]), 8: (6, [256, True]), 16: (6, [512, True]), 32: (3, [_WIDEST, True])},
    [(1, "SPPF", [_WIDEST, 5])],
    3,
    [],
    (3, []),
    {
        "n": (0.33, 0.25, 1024),
        "s": (0.33, 0.5, 1024),
        "m": (0.67, 0.75, 768),
        "l": (1, 1, 512),
        "x": (1, 1.25, 512),
    },
)
_11 = _Family(
    "C3k2",
    {4: (2, [256, False, 0.25]), 8: (2, [512, False, 0.25]), 16: (2, [512, True]), 32: (2, [_WIDEST, True])},
    [(1, "SPPF", [_WIDEST, 5]), (2, "C2PSA", [_WIDEST])],
    2,
    [False],
    (2, [True]),
    {"n": (0.5, 0.25, 1024), "s": (0.5, 0.5, 1024), "m": (0.5, 1, 512), "l": (1, 1, 512), "x": (1, 1.5, 512)},
)
_26 = _11._replace(
    top=[(1, "SPPF", [_WIDEST, 5, 3, True]), _11.top[1]],
    neck_arguments=[True],
    last_block=(1, [True, 0.5, True]),
)
_FAMILIES = {"yolov8": _V8, "yolo11": _11, "yolo26": _26}


def export(recipe: Recipe) -> Export:
    points = writing.generator_of(recipe, AnchorPoints, "Fit the preset yolov8 or yolo26 instead.")
    writing.no_border(recipe)
    bins, two_heads = getattr(recipe.coder, "bins", 16), recipe.one_to_one is not None
    theirs = ultralytics.with_points(list(points.strides), bins, two_heads)
    name = "yolo26" if two_heads else "yolo11" if "yolo11" in recipe.name.lower() else "yolov8"
    family, size = _FAMILIES[name], max(recipe.resize.input_size)
    lines = [
        _USAGE.format(family=name, size=size),
        f"imgsz: {size}  # for anchorkit; Ultralytics takes it from the command",
        f"nc: {recipe.num_classes}",
        f"reg_max: {bins}",
        f"end2end: {two_heads}",
        "scales:",
        *(f"  {letter}: {literal(scale)}" for letter, scale in family.scales.items()),
        *_network(family, points.strides),
    ]
    notes = () if recipe.assigner == theirs.assigner else writing.other_rule(recipe, "ultralytics")
    return Export("\n".join(lines) + "\n", theirs.generator, notes)


def _network(family: _Family, strides: tuple[int, ...]) -> list[str]:
    """Return the lines of a backbone and a path-aggregation neck that give maps of these strides."""
    pyramid, rows = writing.pyramid(strides), Rows()
    if list(strides) != pyramid[pyramid.index(strides[0]) :][: len(strides)]:
        raise AnchorkitError(f"each of its strides is twice the one before, unlike {list(strides)}.")
    width = {stride: min(32 * stride, _WIDEST) for stride in pyramid}
    rows.add("Conv", 64, 3, 2)
    stages = {}
    for stride in pyramid:
        rows.add("Conv", width[stride], 3, 2)
        repeats, arguments = family.stages[min(stride, 32)]
        stages[stride] = rows.add(family.block, *arguments, repeats=repeats)
    for repeats, module, arguments in family.top:
        stages[pyramid[-1]] = top = rows.add(module, *arguments, repeats=repeats)

    def merge(stride: int) -> None:
        rows.add("Concat", 1, sources=[-1, stages[stride]])
        usual = family.neck_repeats, family.neck_arguments
        repeats, arguments = family.last_block if stride == pyramid[-1] else usual
        stages[stride] = rows.add(family.block, width[stride], *arguments, repeats=repeats)

    for stride in reversed(pyramid[pyramid.index(strides[0]) : -1]):
        rows.add("nn.Upsample", None, 2, "nearest")
        merge(stride)
    for stride in strides[1:]:
        rows.add("Conv", width[stride // 2], 3, 2)
        merge(stride)
    rows.add("Detect", "nc", sources=[stages[stride] for stride in strides])
    return rows.lines(top)
