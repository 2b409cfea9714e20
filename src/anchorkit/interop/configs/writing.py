"""What the exporters share."""

from collections.abc import Collection
from typing import Any, NamedTuple, TypeVar

import numpy as np

from anchorkit.assign.iou import IoUAssigner
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.generators import AnchorGenerator, ShapeAnchors
from anchorkit.recipes.recipe import Recipe

Generator = TypeVar("Generator")


class Export(NamedTuple):
    text: str
    generator: AnchorGenerator  # the anchors that the target makes of the text
    notes: tuple[str, ...] = ()  # warnings


class Rows:
    """The layers of a YOLO model YAML."""

    def __init__(self) -> None:
        self._rows: list[str] = []

    def add(self, module: str, *arguments: Any, sources: Any = -1, repeats: int = 1) -> int:
        """Append a layer, and return its number."""
        self._rows.append(f"  - [{sources}, {repeats}, {module}, [{', '.join(map(str, arguments))}]]")
        return len(self._rows) - 1

    def lines(self, last_of_backbone: int) -> list[str]:
        return [
            "backbone:",
            *self._rows[: last_of_backbone + 1],
            "head:",
            *self._rows[last_of_backbone + 1 :],
        ]


def pyramid(strides: tuple[int, ...]) -> list[int]:
    """Return the strides of the stages of a YOLO backbone that has maps of these `strides`."""
    stages = [2**level for level in range(2, 9) if 2**level <= max(32, *strides)]
    if [stride for stride in stages if stride in strides] != list(strides):
        raise AnchorkitError(
            f"its strides are among 4, 8, 16 and so on to 256, unlike {list(strides)}. Change strides."
        )
    return stages


def literal(value: Any) -> str:
    """Return nested numbers as text that Python and YAML both read back exactly."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(literal, value))}]"
    return np.format_float_positional(float(value), trim="-")


def block(rows: Any, indent: int) -> str:
    """Return a list of lists with one row a line, for a statement that is indented by `indent` spaces."""
    margin = " " * indent
    return "[\n" + "".join(f"{margin}    {literal(row)},\n" for row in rows) + f"{margin}]"


def generator_of(recipe: Recipe, kind: type[Generator], instead: str) -> Generator:
    """Return the recipe's generator, provided that it is the kind that the target has."""
    if type(recipe.generator) is not kind:
        raise AnchorkitError(f"it has nothing like {type(recipe.generator).__name__}. {instead}")
    return recipe.generator


def anchors_per_cell(generator: AnchorGenerator) -> int:
    """Return the count of anchors per cell, for a target whose head is the same on all levels."""
    counts = generator.anchors_per_cell
    if len(set(counts)) > 1:
        raise AnchorkitError(
            f"its head needs as many anchors per cell on every level, not {list(counts)}. Make them equal."
        )
    return counts[0]


def iou_assigner(recipe: Recipe, promotions: Collection[str]) -> IoUAssigner:
    """Return the recipe's assigner, provided that it goes by IoU and promotes in one of the given ways."""
    assigner = recipe.assigner
    if type(assigner) is not IoUAssigner:
        raise AnchorkitError(f"it has no {type(assigner).__name__}. Use an IoUAssigner.")
    if assigner.guarantee:
        raise AnchorkitError("it cannot guarantee each box an anchor. Set guarantee=False.")
    if assigner.promotion not in promotions:
        raise AnchorkitError(f"it has no promotion {assigner.promotion!r}. Set promotion='ties'.")
    return assigner


def yolo_shapes(recipe: Recipe) -> ShapeAnchors:
    """Return the generator of a YOLO recipe, or refuse any other recipe."""
    if not recipe.has_objectness or type(recipe.generator) is not ShapeAnchors:
        raise AnchorkitError(
            "it takes only YOLO's shapes and assignment. Fit the preset yolov3, yolov4 or yolov5 instead."
        )
    if recipe.generator.offset != 0.5:
        raise AnchorkitError("its anchors lie in the middle of their cells. Set offset=0.5.")
    no_border(recipe)
    return recipe.generator


def no_border(recipe: Recipe) -> None:
    if recipe.border is not None:
        raise AnchorkitError("it never drops the anchors that cross the border. Set border=None.")


def other_rule(recipe: Recipe, target: str) -> tuple[str]:
    """Return the warning for YOLO anchors that move to a framework with another assignment."""
    return (
        f"{target} takes these anchors, but assigns boxes by its own rule and not by this recipe's "
        f"{type(recipe.assigner).__name__}, so an audit of this recipe does not hold there.",
    )
