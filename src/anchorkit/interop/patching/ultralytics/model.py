"""The patch for Ultralytics' detection, OBB, segmentation and pose models, YOLOv8 to YOLO26."""

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import BaseModel, DetectionModel, RTDETRDetectionModel
from ultralytics.utils import LOGGER, RANK
from ultralytics.utils import loss as stock_losses

from anchorkit.errors import AnchorkitError
from anchorkit.interop.configs.ultralytics.network import network_name
from anchorkit.interop.configs.ultralytics.read import angle_coding
from anchorkit.interop.patching import verify
from anchorkit.interop.patching.stock import written_in
from anchorkit.interop.patching.swap import (
    Network,
    Patch,
    PatchOptions,
    Portable,
    account_for,
    exporting,
    leave_to_framework,
    options_for,
    outside_graphs,
    shadowed,
    unpatched_class,
)
from anchorkit.interop.patching.ultralytics.assigner import AssignerStandIn
from anchorkit.interop.patching.ultralytics.candidates import StepOptions, class_numbers
from anchorkit.interop.patching.ultralytics.loss import FusedLoss
from anchorkit.interop.patching.ultralytics.plan import Plan, Share, plan_for
from anchorkit.interop.patching.ultralytics.reading import head_criteria, head_predictions, read_recipe
from anchorkit.interop.patching.ultralytics.stock_code import replaced_code
from anchorkit.predictions import Predictions
from anchorkit.recipes.one_to_one import OneToOne
from anchorkit.recipes.presets import preset
from anchorkit.recipes.recipe import Recipe

_NO_ASSIGNER = Plan(Share.NOTHING, "Its criterion has no assigner.")
_RT_DETR_REFUSAL = (
    "It is an RT-DETR, which matches queries to boxes by the Hungarian algorithm and has no anchors, so "
    "anchorkit has nothing to speed up or count."
)


@dataclass
class _TrainingState:
    steered_stride: int | None = None
    announced: Plan | None = None


_states: weakref.WeakKeyDictionary[Any, _TrainingState] = weakref.WeakKeyDictionary()


class ModelPatch(Portable, Patch, DetectionModel):
    """The model keeps its own criterion. At every call, our kernels stand in for the parts that are stock."""

    stock_class = DetectionModel

    @staticmethod
    def check(module: Any) -> None:
        if isinstance(module, RTDETRDetectionModel) or "RTDETR" in type(module.model[-1]).__name__:
            raise AnchorkitError(_RT_DETR_REFUSAL)
        if "loss" in vars(module):
            raise AnchorkitError(
                "Its loss method has been replaced on the instance, where it would hide anchorkit's. "
                "Override loss in a subclass instead."
            )
        criterion = _criterion_of(module)
        if not head_criteria(criterion):
            raise AnchorkitError(f"Its criterion is a {type(criterion).__name__}, which has no assigner.")

    @staticmethod
    def check_options(module: Any, options: PatchOptions, owner: Any) -> None:
        if not options.ignore:
            return
        for head in head_criteria(_criterion_of(module)).values():
            if isinstance(head, stock_losses.v8SegmentationLoss | stock_losses.v8PoseLoss):
                raise AnchorkitError("ignore= works for detection, and this model trains masks or keypoints.")
        # A model that is held by another object, or has only numbers for names, may get its names later.
        names = ModelPatch.class_names(module)
        if owner is None and not all(name.isdecimal() for name in names):
            class_numbers(options.ignore, names)

    @classmethod
    def summary(cls, module: Any) -> str:
        plan = _state_of(module).announced = current_plan(module)
        return str(plan)

    @staticmethod
    def describe(module: Any, owner: Any) -> Recipe:
        criterion = _criterion_of(module)
        heads = head_criteria(criterion).values()
        for head in heads:
            plan = plan_for(head)
            if plan.share is Share.NOTHING:
                raise AnchorkitError(plan.reason)
        first, *others = map(read_recipe, heads)
        size = getattr(owner, "overrides", {}).get("imgsz") or _arguments_of(module).imgsz
        size = size if isinstance(size, int) else (size[0], size[-1])
        first = first.replace(name=network_name(module.yaml), image_size=size)
        if first.oriented:
            first = first.replace(angle=angle_coding(type(module.model[-1]).__name__))
        if not others:
            return first
        # YOLO26 shifts the loss from one head to the other as it trains, and YOLOv10 does not.
        schedule = {} if hasattr(criterion, "update") else {"first_share": 0.5, "last_share": 0.5}
        one_to_one = OneToOne(others[0].assigner, **schedule)
        return first.replace(one_to_one=one_to_one, selector=preset("yolo26").selector, nms=None)

    @staticmethod
    def class_names(module: Any) -> tuple[str, ...]:
        names = getattr(module, "names", ())
        return tuple(map(str, names.values() if isinstance(names, dict) else names))

    @staticmethod
    def network(module: Any, owner: Any) -> Network:
        def run(images: Tensor) -> Predictions:
            if module.yaml.get("channels", 3) == 1:
                images = images.mean(dim=1, keepdim=True)
            return head_predictions(module(images), module.model[-1])

        return run

    def loss(self, batch: dict[str, Any], preds: Any = None) -> Any:
        if exporting():
            return super().loss(batch, preds)
        if not _has_stock_loss_method(self):
            return _run_own_loss_method(self, super().loss, batch, preds)
        if getattr(self, "criterion", None) is None:
            self.criterion = self.init_criterion()
        if preds is None:
            preds = self.forward(batch["img"])
        return _run_criterion(self, preds, batch)


def steer(model: Any, stride: int | None) -> None:
    """Steer a patched model's small boxes to the level of this stride while it trains. None stops that."""
    _state_of(model).steered_stride = stride


def current_plan(model: Any) -> Plan:
    """Return how much of a model's loss our kernels would run now. Of two heads, the lesser counts."""
    return _least(_plans(model, _criterion_of(model), next(model.parameters()).device))


@outside_graphs
def _run_criterion(model: Any, preds: Any, batch: dict[str, Any]) -> Any:
    criterion = model.criterion
    plans, options = _begin_step(model, criterion)
    if settings := plans.get("", _NO_ASSIGNER).settings:  # The usual case needs nothing swapped.
        return FusedLoss(criterion, settings, options)(preds, batch)
    with _accelerated(criterion, plans, options):
        return criterion(preds, batch)


@outside_graphs
def _run_own_loss_method(model: Any, loss: Any, batch: dict[str, Any], preds: Any) -> Any:
    """Run a `loss` method that is not the stock one. It may make its criterion on the way."""
    with contextlib.ExitStack() as stack:
        init_criterion = model.init_criterion

        def accelerate(criterion: Any) -> Any:
            stack.enter_context(_accelerated(criterion, *_begin_step(model, criterion)))
            return criterion

        if getattr(model, "criterion", None) is None:
            stack.enter_context(shadowed(model, "init_criterion", lambda: accelerate(init_criterion())))
        else:
            accelerate(model.criterion)
        return loss(batch, preds)


def _begin_step(model: Any, criterion: Any) -> tuple[dict[str, Plan], StepOptions]:
    """Return the plan for each of `head_criteria`, and what this step ignores, steers and counts."""
    state = _state_of(model)
    # Finding a parameter is slow, and Ultralytics' criteria know their device.
    device = getattr(criterion, "device", None)
    plans = _plans(
        model, criterion, device if isinstance(device, torch.device) else next(model.parameters()).device
    )
    ignore = options_for(model).ignore
    ignored = class_numbers(ignore, ModelPatch.class_names(model)) if ignore else ()
    if model.training:
        options = StepOptions(ignored, state.steered_stride, account_for(model), model)
        _announce(state, _least(plans))
    else:
        options = StepOptions(ignored, model=model)
    if not plans and (options.ignored or options.steered_stride is not None):
        raise AnchorkitError(
            f"The model's criterion is a {type(criterion).__name__}, which has no assigner, so regions "
            "cannot be ignored and boxes cannot be steered. Train without ignore= and with steer=False."
        )
    return plans, options


@contextlib.contextmanager
def _accelerated(criterion: Any, plans: dict[str, Plan], options: StepOptions) -> Iterator[None]:
    """Put our stand-ins into a criterion for the length of the block."""
    with contextlib.ExitStack() as stack:
        for name, head in head_criteria(criterion).items():
            share, _, settings = plans[name]
            if settings is None:
                stack.enter_context(AssignerStandIn(head, options, share is Share.ASSIGNMENT).installed())
            else:
                stack.enter_context(shadowed(criterion, name, FusedLoss(head, settings, options)))
            options = replace(options, account=None)  # Only the one-to-many head is counted.
        yield


def _least(plans: dict[str, Plan]) -> Plan:
    return min(plans.values(), key=lambda plan: plan.share, default=_NO_ASSIGNER)


def _plans(model: Any, criterion: Any, device: torch.device) -> dict[str, Plan]:
    """Return the plan for each of `head_criteria`."""
    heads = head_criteria(criterion)
    if leave_to_framework(device):
        return dict.fromkeys(heads, Plan(Share.NOTHING, f"anchorkit has no kernels on {device}."))
    plans = {name: plan_for(head) for name, head in heads.items()}
    # The user's code around a head's criterion may use any part of it, so the criterion must be the real one.
    replaced = None
    if not _has_stock_loss_method(model):
        replaced = f"{unpatched_class(model).__name__}.loss"
    elif heads and "" not in heads:
        replaced = replaced_code(criterion)
    if replaced is None:
        return plans
    limit = Plan(Share.ASSIGNMENT, f"{replaced} is not Ultralytics' usual one.")
    return {name: limit if plan.share is Share.EVERYTHING else plan for name, plan in plans.items()}


@outside_graphs
def _has_stock_loss_method(model: Any) -> bool:
    kind: Any = unpatched_class(model)
    return kind.loss is BaseModel.loss and written_in(kind.loss, "loss") == "ultralytics"


def _announce(state: _TrainingState, plan: Plan) -> None:
    """Log the plan when a change to the criterion has changed how much our kernels run."""
    if (state.announced is None or plan.share != state.announced.share) and RANK <= 0:
        LOGGER.info(f"anchorkit runs {str(plan).rstrip('.')}.")
    state.announced = plan


def _state_of(model: Any) -> _TrainingState:
    if model not in _states:
        _states[model] = _TrainingState()
    return _states[model]


def _arguments_of(model: Any) -> Any:
    """Return a model's training arguments. Outside a trainer they are a dict, or absent."""
    arguments = getattr(model, "args", {})
    if not isinstance(arguments, dict):
        return arguments
    complete = get_cfg()
    vars(complete).update(arguments)
    return complete


def _criterion_of(model: Any) -> Any:
    """Return the model's criterion or, if it has none yet, the one that it would make. It is not kept."""
    if getattr(model, "criterion", None) is not None:
        return model.criterion
    with verify.stock_copy(model) as twin, torch.no_grad():
        twin.args = _arguments_of(twin)
        return verify.theirs(twin.init_criterion)
