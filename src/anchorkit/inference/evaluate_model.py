"""A model as a source of detections for `evaluate`. `ResultsSource` offers the same members for a file."""

import warnings
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from anchorkit.analysis.audit.tiles import are_images_large
from anchorkit.analysis.evaluation.matching import COCO_CAP, evaluation_caps
from anchorkit.analysis.evaluation.split_detections import (
    Setting,
    SplitDetections,
    Variant,
    cutoffs_at,
    with_one_class,
)
from anchorkit.analysis.evaluation.tile_chooser import TileChooser
from anchorkit.data import Dataset
from anchorkit.data.class_names import dataset_labels, listed
from anchorkit.detect.selectors import UNLIMITED
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.grid import Size
from anchorkit.inference.detect import DetectOptions
from anchorkit.inference.model import Model, Run
from anchorkit.inference.nms_sweep import ModelPasses, sweep_settings, tiles_help
from anchorkit.inference.validate import readable_images
from anchorkit.progress import Progress
from anchorkit.recipes.recipe import Recipe
from anchorkit.tiling.plan import TileSize, Tiling


@dataclass(frozen=True, eq=False)
class EvaluatedModel:
    """A model, and the settings that it is evaluated under. One with no recipe runs as it is.

    Attributes:
        advice: whether to try other settings too.
        max_detections: the limit on detections that the user gave.
        tiling: the tiles that it runs on.
        chooser: chooses tiles from the training labels.
    """

    model: Model
    image_size: Size | int | None
    nms_threshold: float | None
    max_detections: int | None
    advice: bool
    progress: Progress | None
    tiling: Tiling | None = None
    chooser: TileChooser | None = None

    @property
    def path(self) -> str | None:
        """The file or folder that the model was loaded from."""
        return None if self.model.source is None else str(self.model.source)

    @property
    def recipe(self) -> Recipe | None:
        """The model's own recipe."""
        return self.model.recipe

    @property
    def trainer(self) -> str | None:
        """The trainer that the model belongs to."""
        return self.model.trainer

    @property
    def merged_class(self) -> str | None:
        """The name of the one class, if the model was trained with all classes merged."""
        return self.model.class_names[0] if self.model.merges_classes else None

    @property
    def usual_cap(self) -> int:
        """The limit on detections that the model's own trainer validates with."""
        if not isinstance(self.model, Run):
            return COCO_CAP
        if self.model.trainer == "ultralytics":
            return self.model.recipe.postprocess.max_detections or COCO_CAP
        return self.model.settings.max_detections or COCO_CAP

    def prepared(
        self, chooser: TileChooser | None, tile: TileSize | None, overlap: float | None
    ) -> "EvaluatedModel":
        """Return the model with its tiles, which "auto" leaves to `chooser` unless the model has its own."""
        if chooser and tile == "auto" and self.model.tiling is None:
            recipe = self.recipe and DetectOptions(image_size=self.image_size).applied_to(self.recipe)
            tiling = self._for_model(chooser.choose(recipe, tile, overlap, self.trainer))
        else:
            tiling = self.model.tiling_under(tile, overlap)
        return replace(self, tiling=tiling, chooser=chooser)

    def default_cap(self, part: Dataset) -> int:
        """Return a limit on detections that holds the most crowded image, and grows with its tiles."""
        return evaluation_caps(part, self.tiling, None, self.usual_cap)[0]

    def find_split(self, dataset: Dataset, split: str | None) -> str | None:
        """Return `split` as it is, since a model can run on any."""
        return split

    def trained_on(self, dataset: Dataset, split: str) -> NDArray[np.bool_] | None:
        """Return the (N,) images of a split that the model was trained on, or None if it cannot tell."""
        return self.model.trained_on(dataset, split)

    def detect(self, part: Dataset, images: NDArray[np.bool_], cap: int) -> SplitDetections:
        """Run the model on the (N,) `images` of a split."""
        dataset = part.subset(images)
        if self.merged_class is not None:
            dataset = with_one_class(dataset, self.merged_class)
        labels = _labels(self.model, dataset)
        classes = np.unique(labels[labels >= 0])
        passes = ModelPasses(self.model, dataset, self.progress)
        everything = np.ones(len(dataset), bool)
        if self.recipe is None:
            [detections] = passes.detect([DetectOptions(tiling=self.tiling)], everything)
            fixed = SplitDetections.of_fixed(dataset, detections, labels, classes, cap)
            return replace(fixed, readable=_readable(passes), tiling=self.tiling)

        for_ap = DetectOptions(
            None, min(cap, UNLIMITED), self.image_size, self.nms_threshold, for_evaluation=True
        )
        for_ap = self._on_tiles(for_ap, part, self.tiling)
        in_use = _as_in_use(for_ap, self.recipe)
        sweep = None
        better: dict[Setting, DetectOptions] = {}
        if self.advice:
            sweep, better = sweep_settings(passes, self.recipe, for_ap, in_use, labels)
            better |= self._better_on_tiles(passes, part, for_ap, labels)
        scored, deployed, *changed = passes.detect([for_ap, in_use, *better.values()], everything)
        variants = [
            Variant(setting, detections.renumbered(labels=labels), options.max_detections or cap)
            for (setting, options), detections in zip(better.items(), changed, strict=True)
        ]
        return SplitDetections(
            dataset=dataset,
            detections=scored.renumbered(labels=labels),
            deployed=None if in_use == for_ap else deployed.renumbered(labels=labels),
            classes=classes,
            cap=cap,
            cutoffs=cutoffs_at(cap, deployed, len(dataset)),
            readable=_readable(passes),
            recipe=self.recipe,
            variants=tuple(variants),
            sweep=sweep,
            tiling=self.tiling,
        )

    def _for_model(self, chosen: Tiling | None) -> Tiling | None:
        return chosen and self.model.tiling_under(chosen.size, chosen.overlap)

    def _on_tiles(self, options: DetectOptions, part: Dataset, tiling: Tiling | None) -> DetectOptions:
        if tiling is None:
            return options
        cap, per_tile = evaluation_caps(part, tiling, self.max_detections, self.usual_cap)
        cap = min(max(cap, options.max_detections or cap), UNLIMITED)
        return replace(options, max_detections=cap, tiling=tiling, max_per_tile=per_tile)

    def _better_on_tiles(
        self, passes: ModelPasses, part: Dataset, current: DetectOptions, labels: NDArray[np.int64]
    ) -> dict[Setting, DetectOptions]:
        """Return the options of `tile="auto"`, if the images are large and a few of them gain by it."""
        assert self.recipe is not None and self.chooser is not None
        recipe = DetectOptions(image_size=self.image_size).applied_to(self.recipe)
        if self.tiling or not are_images_large(passes.dataset, recipe):
            return {}
        tiling = self.model.tiling or self._for_model(
            self.chooser.suggest(passes.dataset, recipe, self.trainer)
        )
        if tiling is None or tiling.counts(part.image_sizes).max() == 1:
            return {}
        tiled = self._on_tiles(current, part, tiling)
        return {Setting("tile", "auto"): tiled} if tiles_help(passes, current, tiled, labels) else {}


def _labels(model: Model, dataset: Dataset) -> NDArray[np.int64]:
    """Return the dataset's label for each of the model's classes, or -1. Warn of classes that it lacks."""
    labels = dataset_labels(model.class_names, model.category_ids, dataset)
    if (labels < 0).all():
        raise AnchorkitError(
            f"The model's classes are {listed(model.class_names)}, and the data's are "
            f"{listed(dataset.class_names)}. Classes are matched by name, so give data with the same names."
        )
    if unknown := [dataset.class_names[label] for label in np.setdiff1d(dataset.labels, labels)]:
        warnings.warn(f"The model does not know {listed(unknown)}. AP leaves those boxes out.", stacklevel=5)
    return labels


def _as_in_use(for_ap: DetectOptions, recipe: Recipe) -> DetectOptions:
    """Return the options that select detections as in use, but down to the confidence that AP goes to."""
    scoring = for_ap.applied_to(recipe)
    in_use = replace(for_ap, for_evaluation=False)
    if recipe.num_classes == 1 or in_use.applied_to(recipe).selector == scoring.selector:
        return for_ap
    in_use = replace(in_use, score_threshold=scoring.selector.score_threshold)
    return for_ap if in_use.applied_to(recipe).selector == scoring.selector else in_use


def _readable(passes: ModelPasses) -> NDArray[np.bool_]:
    readable = readable_images(passes.dataset, passes.unreadable)
    for reason in passes.unreadable.values():
        warnings.warn(f"Skipping an image. {reason}", stacklevel=5)
    return readable
