"""Holds the checks and the formatting that the exporters share.

An error here completes the sentence "Cannot export RECIPE to FRAMEWORK:", so its "it" is the framework.
"""

from collections.abc import Collection
from typing import Any, NamedTuple, TypeVar

import numpy as np

from anchorkit.assign.iou import IoUAssigner
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.generators import AnchorGenerator, ShapeAnchors
from anchorkit.recipes.recipe import Recipe

Generator = TypeVar("Generator")


class Export(NamedTuple):
    """Holds an exported config.

    Attributes:
        generator: the anchors that the framework will make of `text`.
        notes: warnings for the user.
    """

    text: str
    generator: AnchorGenerator
    notes: tuple[str, ...] = ()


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
        raise AnchorkitError(f"it has no equivalent of {type(recipe.generator).__name__}. {instead}")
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
    """Return the recipe's assigner, provided that it matches by IoU with one of these promotions."""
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
    """Refuse a recipe that drops the anchors at the image's border, for a target that never does."""
    if recipe.border is not None:
        raise AnchorkitError("it never drops the anchors that cross the border. Set border=None.")


def other_rule(recipe: Recipe, target: str) -> tuple[str]:
    """Return the warning for YOLO anchors that move to a framework with another assignment."""
    return (
        f"{target} takes these anchors, but assigns boxes by its own rule and not by this recipe's "
        f"{type(recipe.assigner).__name__}, so an audit of this recipe does not hold there.",
    )
