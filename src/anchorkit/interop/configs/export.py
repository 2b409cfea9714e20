"""Write a recipe's anchors as a framework's config, and measure what the framework will make of them."""

import os
import warnings

import torch

from anchorkit.errors import AnchorkitError, suggest
from anchorkit.geometry.grid import Level
from anchorkit.interop.configs.darknet import convert as darknet
from anchorkit.interop.configs.detectron2 import export as detectron2_export
from anchorkit.interop.configs.load import load_recipe
from anchorkit.interop.configs.mmdet import export as mmdet_export
from anchorkit.interop.configs.torchvision import export as torchvision
from anchorkit.interop.configs.ultralytics import export as ultralytics_export
from anchorkit.interop.configs.yolov5 import export as yolov5_export
from anchorkit.recipes.recipe import Recipe

_WRITERS = {
    "detectron2": detectron2_export.export,
    "torchvision": torchvision.export,
    "mmdet": mmdet_export.export,
    "yolov5": yolov5_export.export,
    "ultralytics": ultralytics_export.export,
    "darknet": darknet.export,
}
_NOISE = 0.005  # pixels; float32 alone moves an edge by less


def export_config(recipe: Recipe | str | os.PathLike[str], to: str) -> str:
    """Return the recipe's anchors and matching thresholds, as text for a framework's own config.

    Warns with the largest difference if the framework will round or move the anchors, and raises an error
    that says what to change if it cannot express them or their assignment.

    Args:
        to: "detectron2", "torchvision", "mmdet", "yolov5", "ultralytics" or "darknet".
    """
    target = to.lower().replace("mmdetection", "mmdet")
    if target not in _WRITERS:
        raise AnchorkitError(f"There is no export to {to!r}. {suggest(to, _WRITERS)}")
    recipe = load_recipe(recipe)
    try:
        if recipe.plus_one:
            raise AnchorkitError("its widths are x2 − x1, with no + 1. Set plus_one=False.")
        text, generator, notes = _WRITERS[target](recipe)
    except AnchorkitError as error:
        raise AnchorkitError(f"Cannot export {recipe.name!r} to {target}: {error}") from None
    for note in (*_differences(recipe, recipe.replace(generator=generator), target), *notes):
        warnings.warn(note, stacklevel=2)

    # The name stays off the first two lines, where Python looks for an encoding. mmengine expands {{...}}
    # even in a comment.
    name = repr(recipe.name).replace("{{", r"{\x7b")
    return (
        f"# Anchors for {target}, written by anchorkit.\n"
        f"# Sizes are in input pixels, after the resize rule below.\n"
        f"# Recipe: {name}\n"
        f"# Resize: {' '.join(repr(recipe.resize).split())}\n{text}"
    )


def export_target(recipe: Recipe) -> str | None:
    """Return the recipe's own framework, if there is an export of its kind of anchors to it."""
    has_points = getattr(recipe.generator, "is_points", False)
    fits = recipe.framework in _WRITERS and has_points == (recipe.framework == "ultralytics")
    return recipe.framework if fits else None


def _differences(ours: Recipe, theirs: Recipe, target: str) -> list[str]:
    anchors = ours.anchors()
    pairs = list(zip(anchors.levels, theirs.anchors().levels, strict=True))
    # The order within a cell is the framework's own, so each anchor is compared with its nearest.
    edge = max(
        float(torch.cdist(a.cell_anchors, b.cell_anchors, p=torch.inf).amin(dim=1).max()) for a, b in pairs
    )
    centre = max(float((_outer_centres(a) - _outer_centres(b)).abs().max()) for a, b in pairs)
    changes = []
    if edge > _NOISE:
        changes.append(f"rounds or caps the anchors differently, which moves an edge by up to {edge:.2f} px")
    if centre > _NOISE:
        height, width = anchors.image_size
        changes.append(f"places the cells differently, by up to {centre:.1f} px at {height} × {width}")
    return [f"{target} {'. It also '.join(changes)}."] if changes else []


def _outer_centres(level: Level) -> torch.Tensor:
    """Return the (2, 2) centres of the level's first and last cell, between which the error is linear."""
    boxes = level.boxes[[0, -1]]
    return (boxes[:, :2] + boxes[:, 2:]) / 2
