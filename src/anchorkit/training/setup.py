"""Gets a run ready for its next step: its settings, recipe, images, network and weights, new or resumed."""

import dataclasses
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from anchorkit.analysis.audit.audit import audit_on
from anchorkit.analysis.audit.tiles import tiling_for
from anchorkit.analysis.fitting.fit import fit_on
from anchorkit.data import Dataset
from anchorkit.data.oriented import enclosing_notice, rotated_mask
from anchorkit.data.splits import TrainingSplit, split_for_fitting, split_for_training
from anchorkit.errors import AnchorkitError
from anchorkit.files import StrPath
from anchorkit.geometry.grid import Size
from anchorkit.inference.load import ModelSource, Names, open_model
from anchorkit.inference.model import Run
from anchorkit.interop.configs import load_recipe
from anchorkit.interop.weights.graph import Blueprint, Graph
from anchorkit.models.architectures import default_architecture
from anchorkit.models.detector import Detector
from anchorkit.recipes.file import recipe_to_yaml
from anchorkit.recipes.recipe import Recipe
from anchorkit.runs import fingerprint
from anchorkit.runs.folder import RunFolder, Stage
from anchorkit.runs.images import ImageRecord, RunImages, image_records
from anchorkit.runs.manifest import FORMAT_VERSION, Manifest
from anchorkit.settings import Settings, checked_settings
from anchorkit.text import option, percent
from anchorkit.tiling.plan import Tiling
from anchorkit.tiling.views import occupied_tiles
from anchorkit.training import finetune, resume
from anchorkit.training.distributed import ProcessGroup
from anchorkit.training.loop import Loop, Reporter

POOR_ANCHORS = "These anchors suit the data badly"
"""How the warning about anchors begins, for a caller that filters it."""

_DEFAULT_ROTATION = 10.0
_AUDITED_IMAGES = 300
_MANY_UNASSIGNED = 0.05
_FEW_COVERED = 0.5


@dataclass(frozen=True, kw_only=True)
class Request:
    """What the caller of `train` asked for. `settings` holds only those that were given."""

    recipe: Recipe | StrPath | None
    image_size: Size | int | None
    weights: ModelSource | None
    config: StrPath | None
    names: Names
    resume: bool
    accept_changes: bool
    settings: dict[str, Any]


class _Data(NamedTuple):
    """How the dataset is split, and what the run folder will say about it."""

    split: TrainingSplit
    records: list[ImageRecord]
    images: RunImages
    manifest: Manifest


@dataclass
class Setup:
    """Prepares the training loop. Nothing in the run folder changes until every check has passed.

    Attributes:
        created_run: whether this command wrote the run's first files, and so may remove them if it fails.
    """

    dataset: Dataset
    request: Request
    folder: RunFolder
    group: ProcessGroup
    reporter: Reporter
    created_run: bool = False

    def prepare(self) -> Loop:
        """Return the loop of a new run, or of the run in the folder if that is to be resumed."""
        stage = self.folder.stage
        # This also makes every rank look at the folder before rank 0 changes it.
        if len(set(self.group.gather(stage))) > 1:
            raise AnchorkitError(f"{self.folder.path}: differs between machines. Put it on a shared disk.")
        if not self.request.resume or stage == "none":
            return self._start()
        stored = self.folder.read_manifest()
        if self.request.weights is not None:
            resume.check_source(self.request.weights, stored)
        resume.check_classes(self.dataset, stored, self.folder)
        return self._start_again(stored) if stage == "begun" else self._resume(stored, stage)

    def _start(self) -> Loop:
        weights = self.request.weights
        source = self._open_source(weights)
        recipe = self._requested_recipe(source)
        settings = self._first_settings(recipe, source)
        data = self._split(recipe, settings, self._images_of(source), resume.source_digest(weights))
        self.reporter.log(data.split.description)
        settings = data.manifest.settings = self._with_tiles(settings, recipe, source, data)
        return self._begin(self._fit_or_audit(recipe, settings, data), settings, source, data, is_new=True)

    def _start_again(self, stored: Manifest) -> Loop:
        """Resume a run that was stopped before its first checkpoint."""
        weights = stored.settings.weights if self.request.weights is None else self.request.weights
        source = self._open_source(weights)
        settings = resume.resumed_settings(self.request.settings, stored.settings, finished=False)
        requested = self._requested_recipe(source)
        recipe = self._stored_recipe(requested, stored)
        data = self._split(requested, settings, self._images_of(source), resume.source_digest(weights))
        data.manifest.recipe_digest = stored.recipe_digest
        self._check_data(stored, data)
        self.reporter.log(data.split.description)
        recipe = recipe or self._fit_or_audit(requested, settings, data)
        return self._begin(recipe, settings, source, data, is_new=False)

    def _begin(
        self, recipe: Recipe, settings: Settings, source: Run | None, data: _Data, *, is_new: bool
    ) -> Loop:
        network = source.detector.network if source else None
        blueprint = network.blueprint if isinstance(network, Graph) else None
        detector = _build_detector(recipe, settings, blueprint, downloads=source is None)
        if source and settings.pretrained:
            self.reporter.log(finetune.carry_over(source, detector, self.dataset.class_names))
        loop = self._loop(detector, settings, data)
        self.group.barrier()
        if self.group.is_main:
            if is_new:
                self.folder.discard_if_begun()
                self.created_run = True
            self.folder.begin(data.manifest, data.images, recipe, blueprint)
        return loop

    def _resume(self, stored: Manifest, stage: Stage) -> Loop:
        folder = self.folder
        settings = resume.resumed_settings(
            self.request.settings, stored.settings, finished=stage == "finished"
        )
        requested = self._requested_recipe(None)
        recipe = self._stored_recipe(requested, stored) or folder.read_recipe()
        before = folder.read_images().complete(self.dataset)
        data = self._split(requested, settings, before, stored.weights_digest, keep_held_out=True)
        data.manifest.recipe_digest = stored.recipe_digest
        changes = self._check_data(stored, data)
        self.reporter.log(data.split.description)
        if not before.training and "val" not in self.dataset.splits:
            warnings.warn(
                "This run's format does not list its images. The model may have been trained on some that "
                "are now held out, so AP is overestimated.",
                stacklevel=2,
            )

        loop = self._loop(
            _build_detector(recipe, settings, folder.read_blueprint(), downloads=False), settings, data
        )
        is_older = stored.anchorkit_run < FORMAT_VERSION
        # Older releases also validated on the images of the val split that they trained on.
        new_validation = changes.validation or (is_older and data.split.left_out > 0)
        loop.resume(new_training=changes.training, new_validation=new_validation)
        self.group.barrier()
        if self.group.is_main:
            if not loop.finished and (any(changes) or is_older or stage == "finished"):
                folder.write_images(data.images)
                loop.save_checkpoint()
                folder.write_manifest(data.manifest)
                folder.reopen()
            loop.repair_files()
        return loop

    def _open_source(self, weights: ModelSource | None) -> Run | None:
        if weights is None:
            return None
        source = open_model(weights, self.request.config, self.request.names, "cpu", partial=True)
        if source.trainer == "ultralytics" and source.source:
            raise AnchorkitError(
                f"{source.source}: is an Ultralytics model, which trains in its own trainer. Give it to "
                "`anchorkit yolo train` as model=, or call anchorkit.patch on it."
            )
        if not isinstance(source, Run) or not isinstance(source.detector.network, Graph | None):
            raise AnchorkitError(
                f"{option('weights')} takes a run, darknet's weights or a YOLOv5 checkpoint. Fine-tune any "
                "other model in its own trainer, after anchorkit.patch(model)."
            )
        return source

    def _images_of(self, source: Run | None) -> RunImages:
        """Return the images that the starting weights were trained on, as far as they are known."""
        if source is None or source.images is None or not self.request.settings.get("pretrained", True):
            return RunImages()
        return source.images.complete(self.dataset)

    def _requested_recipe(self, source: Run | None) -> Recipe:
        request = self.request
        recipe = load_recipe(request.recipe or (source.recipe if source else "retinanet"))
        recipe = recipe.replace(num_classes=len(self.dataset.class_names))
        if request.settings.get("fit_anchors"):
            return recipe.replace(image_size=request.image_size, fitted_size=None)
        return recipe.replace(image_size=request.image_size)

    def _stored_recipe(self, requested: Recipe, stored: Manifest) -> Recipe | None:
        """Return the run's recipe, if it was saved, after checking that the request agrees with it."""
        request = self.request
        recipe = None
        if self.folder.recipe_file.exists():
            recipe = self.folder.read_recipe(requested if request.recipe else None)
        if recipe and not request.recipe:
            is_same = recipe.replace(image_size=request.image_size, fitted_size=None).resize == recipe.resize
        else:
            is_same = _recipe_digest(requested) == stored.recipe_digest
        if not is_same:
            raise resume.mismatch(f"with another {option('recipe')} or {option('image_size')}")
        return recipe

    def _first_settings(self, recipe: Recipe, source: Run | None) -> Settings:
        """Return a new run's settings. A model to fine-tune fixes those that shape the network."""
        given = self.request.settings
        fixed: dict[str, Any] = {}
        if source:
            is_ours = source.detector.network is None
            fixed = {"backbone": source.settings.backbone, "width": source.settings.width}
            if self.request.recipe is None or not is_ours:
                fixed["architecture"] = source.settings.architecture
            for name, value in fixed.items():
                if name in given and not (is_ours and given[name] == value):
                    raise AnchorkitError(
                        f"{option('weights')} decides the network, so leave {option(name)} out."
                    )
            fixed["weights"] = resume.source_name(self.request.weights)
        settings = checked_settings(given | fixed)
        return dataclasses.replace(
            settings,
            architecture=settings.architecture or default_architecture(recipe),
            rotation=self._rotation(recipe, settings.rotation),
        )

    def _rotation(self, recipe: Recipe, given: float | None) -> float | None:
        if given and not recipe.oriented:
            raise AnchorkitError(
                f"{option('rotation')} needs an oriented recipe, such as yolov8-obb: an upright box no "
                "longer fits its object once the image is rotated."
            )
        if given is None and recipe.oriented:
            return _DEFAULT_ROTATION if rotated_mask(self.dataset).any() else 0.0
        return given

    def _warn_of_angles(self, recipe: Recipe) -> None:
        """Say so if only one of the recipe and the labels has angles."""
        if recipe.oriented and self.dataset.oriented_boxes is None:
            warnings.warn(
                f"The recipe {recipe.name} is oriented, but the labels have no angles, so every box was "
                "taken at an angle of 0. An upright recipe, such as yolov8, suits them better.",
                stacklevel=2,
            )
        if not recipe.oriented and (notice := enclosing_notice(self.dataset, f"The recipe {recipe.name}")):
            warnings.warn(
                f"{notice} To learn the angles, give {option('recipe', 'yolov8-obb')}.", stacklevel=2
            )

    def _with_tiles(self, settings: Settings, recipe: Recipe, source: Run | None, data: _Data) -> Settings:
        """Return a new run's settings with its tiles spelled out, which is how the run remembers them."""
        tile, overlap = settings.tile, settings.overlap
        if tile is None and source and source.tiling:
            tile = source.tiling.size
            overlap = source.tiling.overlap if overlap is None else overlap
        training = self.dataset.subset(data.split.training)
        tiling = tiling_for(training, recipe, tile, overlap, "anchorkit", self.reporter.progress)
        if tiling is None:
            for name in ("whole_image", "empty_tiles", "tiles_per_epoch"):
                if self.request.settings.get(name) is not None:
                    raise AnchorkitError(
                        f"{option(name)} is for training on tiles. Give {option('tile')} too."
                    )
            return dataclasses.replace(settings, tile=None)
        whole_image = tiling.whole_image if settings.whole_image is None else settings.whole_image
        return dataclasses.replace(
            settings, tile=tiling.size, overlap=tiling.overlap, whole_image=whole_image
        )

    def _split(
        self,
        recipe: Recipe,
        settings: Settings,
        before: RunImages,
        weights_digest: str | None,
        *,
        keep_held_out: bool = False,
    ) -> _Data:
        """Split the dataset, given the images that the weights have been trained and validated on."""
        dataset = self.dataset
        self.reporter.progress("Reading the images", 0, 0)
        records = image_records(dataset)
        split = split_for_training(
            dataset,
            settings.seed,
            trained=before.trained_among(records),
            held_out=before.held_out_among(records) if keep_held_out else None,
            contents=[record.content for record in records],
        )
        manifest = Manifest(
            class_names=dataset.class_names,
            category_ids=dataset.category_ids,
            settings=settings,
            data_digest=fingerprint.dataset_digest(dataset.subset(split.training), oriented=recipe.oriented),
            recipe_digest=_recipe_digest(recipe),
            validation_digest=fingerprint.dataset_digest(
                dataset.subset(split.validation), oriented=recipe.oriented
            ),
            weights_digest=weights_digest,
        )
        return _Data(split, records, RunImages.of_split(records, split, before), manifest)

    def _check_data(self, stored: Manifest, data: _Data) -> resume.DataChanges:
        images = self.folder.read_images()
        changes = resume.data_changes(stored, images, data.manifest, self.dataset, data.split)
        if any(changes):
            what = images.changes_in(data.records)
            if not self.request.accept_changes:
                raise resume.RunMismatch(
                    f"The data has changed since the run was started: {what}. Add "
                    f"{option('accept_changes', True)} to continue with this data, or "
                    f"{resume.fine_tune_instead(self.folder)}."
                )
            self.reporter.log(f"Continuing with changed data: {what}.")
        return changes

    def _fit_or_audit(self, recipe: Recipe, settings: Settings, data: _Data) -> Recipe:
        """Fit the anchors if asked to, and otherwise warn if they suit the training images badly."""
        training = self.dataset.subset(data.split.training)
        training = occupied_tiles(training, Tiling.of_run(settings))
        if not settings.fit_anchors:
            if self.group.is_main:
                _warn_of_poor_anchors(recipe, training, settings.seed)
            return recipe
        if recipe.has_points:
            raise AnchorkitError(
                f"{recipe.name!r} has anchor points, which have no sizes to fit. Leave "
                f"{option('fit_anchors')} out. anchorkit's fit chooses their levels and input size."
            )
        fitted = fit_on(  # It is seeded, so every rank finds the same anchors.
            split_for_fitting(training, None, settings.seed),
            recipe,
            scale_jitter=settings.jitter_for_fitting,
            seed=settings.seed,
            progress=self.reporter.progress,
        )
        self.reporter.log(fitted.summary)
        if self.group.is_main:
            for warning in fitted.warnings:
                warnings.warn(warning, stacklevel=2)
        return fitted.recipe

    def _loop(self, detector: Detector, settings: Settings, data: _Data) -> Loop:
        if settings.batch_size % self.group.size:
            raise AnchorkitError(
                f"{option('batch_size')} is the total over all {self.group.size} processes, so make it a "
                f"multiple of {self.group.size}."
            )
        if self.group.is_main:
            self._warn_of_angles(detector.recipe)
        return Loop(detector, self.dataset, data.split, settings, self.folder, self.group, self.reporter)


def _recipe_digest(recipe: Recipe) -> str:
    text = recipe_to_yaml(recipe.replace(name="custom", fitted_size=None), name_own_parts=True)
    return fingerprint.digest(text.encode())


def _build_detector(
    recipe: Recipe, settings: Settings, blueprint: Blueprint | None, *, downloads: bool
) -> Detector:
    torch.manual_seed(settings.seed)
    detector = Detector(
        recipe,
        settings.backbone,
        pretrained=settings.pretrained and downloads,
        freeze_stem=settings.freeze_stem and settings.pretrained,
        width=settings.width,
        architecture=settings.architecture,
        network=Graph(blueprint, recipe) if blueprint else None,
    )
    finetune.start_heads(detector)
    return detector


def _warn_of_poor_anchors(recipe: Recipe, training: Dataset, seed: int) -> None:
    sample = np.random.default_rng(seed).permutation(len(training))[:_AUDITED_IMAGES]
    found = audit_on(training.subset(sample), recipe, None, "anchorkit")
    if found.missed <= _MANY_UNASSIGNED * found.boxes and found.covered >= _FEW_COVERED * found.boxes:
        return
    counts = {
        "get no anchor, so training never sees them": found.missed,
        "get only an anchor that fits them poorly": found.fallback,
    }
    shares = ", and ".join(
        f"{percent(count, found.boxes)} of the boxes {outcome}" for outcome, count in counts.items() if count
    )
    if recipe.rule.test == "centre":
        remedy = f"Try a larger {option('image_size')}"
    else:
        remedy = f"Add {option('fit_anchors', True)}"
    warnings.warn(f"{POOR_ANCHORS}: {shares}. {remedy}, or run an audit to see why.", stacklevel=2)
