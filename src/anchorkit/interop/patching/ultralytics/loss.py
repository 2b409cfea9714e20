"""The whole loss of a stock Ultralytics criterion for upright or oriented boxes, on our kernels."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from anchorkit.assign.assignment import Assignment
from anchorkit.assign.dynamic import TaskAlignedAssigner, match_task_aligned, predicted_boxes
from anchorkit.assign.windows import Windows
from anchorkit.interop.patching.ultralytics.candidates import StepOptions, assign
from anchorkit.interop.patching.ultralytics.reading import (
    read_outputs,
    read_recipe,
    read_targets,
)
from anchorkit.kernels.types import Targets
from anchorkit.losses.criterion import Step
from anchorkit.predictions import HeadSpec
from anchorkit.recipes.recipe import Recipe


class LossSettings(NamedTuple):
    """The recipe of one head's criterion, with what every step would otherwise work out from it."""

    recipe: Recipe
    rule: TaskAlignedAssigner
    head: HeadSpec

    @staticmethod
    def of(criterion: Any) -> "LossSettings":
        """Read a stock criterion as it is now."""
        recipe = read_recipe(criterion)
        return LossSettings(recipe, cast(TaskAlignedAssigner, recipe.assigner), recipe.head)


class FusedLoss:
    """Stands in for one head's criterion, for one call."""

    def __init__(self, criterion: Any, settings: LossSettings, options: StepOptions) -> None:
        self._criterion = criterion
        self._settings = settings
        self._options = options

    def __getattr__(self, name: str) -> Any:
        return getattr(self._criterion, name)

    def __call__(self, preds: Any, batch: dict[str, Any]) -> tuple[Tensor, Any]:
        """Return the box, class, distance and any angle losses times the batch size, and what to log."""
        criterion = self._criterion
        recipe, rule, head = self._settings
        predictions, sizes = read_outputs(preds, criterion.nc, criterion.reg_max, rule.oriented)
        anchors = recipe.anchors(grid_sizes=sizes, device=predictions.device)
        predictions.check(anchors, head)
        targets = read_targets(batch, anchors, predictions, rule.oriented, self._options.model)

        def match(objects: Targets, windows: Windows) -> Assignment:
            boxes = predicted_boxes(predictions, anchors, objects, windows, recipe.coder)
            return match_task_aligned(rule, anchors, objects, windows, predictions.logit_maps, boxes)

        assignment = assign(rule, anchors, targets, criterion.nc, self._options, match)
        step = Step(predictions, anchors, targets, assignment, recipe.coder, recipe.box_loss)
        classes, boxes, *others = recipe.criterion.compute(step).values()
        terms = torch.stack([boxes, classes, *others])
        logged = terms.detach() / targets.batch_size
        # Releases that name their terms log them as a dict.
        names = getattr(criterion, "loss_names", None)
        return terms, logged if names is None else dict(zip(names, logged.unbind(), strict=True))

    loss = __call__
