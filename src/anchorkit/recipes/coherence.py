"""Refuses parts that do not fit together, going by what each part declares."""

import math
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

from anchorkit.assign.assigner import Assigner, rule_of
from anchorkit.assign.targets import Border
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.coders import BoxCoder, CoderTraits
from anchorkit.geometry.generators import AnchorGenerator, GeneratorTraits
from anchorkit.geometry.grid import Size
from anchorkit.geometry.resize import Resize
from anchorkit.part import PartHooks, declared
from anchorkit.predictions import HeadSpec


class _BoxKind(NamedTuple):
    """What an assigner, a box loss or a criterion may declare: `oriented`, or None if it takes both kinds."""

    oriented: bool | None = False


def check_orientation(parts: Iterable[Any], coder: BoxCoder, plus_one: bool) -> None:
    """Refuse a part that is for upright boxes beside a coder of oriented ones, or the other way round."""
    oriented = declared(CoderTraits, coder).oriented
    kind, other = ("oriented", "upright") if oriented else ("upright", "oriented")
    for part in parts:
        if declared(_BoxKind, part).oriented not in (None, oriented):
            raise AnchorkitError(
                f"{type(coder).__name__} gives {kind} boxes, but this {type(part).__name__} is for {other} "
                "ones. Oriented boxes take OrientedCoder, TaskAlignedAssigner(iou_kind='probiou'), "
                "ProbIoULoss and OrientedLoss, or parts of your own with oriented = True."
            )
    if oriented and plus_one:
        raise AnchorkitError("plus_one is for the corners of upright boxes. Set plus_one=False.")


def check_parts(parts: Iterable[Any], generator: AnchorGenerator, coder: BoxCoder) -> None:
    """Let each part refuse the levels or the coder that it is given."""
    for part in parts:
        hooks = declared(PartHooks, part)
        if hooks.check_levels:
            hooks.check_levels(generator.strides)
        if hooks.check_coder:
            hooks.check_coder(coder)


def check_heads(trained: HeadSpec, read: HeadSpec) -> None:
    """Refuse a selector that reads other outputs than the criterion trains."""
    if trained.confidence != read.confidence:
        raise AnchorkitError(
            f"The criterion trains {trained.confidence or 'no objectness'} but the selector reads "
            f"{read.confidence or 'none'}. Objectness goes with ObjectnessGate, and centerness with "
            "CenternessGate. Use both or neither."
        )
    if trained.softmax != read.softmax:
        raise AnchorkitError(
            "The loss and the selector disagree about softmax. SoftmaxLoss goes with TopPerClass or "
            "TopPerLevel(scores='softmax'), and FocalLoss with TopPerLevel(scores='sigmoid')."
        )
    if trained.logits != read.logits:
        raise AnchorkitError(
            f"The criterion trains {trained.logits} logits per anchor but the selector reads {read.logits}."
        )


def check_assigner(
    assigner: Assigner, generator: AnchorGenerator, coder: BoxCoder, head: HeadSpec, border: Border | None
) -> None:
    """Refuse an assigner that does not fit the head, the border rule or the coder."""
    rule = rule_of(assigner)
    name = type(assigner).__name__
    if rule.needs_sigmoid and head.softmax:
        raise AnchorkitError(f"{name} reads each class's sigmoid, but the loss is a softmax. Use FocalLoss.")
    if rule.guarantees and border and not border.before_matching:
        raise AnchorkitError(
            "The border rule could ignore a guaranteed anchor. Use Border(before_matching=True)."
        )

    reach = declared(CoderTraits, coder).centre_reach
    if reach < math.inf and rule.centre_distance == math.inf:
        raise AnchorkitError(
            f"{name} picks anchors in cells far from a box's centre, which {type(coder).__name__} "
            "cannot reach. Use a DeltaCoder with it, or one of YOLO's assigners."
        )
    if reach < math.inf and declared(GeneratorTraits, generator).centre != 0.5:
        raise AnchorkitError(
            f"{type(coder).__name__} needs anchors in the middle of their cells. Set offset=0.5."
        )
    if reach < (rule.centre_distance or 0):
        raise AnchorkitError("Neighbouring cells reach a box only with scale_xy=2. Or set neighbours=False.")


def warn_of_other_size(fitted_size: Size | None, resize: Resize) -> None:
    """Warn if the anchors were fitted to another input size than the rule now gives."""
    size = resize.input_size
    if fitted_size is not None and sorted(fitted_size) != sorted(size):
        warnings.warn(
            "These anchors were fitted to an input of {} × {}, and it is now {} × {}. ".format(
                *fitted_size, *size
            )
            + "The boxes change size with it and the anchors do not, so fit them again at this image size.",
            stacklevel=4,
        )
