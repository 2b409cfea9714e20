"""A live model in the place of a recipe: its recipe, and its predictions on the images of a dataset."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from anchorkit.analysis.audit.batches import Batch
from anchorkit.data import Dataset
from anchorkit.files import StrPath
from anchorkit.interop.configs import load_recipe
from anchorkit.interop.patching.models import network_from_model, recipe_from_model, refuse_report
from anchorkit.interop.patching.swap import Network
from anchorkit.predictions import Predictions
from anchorkit.recipes.recipe import Recipe

RecipeSource = Recipe | StrPath | nn.Module | Any
"""A recipe, a preset's name or a file; a model that `patch` takes; or a `Detector` or a `Run`."""


def recipe_of(source: RecipeSource) -> Recipe:
    refuse_report(source)
    if isinstance(own := getattr(source, "recipe", source), Recipe):
        return own
    return recipe_from_model(source) if isinstance(source, nn.Module) else load_recipe(source)


@dataclass(frozen=True)
class Predictor:
    """Runs a model on a dataset's images, and gives its outputs for the dataset's classes."""

    module: nn.Module
    network: Network
    dataset: Dataset
    recipe: Recipe
    columns: list[int]  # the model's logit for each of the dataset's classes, or -1

    def __call__(self, batch: Batch) -> Predictions:
        """Return the outputs for a batch of one image, on the CPU. The model is left as it was."""
        from anchorkit import preprocess as pixels

        index = int(self.dataset.box_images[batch.rows.max()])
        placement = self.recipe.resize.place(self.dataset.image_sizes[index])
        image = pixels.resized_pixels(
            pixels.open_dataset_image(self.dataset, index), placement.resized[0].tolist()
        )
        images = pixels.padded_batch([image], placement.origin.tolist(), batch.anchors.image_size) / 255

        weight = next(self.module.parameters())
        modes = [(layer, layer.training) for layer in self.module.modules()]
        try:
            for layer, _ in modes:
                layer.training = False
            with torch.no_grad():
                outputs = self.network(images.to(weight.device, weight.dtype))
        finally:
            for layer, training in modes:
                layer.training = training
        logits = nn.functional.pad(outputs.logits, (0, 1))[..., self.columns]
        objectness = outputs.objectness
        return Predictions(
            logits.cpu(), outputs.deltas.cpu(), None if objectness is None else objectness.cpu()
        )


def predictor_for(source: RecipeSource, dataset: Dataset, recipe: Recipe) -> Predictor | None:
    """Return what runs the model, if `source` is one and the assigner of its `recipe` needs it."""
    module = getattr(source, "detector", source)
    if not recipe.rule.reads_predictions or isinstance(module, Recipe) or not isinstance(module, nn.Module):
        return None
    network: Any
    if hasattr(type(module), "predictions"):
        network, names = module.predictions, getattr(source, "class_names", ())
    else:
        network, names = network_from_model(module)
    labelled = np.flatnonzero(np.diff(dataset.offsets)).tolist()
    if network is None or not any(dataset.image_paths[index] for index in labelled):
        lack = "is only a head" if network is None else "has no images to run on"
        warnings.warn(f"The model {lack}, so the audit counts candidates and not positives.", stacklevel=3)
        return None
    return Predictor(module, network, dataset, recipe, _columns(dataset, tuple(names), recipe.num_classes))


def _columns(dataset: Dataset, names: tuple[str, ...], classes: int) -> list[int]:
    """Match classes by name, or by number if the model has no names but the same count."""
    if all(name.isdecimal() for name in names) and classes == len(dataset.class_names):
        return list(range(classes))
    known = {name.casefold(): column for column, name in enumerate(names[:classes])}
    columns = [known.get(name.casefold(), -1) for name in dataset.class_names]
    if unknown := [dataset.class_names[label] for label in np.unique(dataset.labels) if columns[label] < 0]:
        warnings.warn(
            f"The model does not know {len(unknown):,} of the dataset's classes, such as {unknown[0]!r}. "
            f"They get the same score everywhere, as under a new head, so its boxes alone pick their "
            f"positives.",
            stacklevel=4,
        )
    return columns
