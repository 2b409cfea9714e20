"""Decide, at every call, how much of a criterion our kernels may run without changing its result.

A part is replaced only if its code is Ultralytics' own, our kernels can take its settings, and both give the
same numbers on a small scene. The last test catches edits to Ultralytics' source, and new releases.
"""

import copy
import enum
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from ultralytics.utils import loss as stock_losses
from ultralytics.utils import tal

from anchorkit.errors import AnchorkitError
from anchorkit.geometry.boxes import convert_boxes
from anchorkit.geometry.points import LEAST_ANGLE
from anchorkit.interop.patching import verify
from anchorkit.interop.patching.stock import has_hooks
from anchorkit.interop.patching.ultralytics.assigner import AssignerInputs, AssignerStandIn
from anchorkit.interop.patching.ultralytics.candidates import StepOptions
from anchorkit.interop.patching.ultralytics.loss import FusedLoss, LossSettings
from anchorkit.interop.patching.ultralytics.reading import (
    is_oriented,
    read_assigner,
    read_gains,
    read_recipe,
    read_strides,
    tensor_values,
)
from anchorkit.interop.patching.ultralytics.stock_code import Snapshot, replaced_code
from anchorkit.recipes.presets import cached_preset

# Our kernels read these at every call, or Ultralytics uses them as scratch space.
_NEEDS_NO_COMPARISON = {"topk", "alpha", "beta", "bs", "n_max_boxes", "training", "_oom_warned"}
_FOLLOWED_ASSIGNERS = tal.TaskAlignedAssigner, tal.RotatedTaskAlignedAssigner
_TERMS = "box loss", "class loss", "distance loss", "angle loss"
_MOST_VERDICTS = 256

_verdicts: dict[tuple[Any, ...], str | None] = {}


class Share(enum.IntEnum):
    """How much of one head's criterion runs on our kernels."""

    NOTHING = 0
    ASSIGNMENT = 1
    EVERYTHING = 2


class Plan(NamedTuple):
    """How much of one head's criterion runs on our kernels, and a sentence on why it is not more.

    Attributes:
        settings: what `FusedLoss` needs, if it can run everything.
    """

    share: Share
    reason: str = ""
    settings: LossSettings | None = None

    def __str__(self) -> str:
        if self.settings is not None:
            last_terms = "box, distance and angle" if self.settings.rule.oriented else "box and distance"
            return f"assignment and the class, {last_terms} losses"
        if self.share is Share.ASSIGNMENT:
            return f"assignment. The model keeps its own loss terms. {self.reason}"
        return f"the account only. The model keeps its own assigner and loss terms. {self.reason}"


# Only these plans are kept. Where Ultralytics' loss runs, the time that planning takes does not show.
_wholly_ours: weakref.WeakKeyDictionary[Any, tuple[Snapshot, Plan]] = weakref.WeakKeyDictionary()


def plan_for(criterion: Any) -> Plan:
    """Return the plan for one head's criterion, as it is now."""
    if isinstance(criterion, stock_losses.v8DetectionLoss) and criterion in _wholly_ours:
        snapshot, plan = _wholly_ours[criterion]
        if snapshot.matches(*_watched(criterion)):
            return plan
        del _wholly_ours[criterion]
    if reason := _why_own_assigner(criterion) or _difference(_compare_assigners, criterion):
        return Plan(Share.NOTHING, reason)
    if reason := _why_own_terms(criterion) or _difference(_compare_losses, criterion):
        return Plan(Share.ASSIGNMENT, reason)
    plan = Plan(Share.EVERYTHING, settings=LossSettings.of(criterion))
    _wholly_ours[criterion] = Snapshot(*_watched(criterion)), plan
    return plan


def _watched(criterion: Any) -> tuple[list[Any], Iterable[Any]]:
    return _parts(criterion), read_gains(criterion).values()


def _why_own_assigner(criterion: Any) -> str | None:
    assigner = criterion.assigner
    if not isinstance(assigner, tal.TaskAlignedAssigner):
        return f"Its assigner is a {type(assigner).__name__}."
    if replaced := replaced_code(assigner):
        return f"{replaced} is not Ultralytics' own."
    if type(assigner).__module__ == tal.__name__ and type(assigner) not in _FOLLOWED_ASSIGNERS:
        return f"{type(assigner).__name__} looks at more than boxes and classes."
    try:
        read_assigner(assigner)
    except AnchorkitError as error:
        return str(error)
    return None


def _why_own_terms(criterion: Any) -> str | None:
    if not isinstance(criterion, stock_losses.v8DetectionLoss):
        return f"Its criterion is a {type(criterion).__name__}."
    if isinstance(criterion, stock_losses.v8SegmentationLoss | stock_losses.v8PoseLoss):
        return "It also trains masks or keypoints."
    if getattr(criterion, "class_weights", None) is not None:
        return "It has class weights."
    bce, box_loss = criterion.bce, criterion.bbox_loss
    if not isinstance(bce, nn.BCEWithLogitsLoss):
        return f"Its bce is a {type(bce).__name__}."
    if bce.weight is not None or bce.pos_weight is not None or bce.reduction != "none":
        return "Its bce has weights or a reduction."
    if not isinstance(box_loss, stock_losses.BboxLoss):
        return f"Its bbox_loss is a {type(box_loss).__name__}."
    if not isinstance(box_loss.dfl_loss, stock_losses.DFLoss | None):
        return f"Its dfl_loss is a {type(box_loss.dfl_loss).__name__}."
    for part in _parts(criterion):
        is_module = isinstance(part, nn.Module) and part is not box_loss.dfl_loss  # DFLoss calls no hooks.
        if is_module and has_hooks(part):
            return f"Its {type(part).__name__} has a hook."
        if part is not criterion.assigner and (replaced := replaced_code(part)):
            return f"{replaced} is not Ultralytics' own."
    gains = read_gains(criterion).values()
    if not all(isinstance(gain, int | float) and 0 <= gain < torch.inf for gain in gains):
        return "Its gains are not all plain numbers from 0 up."
    return None


def _parts(criterion: Any) -> list[Any]:
    box_loss = criterion.bbox_loss
    parts = [criterion, criterion.assigner, criterion.bce, box_loss, getattr(box_loss, "dfl_loss", None)]
    return [part for part in parts if part is not None]


def _difference(compare: Callable[[Any], None], criterion: Any) -> str | None:
    """Say how a criterion and our kernels differ. They are compared again only when a setting has changed."""
    parts = _parts(criterion) if compare is _compare_losses else [criterion.assigner]
    key = compare, read_strides(criterion), *map(_settings, parts)
    if key not in _verdicts:
        if len(_verdicts) >= _MOST_VERDICTS:
            _verdicts.clear()
        try:
            with verify.isolated():
                compare(criterion)
            _verdicts[key] = None
        except AnchorkitError as error:
            _verdicts[key] = str(error)
    return _verdicts[key]


def _settings(part: Any) -> tuple[Any, ...]:
    """Return a part's class and plain attributes, as a key."""
    settings: list[Any] = [type(part)]
    for name, value in vars(part).items():
        if name in _NEEDS_NO_COMPARISON:
            continue
        if isinstance(value, int | float | str | None):
            settings.append((name, value))
        elif isinstance(value, list):
            settings.append((name, repr(value)))
        elif isinstance(value, Tensor):
            settings.append((name, tensor_values(value), value.requires_grad))
    return tuple(settings)


def _copy_without_hooks(assigner: Any) -> Any:
    twin = copy.copy(assigner)
    vars(twin).update({name: value for name, value in vars(nn.Module()).items() if "hook" in name})
    return twin


def _compare_assigners(criterion: Any) -> None:
    """Raise an error unless both assigners give the same targets on a small scene."""
    twin = copy.copy(criterion)
    twin.assigner = _copy_without_hooks(criterion.assigner)
    num_classes = twin.assigner.num_classes
    scene = verify.scene(num_classes)
    cells = cached_preset("yolov8", strides=read_strides(criterion)).anchors(verify.SIZE).take()
    points = (cells.boxes[:, :2] + cells.boxes[:, 2:]) / 2
    shape = scene.batch_size, len(points)
    reach = (0.5 + 2.5 * torch.rand(*shape, 4)) * cells.strides.repeat(1, 2)
    predicted = torch.cat([points - reach[..., :2], points + reach[..., 2:]], dim=2)
    boxes = scene.boxes
    if is_oriented(criterion):
        predicted, boxes = _turned(predicted), _turned(boxes)
    rows = torch.cat([scene.labels[:, None], boxes, torch.ones(len(boxes), 1)], dim=1)
    by_image = [rows[scene.images == image] for image in range(scene.batch_size)]
    padded = nn.utils.rnn.pad_sequence(by_image, batch_first=True)
    scores = (torch.randn(*shape, num_classes) - 1).sigmoid()
    inputs = AssignerInputs(scores, predicted, points, *padded.split([1, boxes.shape[1], 1], dim=2))

    def run() -> dict[str, Tensor]:
        _, boxes, class_targets, _, indices = twin.assigner(*map(torch.clone, inputs))
        weights = class_targets.sum(dim=2)
        return {
            "class target": class_targets,
            "box target": boxes * weights[..., None],
            "matched box": indices * weights,
        }

    expected = verify.theirs(run)
    with AssignerStandIn(twin, StepOptions(), use_kernels=True).installed():
        verify.require_same(run(), expected)


def _compare_losses(criterion: Any) -> None:
    """Raise an error unless both losses give the same terms and gradients on a small scene."""
    twin = copy.copy(criterion)
    twin.assigner = copy.copy(criterion.assigner)
    twin.bbox_loss = copy.deepcopy(criterion.bbox_loss).cpu()
    twin.device = torch.device("cpu")
    for name, value in vars(criterion).items():
        if isinstance(value, Tensor):
            if value.requires_grad:
                raise AnchorkitError(f"Its {name} is trained.")
            setattr(twin, name, value.to("cpu", torch.float32, copy=True))
    # A gain of 0 would hide its term.
    twin.hyp = copy.copy(criterion.hyp)
    twin.hyp.box, twin.hyp.cls, twin.hyp.dfl, twin.hyp.angle = 7.5, 0.5, 1.5, 1.0

    scene = verify.scene(twin.nc)
    preds, leaves = _made_up_outputs(twin, scene.batch_size)
    boxes = convert_boxes(scene.boxes, "xyxy", "cxcywh")
    if is_oriented(criterion):
        boxes = _turned(scene.boxes)
        boxes[0, 3] = 1.75  # Ultralytics drops a box that is this thin, unless its source was edited.
    boxes[:, :4] /= torch.tensor(verify.SIZE[::-1] * 2)
    batch = {
        "img": torch.zeros(scene.batch_size, 3, *verify.SIZE),
        "batch_idx": scene.images.float(),
        "cls": scene.labels[:, None].float(),
        "bboxes": boxes,
    }

    def run(loss: Any) -> dict[str, Tensor]:
        terms, logged = loss(preds, batch)
        if isinstance(logged, dict):
            logged = torch.stack(list(logged.values()))
        results = dict(zip(_TERMS, terms, strict=False)) if terms.ndim == 1 else {}
        return results | {"loss": terms, "logged loss": logged, "gradient": verify.gradient(terms, leaves)}

    expected = verify.theirs(lambda: run(twin))
    verify.require_same(run(FusedLoss(twin, LossSettings.of(twin), StepOptions())), expected)


def _made_up_outputs(criterion: Any, batch_size: int) -> tuple[Any, list[Tensor]]:
    """Return a head's outputs in this release's form, with boxes a few strides wide, and their leaves."""
    recipe = read_recipe(criterion)
    bins = criterion.reg_max
    typical = torch.full((1,), 1.5) if bins == 1 else -0.5 * torch.arange(bins)
    maps = []
    for level in recipe.anchors(verify.SIZE).levels:
        deltas = 0.5 * torch.randn(batch_size, 4 * bins, *level.grid_size) + typical.repeat(4)[:, None, None]
        logits = torch.randn(batch_size, criterion.nc, *level.grid_size) - 1
        maps.append(torch.cat([deltas, logits], dim=1).requires_grad_())
    outputs: Any = maps
    if hasattr(criterion, "parse_output"):  # since 8.4
        joined = torch.cat([level.flatten(2) for level in maps], dim=2)
        outputs = {"boxes": joined[:, : 4 * bins], "scores": joined[:, 4 * bins :], "feats": maps}
    if not recipe.oriented:
        return outputs, maps
    angles = _angles(batch_size, 1, len(recipe.anchors(verify.SIZE))).requires_grad_()
    outputs = (maps, angles) if outputs is maps else outputs | {"angle": angles}
    return outputs, [*maps, angles]


def _turned(boxes: Tensor) -> Tensor:
    """Return (..., 4) xyxy boxes as (..., 5) oriented ones, each turned at random.

    They are flattened a little. ProbIoU cannot tell two equal squares apart, so rounding would choose.
    """
    upright = convert_boxes(boxes, "xyxy", "cxcywh") * torch.tensor([1, 1, 1, 0.75])
    return torch.cat([upright, _angles(*boxes.shape[:-1], 1)], dim=-1)


def _angles(*shape: int) -> Tensor:
    return LEAST_ANGLE + torch.pi * torch.rand(shape)
