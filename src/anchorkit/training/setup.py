"""Getting a run to its next step: its settings, recipe, network and first weights, new or resumed."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from anchorkit.analysis.audit.audit import audit
from anchorkit.analysis.fitting.fit import fit_on
from anchorkit.analysis.fitting.holdout import divide
from anchorkit.data import Dataset
from anchorkit.data.class_names import listed
from anchorkit.data.splits import training_and_validation
from anchorkit.devices import Team
from anchorkit.errors import AnchorkitError, suggest
from anchorkit.files import StrPath
from anchorkit.geometry.grid import Size
from anchorkit.inference.load import ModelSource, Names, open_model
from anchorkit.inference.model import Run
from anchorkit.interop.configs import load_recipe
from anchorkit.interop.weights.graph import Blueprint, Graph
from anchorkit.models.architectures import default_architecture
from anchorkit.models.detector import Detector
from anchorkit.progress import Progress
from anchorkit.recipes.file import recipe_to_yaml
from anchorkit.recipes.recipe import Recipe
from anchorkit.runs import fingerprint as changes
from anchorkit.runs.folder import Manifest, RunFolder
from anchorkit.settings import Settings
from anchorkit.text import percent
from anchorkit.training import finetune as transfer
from anchorkit.training.loop import Loop

POOR_ANCHORS = "These anchors suit the data badly"
_AUDITED_IMAGES = 300
_MANY_MISSED, _FEW_COVERED = 0.05, 0.5

Log = Callable[[str], None]


@dataclasses.dataclass
class Preparation:
    """`has_begun` turns true once the folder holds this run's files."""

    dataset: Dataset
    folder: RunFolder
    team: Team
    log: Log
    progress: Progress
    has_begun: bool = False

    def prepare(
        self,
        recipe: Recipe | StrPath | None,
        image_size: Size | int | None,
        start: tuple[ModelSource | None, StrPath | None, Names],
        given: dict[str, Any],
        accept_changes: bool,
    ) -> Loop:
        dataset, folder, team, stage = self.dataset, self.folder, self.team, self.folder.stage
        resumed = folder.read_manifest() if stage != "none" else None
        restores = stage in ("checkpointed", "finished")
        weights, config, names = start
        if weights is None and resumed:
            weights = resumed.settings.weights
        source = None if restores else _source(weights, config, names)

        asked = load_recipe(recipe or (source.recipe if source else "retinanet"))
        asked = asked.replace(num_classes=len(dataset.class_names))
        refits = {"fitted_size": None} if given.get("fit_anchors") else {}
        asked = asked.replace(image_size=image_size, **refits)
        # A run that was stopped between its first two files has to be given its recipe again.
        has_recipe = resumed is not None and folder.recipe_file.exists()
        stored = folder.read_recipe(asked if recipe else None) if has_recipe else None
        if resumed:
            settings = checked_settings(
                given, resumed.settings_for(stored or asked), finished=stage == "finished"
            )
        else:
            settings = _first_settings(given, asked, source, weights, keeps_recipe=recipe is None)
        if settings.batch_size % team.size:
            raise AnchorkitError(
                f"--batch-size is the total, so make it a multiple of the {team.size} processes."
            )

        training, validation, division = training_and_validation(dataset, settings.seed)
        manifest, listing = _manifest(training, asked, settings), changes.listing(dataset)
        new_data = resumed is not None and manifest.data_digest != resumed.data_digest
        if resumed:
            if new_data:
                self._allow_new_data(resumed, listing, accept_changes)
            if stored and not recipe:
                is_same = stored.replace(image_size=image_size, fitted_size=None).resize == stored.resize
            else:
                is_same = manifest.recipe_digest == resumed.recipe_digest
            if not is_same:
                raise _changed("has another --recipe or --image-size")
            manifest.recipe_digest = resumed.recipe_digest

        self.log(division)
        used = stored or _prepared(asked, training, settings, team, self.log, self.progress)
        network = source and source.detector.network
        blueprint = network.blueprint if isinstance(network, Graph) else folder.read_blueprint()
        detector = _detector(used, settings, blueprint, downloads=not restores and source is None)
        if source and settings.pretrained:
            self.log(transfer.carry_over(source, detector, dataset.class_names))

        # Every process has now looked at the folder, and none sees the leader's files as another run's.
        if len(set(team.gather(stage))) > 1:
            raise AnchorkitError(f"{folder.path}: differs between machines. Put the run on a shared disk.")
        self.has_begun = True
        if team.leads and not restores:
            folder.begin(manifest, listing, used, blueprint)
        loop = Loop(detector, training, validation, settings, folder, team, self.log, self.progress)
        if restores:
            loop.resume(new_data=new_data)
            team.gather("")
            if team.leads and not loop.finished and (new_data or stage == "finished"):
                folder.save_checkpoint(detector, loop.optimizer.tensors(), loop.state)
                folder.describe(manifest, listing)
                folder.reopen()
        return loop

    def _allow_new_data(self, resumed: Manifest, listing: changes.Listing, accepted: bool) -> None:
        anew = f"start a new run from this one with --weights {self.folder.path} and another --out"
        if self.dataset.class_names != resumed.class_names:
            raise AnchorkitError(
                f"The run to resume was trained on other classes: {listed(resumed.class_names)}, where the "
                f"data has {listed(self.dataset.class_names)}. Give its own data, or {anew}."
            )
        found = changes.differences(self.folder.read_listing(), listing)
        if not accepted:
            raise AnchorkitError(
                f"The run to resume was trained on other boxes: there is now {found}. Add --accept-changes "
                f"to go on with this data, or {anew}."
            )
        self.log(f"Going on with changed data: {found}.")
        if "val" not in self.dataset.splits:
            warnings.warn(
                "Held-out images are drawn afresh, so some were trained on and AP flatters.", stacklevel=4
            )


def _source(weights: ModelSource | None, config: StrPath | None, names: Names) -> Run | None:
    if weights is None:
        return None
    source = open_model(weights, config, names, "cpu", partial=True)
    if not isinstance(source.detector.network, Graph | None):
        raise AnchorkitError(
            "weights takes a run, darknet's weights or a YOLOv5 checkpoint. Fine-tune a live model in its "
            "own trainer, after anchorkit.patch(model)."
        )
    return source


def _first_settings(
    given: dict[str, Any], recipe: Recipe, source: Run | None, weights: Any, *, keeps_recipe: bool
) -> Settings:
    """Return a new run's settings. A source fixes those that shape the network."""
    fixed: dict[str, Any] = {}
    if source:
        is_ours = source.detector.network is None
        for name in ("backbone", "width", *["architecture"] * (keeps_recipe or not is_ours)):
            fixed[name] = getattr(source.settings, name)
            if name in given and not (is_ours and given[name] == fixed[name]):
                raise AnchorkitError(f"--weights decides the network, so leave --{name} out.")
        fixed["weights"] = repr(weights) if isinstance(weights, Run) else str(weights)
    settings = checked_settings(given | fixed, None)
    return dataclasses.replace(settings, architecture=settings.architecture or default_architecture(recipe))


def checked_settings(given: dict[str, Any], resumed: Settings | None, *, finished: bool = False) -> Settings:
    known = [field.name for field in dataclasses.fields(Settings)]
    for name in given.keys() - known:
        raise AnchorkitError(f"Training has no setting {name!r}. {suggest(name, known)}")
    if resumed is None:
        return Settings(**given)
    if finished and given.get("epochs", 0) > resumed.epochs:
        resumed = dataclasses.replace(
            resumed, epochs=given["epochs"], patience=given.get("patience", resumed.patience)
        )
    for name, value in given.items():
        if value != (stored := getattr(resumed, name)):
            raise _changed(f"has --{name.replace('_', '-')} {stored}, not {value}")
    return resumed


def _manifest(training: Dataset, recipe: Recipe, settings: Settings) -> Manifest:
    names = training.class_names
    text = recipe_to_yaml(recipe.replace(name="custom", fitted_size=None), name_own_parts=True)
    return Manifest(
        class_names=names,
        category_ids=training.category_ids,
        settings=settings,
        data_digest=changes.digest(repr(names).encode(), training.boxes, training.labels, training.offsets),
        recipe_digest=changes.digest(text.encode()),
    )


def _detector(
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
    transfer.start_heads(detector)
    return detector


def _prepared(
    recipe: Recipe, training: Dataset, settings: Settings, team: Team, log: Log, progress: Progress
) -> Recipe:
    """Fit the anchors if asked to, and otherwise warn where they suit the data badly."""
    if settings.fit_anchors:  # Seeded, so every process finds the same anchors.
        if getattr(recipe.generator, "is_points", False):
            raise AnchorkitError(
                f"{recipe.name!r} has anchor points, which have no sizes to fit. Leave --fit-anchors out. "
                "`anchorkit fit` chooses their levels and input size."
            )
        images, jitter = divide(training, None, settings.seed), settings.jitter_for_fitting
        fitted = fit_on(images, recipe, scale_jitter=jitter, seed=settings.seed, progress=progress)
        log(fitted.summary)
        for warning in fitted.warnings if team.leads else ():
            warnings.warn(warning, stacklevel=3)
        return fitted.recipe
    if team.leads:
        sample = np.random.default_rng(settings.seed).permutation(len(training))[:_AUDITED_IMAGES]
        found = audit(training.subset(sample), recipe, advice=False)
        if found.missed > _MANY_MISSED * found.boxes or found.covered < _FEW_COVERED * found.boxes:
            remedy = "Try a larger --image-size" if recipe.rule.test == "centre" else "Add --fit-anchors"
            fates = {
                "get no anchor, so training never sees them": found.missed,
                "get only an anchor that fits them poorly": found.fallback,
            }
            shares = ", and ".join(
                f"{percent(count, found.boxes)} of the boxes {fate}" for fate, count in fates.items() if count
            )
            warnings.warn(
                f"{POOR_ANCHORS}: {shares}. {remedy}, or see why with `anchorkit audit`.", stacklevel=3
            )
    return recipe


def _changed(difference: str) -> AnchorkitError:
    return AnchorkitError(f"The run to resume {difference}. Give what it was started with, or another --out.")
