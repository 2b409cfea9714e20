"""Reads darknet's cfg as a recipe. Each default here is the one that darknet uses for an absent key."""

import dataclasses
import math
from collections import Counter
from typing import Any

from anchorkit.assign.yolo import MaskedShapeAssigner
from anchorkit.detect.suppression import NMS
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.coders import CellCoder, CentreScale
from anchorkit.geometry.generators import ShapeAnchors
from anchorkit.geometry.grid import Size
from anchorkit.geometry.resize import Letterbox, Side, Stretch
from anchorkit.interop.configs.darknet.cfg import CfgLayer, output_sizes
from anchorkit.interop.configs.section import Section
from anchorkit.losses.regression import DarknetBoxLoss, IoULoss
from anchorkit.losses.yolo import DarknetLoss
from anchorkit.part import Count, Fraction, NonNegative, Positive
from anchorkit.recipes.presets import preset
from anchorkit.recipes.recipe import Recipe

_ORIGINAL_KEYS = {
    *("mask", "anchors", "num", "classes", "ignore_thresh", "truth_thresh", "jitter", "random", "max", "map"),
    "stride",  # This one is ours, for a file with no other layers.
}
# Any of these marks a cfg for AlexeyAB's fork, whose rules are YOLOv4's.
_FORK_KEYS = {
    *("scale_x_y", "new_coords", "iou_thresh", "iou_thresh_kind", "iou_loss", "nms_kind", "beta_nms"),
    *("iou_normalizer", "obj_normalizer", "cls_normalizer", "delta_normalizer", "max_delta", "resize"),
    *("label_smooth_eps", "objectness_smooth", "focal_loss", "counters_per_class", "show_details"),
}

_Shapes = tuple[tuple[float, float], ...]


def read_darknet(config: Section) -> Recipe:
    """Return the recipe of a parsed cfg, whose layers are under the key "sections"."""
    layers = [
        CfgLayer(kind, dataclasses.replace(options, notes=config.notes))
        for kind, options in config.values["sections"]
    ]
    if not layers or layers[0].kind not in ("net", "network"):
        raise AnchorkitError("does not start with [net]. Add it, with the input's width and height.")
    net = layers[0].options
    layers = layers[1:]
    for kind, options in layers:
        if kind in ("region", "gaussian_yolo", "detection"):
            raise AnchorkitError(f"{options.prefix}anchorkit reads only [yolo] heads, and not this layer.")
    heads = [options for kind, options in layers if kind == "yolo"]
    if not heads:
        raise AnchorkitError("has no [yolo] layer, so it has no anchors. Give a detector's cfg.")
    for head in heads:
        head.allow_only(_ORIGINAL_KEYS | _FORK_KEYS)
        head.require("iou_thresh_kind", "iou")
        if head.get("truth_thresh", float, 1) < 1:
            head.require("truth_thresh", 1)

    size = net.get("height", Side), net.get("width", Side)
    shapes, unmasked = _shapes(heads)
    strides = _strides(layers, size) if len(heads) < len(layers) else _stated_strides(heads, shapes)
    if len(set(strides)) < len(strides):
        raise AnchorkitError(f"the [yolo] layers have the strides {strides}. Give each its own.")
    order = sorted(range(len(heads)), key=strides.__getitem__)
    generator = ShapeAnchors(tuple(shapes[level] for level in order), tuple(sorted(strides)))
    recipe = preset(
        "yolov3",
        resize=Letterbox(size),
        generator=generator,
        num_classes=_shared(heads, "classes", Count, 20),
        ignore_iou=_shared(heads, "ignore_thresh", Fraction, 0.5),
    )
    if any(head.values.keys() & _FORK_KEYS for head in heads) or net.values.keys() & {"letter_box", "mosaic"}:
        resize = Letterbox(size) if net.get("letter_box", bool, False) else Stretch(size)
        recipe = recipe.replace(resize=resize, **_fork_settings([heads[level] for level in order]))
    elif len(heads) < len(layers):
        config.notes.append(
            "The cfg could be for either darknet. The recipe follows pjreddie's, which letterboxes images. "
            "For AlexeyAB's, which stretches them, add letter_box=0 to [net]."
        )
    if unmasked is None:
        return recipe
    return recipe.replace(assigner=MaskedShapeAssigner(**vars(recipe.assigner), unmasked=unmasked))


def _shared(heads: list[Section], key: str, kind: Any, default: Any) -> Any:
    """Return a setting on which all [yolo] layers must agree."""
    values = [head.get(key, kind, default) for head in heads]
    for head, value in zip(heads, values, strict=True):
        if value != values[0]:
            raise head.refusal(
                key, "Another [yolo] layer differs, and a recipe has one value. Make them equal."
            )
    return values[0]


def _shapes(heads: list[Section]) -> tuple[list[_Shapes], _Shapes | None]:
    """Return each layer's shapes, and the shapes in no mask. The latter is None if each is in one mask."""
    sides = heads[0].get("anchors", list[Positive])
    _shared(heads, "anchors", list[Positive], None)
    pairs = list(zip(sides[::2], sides[1::2], strict=False))
    masks = []
    for head in heads:
        if 2 * head.get("num", Count, 1) != len(sides):
            raise head.refusal(
                "num", f"anchors has {len(sides)} numbers. Give num pairs of width and height."
            )
        masks.append(head.get("mask", list[int], range(len(pairs))))
        if not all(0 <= index < len(pairs) for index in masks[-1]):
            raise head.refusal("mask", f"Anchors count from 0 to {len(pairs) - 1}. Correct it.")

    # Each layer finds a box's best anchor among all of them, and trains on it only if the mask has that one.
    uses = Counter(index for mask in masks for index in mask)
    unmasked = tuple(pair for index, pair in enumerate(pairs) if not uses[index])
    plain = not unmasked and max(uses.values()) == 1
    return [tuple(pairs[index] for index in mask) for mask in masks], None if plain else unmasked


def _strides(layers: list[CfgLayer], size: Size) -> list[int]:
    strides = []
    for (kind, options), (rows, columns) in zip(layers, output_sizes(layers, size), strict=True):
        if kind == "yolo":
            stride = size[0] // rows
            strides.append(stride)
            if (rows * stride, columns * stride) != size:
                raise AnchorkitError(
                    f"{options.prefix}its {rows} × {columns} cells do not divide the input of {size[0]} × "
                    f"{size[1]} evenly. Make width and height multiples of the largest stride."
                )
            options.require("stride", stride)
    return strides


def _stated_strides(heads: list[Section], shapes: list[Any]) -> list[int]:
    """Return the strides of [yolo] sections that come without their network."""
    if len(heads) > 3 or any("stride" in head for head in heads):
        return [head.get("stride", Count) for head in heads]
    by_area = sorted(range(len(heads)), key=lambda level: -max(map(math.prod, shapes[level])))
    strides = [32 >> by_area.index(level) for level in range(len(heads))]
    heads[0].notes.append(
        f"The file has no other layers, so the [yolo] layers' strides are taken to be {strides}."
    )
    return strides


def _fork_settings(heads: list[Section]) -> dict[str, Any]:
    """Return the recipe's keywords for the settings that only AlexeyAB's darknet has."""
    first = heads[0]
    for head in heads:
        for key, value in (("objectness_smooth", 0), ("focal_loss", 0), ("delta_normalizer", 1)):
            head.expect(key, value)
        if "counters_per_class" in head:
            head.note("counters_per_class", "The recipe weighs all classes alike.")
    for key in ("iou_loss", "iou_normalizer", "obj_normalizer", "label_smooth_eps", "nms_kind", "beta_nms"):
        if any(head.values.get(key) != first.values.get(key) for head in heads):
            first.note(key, "Other [yolo] layers differ, and the recipe takes this one's for all.")

    extra_iou = _shared(heads, "iou_thresh", Fraction, 1)
    scales = tuple(head.get("scale_x_y", CentreScale, 1) for head in heads)
    loss: Any = first.choice("iou_loss", ("mse", "iou", "giou", "diou", "ciou"), "mse")
    exponents = {"default": None, "greedynms": 0.6, "diounms": first.get("beta_nms", Positive, 0.6)}
    return {
        "extra_shape_iou": extra_iou if extra_iou < 1 else None,
        "share_anchors": True,
        "ignore_class_score": 0.25,
        "coder": CellCoder(
            scales if len(set(scales)) > 1 else scales[0],
            "squared" if _shared(heads, "new_coords", bool, False) else "exponential",
        ),
        "box_loss": DarknetBoxLoss() if loss == "mse" else IoULoss(loss),
        "criterion": DarknetLoss(
            box_weight=first.get("iou_normalizer", NonNegative, 0.75),
            objectness_weight=first.get("obj_normalizer", NonNegative, 1),
            favour_small_boxes=loss == "mse",
            label_smoothing=first.get("label_smooth_eps", Fraction, 0),
        ),
        "score_threshold": 0.25,
        "nms": NMS(0.45, exponents[first.choice("nms_kind", exponents, "default")]),
    }
