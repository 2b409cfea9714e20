"""Stand in for the assigner within a loss that Ultralytics or the user computes.

Everything is read from the arguments that the assigner is called with, so it does not matter what the
criterion did to its predictions and targets beforehand.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anchorkit.assign.assignment import Assignment, checked
from anchorkit.assign.dynamic import TaskAlignedAssigner, match_task_aligned
from anchorkit.assign.windows import Windows
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.grid import AnchorGrid, Size
from anchorkit.interop.patching.swap import leave_to_framework, shadowed
from anchorkit.interop.patching.ultralytics.candidates import StepOptions, assign, own_boxes
from anchorkit.interop.patching.ultralytics.reading import read_assigner, read_candidate_rule, read_strides
from anchorkit.interop.rows import pack_rows
from anchorkit.kernels.types import BACKGROUND, IGNORED, Targets
from anchorkit.recipes.presets import cached_preset

DenseTargets = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]
"""What Ultralytics' assigner returns for each anchor: label, box, class targets, positivity and box index."""


class AssignerInputs(NamedTuple):
    """The arguments of Ultralytics' assigner, for B images, A anchors, C classes and G padded boxes."""

    scores: Tensor  # (B, A, C) probabilities
    predicted: Tensor  # (B, A, 4) xyxy pixels, or (B, A, 5) oriented
    points: Tensor  # (A, 2) pixels
    labels: Tensor  # (B, G, 1)
    boxes: Tensor  # (B, G, 4) or (B, G, 5), likewise
    present: Tensor  # (B, G, 1): 0 for padding

    @property
    def oriented(self) -> bool:
        return self.boxes.shape[2] == 5


class AssignerStandIn:
    """Runs in place of an assigner's `forward` for one call of its criterion.

    Args:
        criterion: one head's criterion.
        options: what to steer, ignore and count.
        use_kernels: whether our kernels assign. Otherwise the criterion's own assigner does.
    """

    def __init__(self, criterion: Any, options: StepOptions, use_kernels: bool) -> None:
        self._criterion = criterion
        self._options = options
        self._use_kernels = use_kernels
        self._ignored_anchors: Tensor | None = None
        self._has_masked_loss = False
        self._has_steered = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Intercept the assigner and, if there are ignore regions, the class loss."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(_intercepted(self._criterion, "assigner", self._assign))
            if self._options.ignored and hasattr(self._criterion, "bce"):
                stack.enter_context(_intercepted(self._criterion, "bce", self._class_loss))
            yield
        if self._options.ignored and not self._has_masked_loss:
            raise AnchorkitError(
                f"ignore= cannot be applied to this {type(self._criterion).__name__}. It must call its "
                "assigner as Ultralytics does, and then self.bce with reduction='none' on all anchors."
            )
        if self._options.steered_stride is not None and not self._has_steered:
            raise AnchorkitError(
                "Small boxes cannot be steered to the new level, because this model's assigner does not take "
                "the usual arguments or has no select_candidates_in_gts. Train with steer=False."
            )

    def _assign(self, own_forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        count = len(AssignerInputs._fields)
        anchors = None
        if _are_assigner_inputs(arguments[:count]):
            inputs = AssignerInputs(*arguments[:count])
            anchors = _grid_of(inputs.points, read_strides(self._criterion))
        if anchors is None:
            return own_forward(*arguments, **keywords)

        if self._use_kernels and len(arguments) == count and not keywords and inputs.boxes.shape[1]:
            rule = self._rule_for(inputs)
            if rule is not None:
                return self._assign_with_kernels(rule, inputs, anchors)

        def call(present: Tensor) -> Any:
            return own_forward(*inputs._replace(present=present), *arguments[count:], **keywords)

        return self._assign_with_own(call, inputs, anchors)

    def _rule_for(self, inputs: AssignerInputs) -> TaskAlignedAssigner | None:
        """Return our assigner, or None if the criterion has just changed a setting or a score beyond it."""
        assigner = self._criterion.assigner
        if assigner.num_classes != inputs.scores.shape[2] or inputs.scores.amax() > 1:
            return None
        try:
            rule = read_assigner(assigner)
        except AnchorkitError:
            return None
        return rule if rule.oriented == inputs.oriented else None

    @torch.no_grad()
    def _assign_with_kernels(
        self, rule: TaskAlignedAssigner, inputs: AssignerInputs, anchors: AnchorGrid
    ) -> DenseTargets:
        self._has_steered = True
        logits = inputs.scores.float().logit()[:, :, None]
        predicted = inputs.predicted.float().contiguous()

        def match(targets: Targets, windows: Windows) -> Assignment:
            return match_task_aligned(rule, anchors, targets, windows, [logits], predicted)

        targets = _packed(inputs, anchors, self._options.model)
        assignment = assign(rule, anchors, targets, inputs.scores.shape[2], self._options, match)
        self._note_ignored(assignment, inputs)
        return _dense_targets(assignment, targets, inputs.scores.shape[2])

    def _assign_with_own(
        self, call: Callable[[Tensor], Any], inputs: AssignerInputs, anchors: AnchorGrid
    ) -> Any:
        options, assigner = self._options, self._criterion.assigner
        present = inputs.present
        if options.ignored:
            present = present * ~options.is_region(inputs.labels)
        with self._steering(anchors):
            result = call(present)
        if not (options.ignored or options.account) or not _are_dense_targets(result, inputs):
            return result

        # A box has learnt nothing from an anchor whose target is 0, so that anchor is no positive.
        _, _, class_targets, is_positive, indices = result
        is_positive = is_positive.bool() & (class_targets.amax(dim=2) > 0)
        matched = torch.where(is_positive, indices.long(), BACKGROUND).to(anchors.device)

        def observed(targets: Targets, _: Windows) -> Assignment:
            return checked(Assignment(matched), anchors, targets)

        rule = read_candidate_rule(assigner, inputs.oriented)
        assignment = assign(
            rule,
            anchors,
            _packed(inputs, anchors, self._options.model),
            inputs.scores.shape[2],
            options,
            observed,
        )
        self._note_ignored(assignment, inputs)
        return result

    def _steering(self, anchors: AnchorGrid) -> contextlib.AbstractContextManager[None]:
        """Steer the criterion's own assigner, by narrowing the candidates that it selects."""
        assigner = self._criterion.assigner
        index = self._options.steered_level(anchors)
        if index is None or not hasattr(assigner, "select_candidates_in_gts"):
            return contextlib.nullcontext()
        self._has_steered = True
        level = anchors.levels[index]
        select = assigner.select_candidates_in_gts

        def select_steered(points: Tensor, boxes: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
            candidates = select(points, boxes, *arguments, **keywords)  # (B, G, A)
            steered = self._options.is_small(boxes) & candidates[..., level.start : level.stop].bool().any(
                dim=2
            )
            candidates[..., : level.start].masked_fill_(steered[..., None], 0)
            candidates[..., level.stop :].masked_fill_(steered[..., None], 0)
            return candidates

        return shadowed(assigner, "select_candidates_in_gts", select_steered)

    def _note_ignored(self, assignment: Assignment, inputs: AssignerInputs) -> None:
        if self._options.ignored:
            self._ignored_anchors = (assignment.matched == IGNORED).to(inputs.scores.device)

    def _class_loss(self, own_forward: Callable[..., Tensor], *arguments: Any, **keywords: Any) -> Tensor:
        losses = own_forward(*arguments, **keywords)
        ignored = self._ignored_anchors
        if ignored is None or losses.shape[:-1] != ignored.shape:
            return losses
        self._has_masked_loss = True
        return losses.masked_fill(ignored[..., None], 0)


def _intercepted(
    criterion: Any, name: str, handler: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Send calls of one of a criterion's parts to `handler`, which gets the part's own function first."""
    part = getattr(criterion, name)
    # A module stays where it is, so that its hooks run and the criterion can read and set its attributes.
    owner, attribute = (part, "forward") if isinstance(part, nn.Module) else (criterion, name)
    own = getattr(owner, attribute)
    return shadowed(owner, attribute, lambda *arguments, **keywords: handler(own, *arguments, **keywords))


def _are_assigner_inputs(arguments: tuple[Any, ...]) -> bool:
    if len(arguments) != len(AssignerInputs._fields) or not all(isinstance(a, Tensor) for a in arguments):
        return False
    scores, predicted, points, labels, boxes, present = arguments
    if scores.ndim != 3 or boxes.ndim != 3:
        return False
    return (
        predicted.shape == (*scores.shape[:2], boxes.shape[2])
        and points.shape == (scores.shape[1], 2)
        and boxes.shape[::2] in ((len(scores), 4), (len(scores), 5))
        and labels.shape == present.shape == (*boxes.shape[:2], 1)
    )


def _are_dense_targets(result: Any, inputs: AssignerInputs) -> bool:
    if not isinstance(result, tuple | list) or len(result) != 5:
        return False
    shapes = [getattr(value, "shape", None) for value in result[2:]]
    return shapes == [inputs.scores.shape, inputs.scores.shape[:2], inputs.scores.shape[:2]]


def _grid_of(points: Tensor, strides: tuple[int, ...]) -> AnchorGrid | None:
    """Return the grid whose cell centres are these (A, 2) points, or None if they are no such centres.

    The grid is on the CPU where the points' device has no kernels. The CPU waits for the device here, as it
    does several times in Ultralytics' loss.
    """
    on_cpu = points.detach().float().cpu()
    sizes: list[Size] = []
    stop = len(on_cpu)
    for stride in reversed(strides):
        if stop <= 0:
            return None
        # A level's last point is the centre of its last column and row.
        columns, rows = (on_cpu[stop - 1] / stride + 0.5).round().int().tolist()
        sizes.insert(0, (rows, columns))
        stop -= rows * columns
    if stop or min(map(min, sizes)) < 1:
        return None
    recipe = cached_preset("yolov8", strides=strides)
    cells = recipe.anchors(grid_sizes=sizes).boxes
    centres = (cells[:, :2] + cells[:, 2:]) / 2
    if not torch.equal(centres.to(points.dtype).float(), on_cpu):
        return None
    return recipe.anchors(
        grid_sizes=sizes, device="cpu" if leave_to_framework(points.device) else points.device
    )


def _packed(inputs: AssignerInputs, anchors: AnchorGrid, model: object) -> Targets:
    """Pack the padded boxes. Padding stays, with no area, so that each box keeps its index in its image."""
    batch_size, padded = inputs.boxes.shape[:2]
    images = torch.arange(batch_size, device=anchors.device).repeat_interleave(padded)
    boxes = inputs.boxes.masked_fill(inputs.present == 0, 0).flatten(0, 1).to(anchors.device)
    labels = inputs.labels.flatten().to(anchors.device)
    return pack_rows(
        images, labels, boxes, batch_size, anchors.image_size, inputs.scores.shape[2], owner=model
    )


def _dense_targets(assignment: Assignment, targets: Targets, num_classes: int) -> DenseTargets:
    matched, quality = assignment.matched, assignment.quality
    assert quality is not None
    indices = matched.clamp(min=0).long()
    packed = indices + targets.offsets[:-1, None]
    labels = targets.labels[packed]
    class_targets = quality.new_zeros(*quality.shape, num_classes)
    class_targets.scatter_(2, labels[..., None], quality[..., None])
    return labels, own_boxes(targets)[packed], class_targets, matched >= 0, indices
