"""Auditing a live model in place of a recipe: finding its recipe, and running it on a dataset's images."""

import warnings
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn

from anchorkit.analysis.audit.batches import Batch, training_placement
from anchorkit.data import Dataset
from anchorkit.data.class_names import dataset_labels
from anchorkit.files import StrPath
from anchorkit.interop.configs import load_recipe
from anchorkit.interop.patching.models import network_from_model, recipe_from_model, refuse_report
from anchorkit.interop.weights.trained import HasLiveNetwork, LiveNetwork, Pixels
from anchorkit.predictions import Predictions
from anchorkit.preprocess import SourceImage, dataset_image, input_batch, prepare
from anchorkit.recipes.recipe import Recipe
from anchorkit.tiling.views import Views

RecipeSource = Recipe | StrPath | nn.Module | HasLiveNetwork
"""A recipe, a preset's name or a file; a model that `patch` takes; or a `Detector` or a `Run`."""


def recipe_of(source: RecipeSource) -> Recipe:
    """Return the recipe that `source` is, names or follows."""
    refuse_report(source)
    if isinstance(source, HasLiveNetwork):
        return source.live_network().recipe
    if isinstance(source, nn.Module) and not isinstance(source, Recipe):
        return recipe_from_model(source)
    return load_recipe(source)


@dataclass(frozen=True)
class Predictor:
    """Runs a model on a dataset's images, and gives its outputs for the dataset's classes.

    Attributes:
        columns: the model's logit for each of the dataset's classes, or -1.
        views: the tiles, if the batches are made of their pieces and not of the dataset's own boxes.
    """

    network: LiveNetwork
    dataset: Dataset
    recipe: Recipe
    columns: list[int]
    trainer: str | None
    views: Views | None = None
    _decoded: dict[int, SourceImage] = field(default_factory=dict)

    def __call__(self, batch: Batch) -> Predictions:
        """Return the outputs for a batch of one image, on the CPU. The model is left as it was."""
        source = self._image_of(int(batch.rows.max()))
        # The audit is of training, so the input is padded to the size that its anchors cover.
        placement = training_placement(self.recipe, [source.size], self.trainer)._replace(
            padded=np.array([batch.anchors.image_size])
        )
        pixels = self.network.pixels
        images = input_batch([prepare(source, placement, pixels)], pixels)

        weight = next(self.network.module.parameters())
        modes = [(layer, layer.training) for layer in self.network.module.modules()]
        try:
            for layer, _ in modes:
                layer.training = False
            with torch.no_grad():
                outputs = self.network.forward(images.to(weight.device, weight.dtype))
        finally:
            for layer, training in modes:
                layer.training = training
        logits = nn.functional.pad(outputs.logits, (0, 1))[..., self.columns]
        objectness = None if outputs.objectness is None else outputs.objectness.cpu()
        return Predictions(logits.cpu(), outputs.deltas.cpu(), objectness)

    def _image_of(self, row: int) -> SourceImage:
        if self.views is None:
            return dataset_image(self.dataset, int(self.dataset.box_images[row]))
        view = self.views.objects.views[row]
        index = int(self.views.images[view])
        if index not in self._decoded:  # Neighbouring batches are mostly tiles of one image.
            self._decoded.clear()
            self._decoded[index] = dataset_image(self.dataset, index)
        return self._decoded[index]._replace(window=tuple(self.views.windows[view].tolist()))


def predictor_for(
    source: RecipeSource, dataset: Dataset, recipe: Recipe, trainer: str | None
) -> Predictor | None:
    """Return what runs the model, if `source` is a model and the assigner of its `recipe` needs it."""
    if not recipe.rule.reads_predictions:
        return None
    network: LiveNetwork | None
    if isinstance(source, HasLiveNetwork):
        network = source.live_network()
    elif isinstance(source, nn.Module) and not isinstance(source, Recipe):
        network = _framework_network(source, recipe)
    else:
        return None
    labelled = np.flatnonzero(np.diff(dataset.offsets)).tolist()
    if network is None or not any(dataset.image_paths[index] for index in labelled):
        problem = "is only a head" if network is None else "has no images to run on"
        warnings.warn(f"The model {problem}, so the audit counts candidates and not positives.", stacklevel=3)
        return None
    return Predictor(network, dataset, recipe, _columns(network, dataset), trainer)


def _framework_network(model: nn.Module, recipe: Recipe) -> LiveNetwork | None:
    """Return the network of a live Ultralytics or YOLOX model, both of which resize with OpenCV."""
    forward, names = network_from_model(model)
    if forward is None:
        return None
    return LiveNetwork(recipe, model, forward, Pixels("opencv"), names[: recipe.num_classes])


def _columns(network: LiveNetwork, dataset: Dataset) -> list[int]:
    """Return the model's logit for each of the dataset's classes, by the rule that `evaluate` uses."""
    if network.merges_classes:
        return [0] * len(dataset.class_names)
    ids = network.category_ids or range(network.recipe.num_classes)
    labels = dataset_labels(network.class_names or tuple(map(str, ids)), ids, dataset)
    known = {label: column for column, label in enumerate(labels.tolist())}
    columns = [known.get(label, -1) for label in range(len(dataset.class_names))]
    if unknown := [dataset.class_names[label] for label in np.unique(dataset.labels) if columns[label] < 0]:
        warnings.warn(
            f"The model does not know {len(unknown):,} of the dataset's classes, such as {unknown[0]!r}. "
            "They get the same score everywhere, as under a new head, so the predicted boxes alone choose "
            "their positives.",
            stacklevel=4,
        )
    return columns
