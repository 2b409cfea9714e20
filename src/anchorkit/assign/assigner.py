"""Defines the `Assigner` protocol, and what an assigner may declare about itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, Protocol, TypeVar, runtime_checkable

from anchorkit.assign.assignment import Assignment, checked
from anchorkit.assign.windows import Windows
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.coders import BoxCoder
from anchorkit.geometry.grid import AnchorGrid
from anchorkit.kernels.types import Targets
from anchorkit.part import Fraction, Part, Positive, declared
from anchorkit.predictions import Predictions

Method = TypeVar("Method", bound=Callable[..., Any])


@runtime_checkable
class Assigner(Protocol):
    """Matches anchors to boxes. The recipe applies crowd regions and its border rule afterwards.

    It may also declare `AssignerTraits`.
    """

    def assign(
        self, anchors: AnchorGrid, targets: Targets, predictions: Predictions | None, coder: BoxCoder
    ) -> Assignment:
        """Match each anchor to one of its image's `targets.usable` boxes, or to none.

        `predictions` and `coder` are for rules that look at what the network predicts. An audit has no
        network: it passes None, or asks for `candidates` instead.
        """


@dataclass(frozen=True)
class MatchRule(Part):
    """Describes an assigner's matching rule to the audit, the fit and the recipe's checks.

    Attributes:
        test: what a match must pass for its box to count as covered: "iou" on the grid, "shape-iou" with
            centres aligned, YOLOv5's "side-ratio", the anchor's "centre" inside the box, or "none".
        threshold: the lowest IoU, or the side ratio to stay under. With no test, it only names causes.
        reads_predictions: the positives depend on the network, so geometry alone gives only candidates.
        needs_sigmoid: it takes each class logit's sigmoid for a probability.
        shares_anchors: boxes that pick one anchor all keep it.
        fallback_iou: a box with no positive claims its best anchor from this IoU. None if it never does.
        guarantees: every box that overlaps an anchor gets one.
        centre_distance: how far, in strides, a positive may lie from its box's centre. None if not stated.
    """

    test: Literal["iou", "shape-iou", "side-ratio", "centre", "none"] = "none"
    threshold: Positive = 0.5  # what the field commonly takes for a good match
    reads_predictions: bool = False
    needs_sigmoid: bool = False
    shares_anchors: bool = False
    fallback_iou: Fraction | None = None
    guarantees: bool = False
    centre_distance: float | None = None


class AssignerTraits(NamedTuple):
    """What an assigner may declare.

    Attributes:
        rule: what counts as a good match, and whether the assigner reads predictions.
        candidates: returns the anchors that each box may select from. One that reads predictions needs it.
        remedies: changes to its settings that would leave fewer boxes unassigned, for the audit to try.
        for_new_shapes: returns the assigner to use once the anchor shapes have been fitted afresh.
    """

    rule: MatchRule | None = None
    candidates: Callable[[AnchorGrid, Targets], Windows] | None = None
    remedies: Mapping[str, Any] = MappingProxyType({})
    for_new_shapes: Callable[[], Assigner] | None = None


_DEFAULT_RULE = MatchRule()


def rule_of(assigner: Assigner) -> MatchRule:
    """Return the rule that the assigner declares, or else the default one."""
    rule = declared(AssignerTraits, assigner).rule
    return rule if isinstance(rule, MatchRule) else _DEFAULT_RULE


def candidates_of(assigner: Assigner, anchors: AnchorGrid, targets: Targets) -> Windows:
    """Return the candidates of an assigner whose rule reads predictions."""
    candidates = declared(AssignerTraits, assigner).candidates
    windows = candidates(anchors, targets) if candidates else None
    if not isinstance(windows, Windows) or windows.cells.shape != (
        len(targets.boxes),
        len(anchors.tables.layout),
        4,
    ):
        raise AnchorkitError(
            f"{type(assigner).__name__} reads predictions, so it needs a method candidates(anchors, targets) "
            "that returns Windows, such as Windows.of_centres(anchors, targets)."
        )
    return windows.within(anchors)


class _MethodTraits(NamedTuple):
    in_range: bool = False


def in_range(assign: Method) -> Method:
    """Mark an `assign` method whose results the kernels can index by as they are, so that no check is run.

    The mark is on the method, so a subclass that overrides it is checked again.
    """
    assign.in_range = True  # type: ignore[attr-defined]
    return assign


def run_assigner(
    assigner: Assigner,
    anchors: AnchorGrid,
    targets: Targets,
    predictions: Predictions | None,
    coder: BoxCoder,
) -> Assignment:
    """Return the assigner's matches, safe for the kernels; or its candidates, if predictions are missing."""
    if predictions is None and rule_of(assigner).reads_predictions:
        pairs = candidates_of(assigner, anchors, targets).pairs(anchors, targets)
        return Assignment.from_pairs(pairs, anchors, targets, shares_anchors=True)
    assignment = assigner.assign(anchors, targets, predictions, coder)
    if declared(_MethodTraits, assigner.assign).in_range:
        return assignment
    return checked(assignment, anchors, targets)
