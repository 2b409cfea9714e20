"""Ultralytics' detection, segmentation and pose models, YOLOv8 to YOLO26, and their `YOLO` object."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from ultralytics.cfg import get_cfg
from ultralytics.engine.model import Model
from ultralytics.nn.tasks import BaseModel, DetectionModel
from ultralytics.utils.tal import TaskAlignedAssigner

from anchorkit.errors import AnchorkitError
from anchorkit.geometry.boxes import convert_boxes
from anchorkit.interop.patching import verify as trial
from anchorkit.interop.patching.stock import require_framework_code, require_stock
from anchorkit.interop.patching.swap import (
    Network,
    Patch,
    Portable,
    account_for,
    adopt,
    host_class,
    leave_to_host,
    patched_class,
    unpatched,
)
from anchorkit.interop.patching.ultralytics import loss as losses
from anchorkit.interop.patching.ultralytics.trainer import patched_trainer
from anchorkit.predictions import Predictions
from anchorkit.recipes.one_to_one import OneToOne
from anchorkit.recipes.presets import preset
from anchorkit.recipes.recipe import Recipe

_TERMS = "box loss", "class loss", "distance loss"


class ModelPatch(Portable, Patch, DetectionModel):
    host = DetectionModel
    replaces = "assignment and, for plain detection, the class, box and distance losses"

    @staticmethod
    def check(module: Any) -> None:
        with trial.stock_copy(module) as model:
            criterion = _criterion(model)
            for head in losses.criteria_of(criterion):
                if not hasattr(head, "assigner"):
                    raise AnchorkitError(
                        f"Its loss is {type(head).__name__}, which has no task-aligned assigner."
                    )
                _require_plain_assigner(head.assigner)
            _compare(model, criterion)
            # What agrees on one scene may still differ on another.
            require_stock(model, BaseModel, "loss")
            heads = losses.criteria_of(criterion)
            for part in (
                criterion,
                *heads,
                *(head.assigner for head in heads),
                *(head.bbox_loss for head in heads),
            ):
                require_framework_code(part, "ultralytics")

    @staticmethod
    def describe(module: Any, owner: Any) -> Recipe:
        with trial.stock_copy(module) as model:
            first, *second = map(losses.read_recipe, losses.criteria_of(_criterion(model)))
            size = getattr(owner, "overrides", {}).get("imgsz") or model.args.imgsz
        size = size if isinstance(size, int) else (size[0], size[-1])
        if not second:
            return first.replace(image_size=size)
        schedule = {} if hasattr(model.criterion, "update") else {"first_share": 0.5, "last_share": 0.5}
        ends = preset("yolo26")
        one_to_one = OneToOne(second[0].assigner, **schedule)
        return first.replace(
            name=ends.name, image_size=size, one_to_one=one_to_one, selector=ends.selector, nms=None
        )

    @staticmethod
    def class_names(module: Any) -> tuple[str, ...]:
        names = getattr(module, "names", ())
        return tuple(map(str, names.values() if isinstance(names, dict) else names))

    @staticmethod
    def network(module: Any, owner: Any) -> Network:
        def run(images: Tensor) -> Predictions:
            head, channels = module.model[-1], module.yaml.get("channels", 3)
            pixels = images.mean(dim=1, keepdim=True) if channels == 1 else images
            return losses.read_outputs(module(pixels), head.nc, head.reg_max).predictions

        return run

    def loss(self, batch: dict[str, Any], preds: Any = None) -> Any:
        if leave_to_host(next(self.parameters()).device):
            return super().loss(batch, preds)
        if getattr(self, "criterion", None) is None:
            self.criterion = self.init_criterion()
        preds = self.forward(batch["img"]) if preds is None else preds
        return losses.accelerated(self.criterion, account_for(self) if self.training else None)(preds, batch)


class YoloPatch(Portable, Patch, Model):
    """Its trainer builds a model of its own, and it loads another when training ends. Both get patched."""

    host = Model
    replaces = "its trainer patches the model that it builds, and writes assignment.csv"
    has_anchors = False

    @staticmethod
    def check(module: Any) -> None:
        if not isinstance(module.model, DetectionModel):
            kind = "an exported file" if isinstance(module.model, str) else f"a {type(module.model).__name__}"
            raise AnchorkitError(f"It holds {kind}, and not a detection, segmentation or pose model.")

    def save(self, *arguments: Any, **keywords: Any) -> None:
        with unpatched(self.model):
            super().save(*arguments, **keywords)

    def train(self, trainer: Any = None, **keywords: Any) -> Any:
        account = account_for(self.model)
        try:
            return super().train(patched_trainer(trainer or self._smart_load("trainer")), **keywords)
        finally:
            self.model.__class__ = patched_class(host_class(self.model))
            adopt(self.model, getattr(self.trainer, "anchorkit_account", account))


def _criterion(model: Any) -> Any:
    """Give a copy of the model a criterion. Outside a trainer, its arguments are a dict or absent."""
    arguments = getattr(model, "args", {})
    if isinstance(arguments, dict):
        model.args = get_cfg()
        vars(model.args).update(
            {key: arguments[key] for key in ("box", "cls", "dfl", "imgsz") if key in arguments}
        )
    if getattr(model, "class_weights", None) is not None:
        model.class_weights = model.class_weights.cpu()
    model.criterion = trial.theirs(model.init_criterion)
    return model.criterion


def _require_plain_assigner(assigner: Any) -> None:
    """Refuse an assigner that changes the rule, as for oriented boxes and YOLO26's masks and poses."""
    changed = [name for name in vars(TaskAlignedAssigner) if name in vars(type(assigner)) and name[0] != "_"]
    if not isinstance(assigner, TaskAlignedAssigner) or (
        type(assigner) is not TaskAlignedAssigner and changed
    ):
        raise AnchorkitError(
            f"It assigns by {type(assigner).__name__}, and anchorkit reproduces only TaskAlignedAssigner, "
            "which judges upright boxes."
        )


def _compare(model: Any, criterion: Any) -> None:
    """Run the model's loss and ours on made-up outputs, in the form that its head gives them."""
    heads = losses.criteria_of(criterion)
    scene = trial.scene(heads[0].nc)
    pixels = torch.rand(scene.batch_size, model.yaml.get("channels", 3), *trial.SIZE)
    with torch.no_grad():
        preds = tree_map_only(Tensor, Tensor.clone, trial.theirs(lambda: model(pixels)))
        outputs = [preds[head] for head in losses.HEADS] if len(heads) > 1 else [preds]
        for head, output in zip(heads, outputs, strict=True):
            _make_plausible(
                losses.read_outputs(output, head.nc, head.reg_max).predictions, losses.read_recipe(head)
            )
    leaves = [leaf.requires_grad_() for leaf in tree_leaves(preds) if isinstance(leaf, Tensor)]
    fractions = convert_boxes(scene.boxes, "xyxy", "cxcywh") / torch.tensor(trial.SIZE[::-1] * 2)
    batch = {
        "img": pixels,
        "batch_idx": scene.images.float(),
        "cls": scene.labels[:, None].float(),
        "bboxes": fractions,
    }

    if losses.keeps_its_terms(heads[0]):
        for head, output in zip(heads, outputs, strict=True):
            _compare_assigners(head, output, batch)
        return
    results = []
    for loss, logged in (
        losses.accelerated(criterion, None)(preds, batch),
        trial.theirs(lambda: model.loss(batch, preds)),
    ):
        logged = torch.stack(list(logged.values())) if isinstance(logged, dict) else logged
        terms = dict(zip(_TERMS, loss, strict=True)) if loss.shape == (3,) else {}
        results.append(
            terms
            | {"total loss": loss.sum(), "logged loss": logged, "gradient": trial.gradient(loss, leaves)}
        )
    trial.require_same(*results)


def _make_plausible(predictions: Predictions, recipe: Recipe) -> None:
    """Overwrite the outputs with boxes of a few strides, as an untrained head's would miss small boxes."""
    for view in predictions.logit_maps:
        view.copy_(torch.randn(view.shape) - 1)
    for view in predictions.delta_maps:
        view.copy_(0.5 * torch.randn(view.shape) + torch.tensor(getattr(recipe.coder, "initial_deltas")))  # noqa: B009


def _compare_assigners(criterion: Any, preds: Any, batch: dict[str, Tensor]) -> None:
    with torch.no_grad():
        step = losses.assigned(criterion, preds, batch)[1]
        anchors, targets = step.anchors.take(), step.targets
        predicted = step.coder.decode(step.predictions.deltas, anchors)
        rows = torch.cat([targets.labels[:, None], targets.boxes, torch.ones(len(targets.boxes), 1)], dim=1)
        padded = torch.nn.utils.rnn.pad_sequence(
            rows.split(targets.offsets.diff().tolist()), batch_first=True
        )
        centres = (anchors.boxes[:, :2] + anchors.boxes[:, 2:]) / 2
        arguments = step.predictions.logits.sigmoid(), predicted, centres, *padded.split([1, 4, 1], dim=2)
        results = []
        for _, boxes, scores, _, indices in (
            losses.dense_targets(step),
            trial.theirs(lambda: criterion.assigner(*arguments)),
        ):
            weights = scores.sum(dim=2)
            results.append(
                {
                    "class target": scores,
                    "box target": boxes * weights[..., None],
                    "matched box": indices * weights,
                }
            )
    trial.require_same(*results)
