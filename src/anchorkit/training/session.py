"""`train`: from a dataset and a recipe to a run folder."""

import dataclasses
import hashlib
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from anchorkit.analysis.audit import audit
from anchorkit.analysis.fit import fit
from anchorkit.analysis.outcomes import Progress
from anchorkit.data import Dataset, read_dataset
from anchorkit.errors import AnchorkitError, suggest
from anchorkit.files import StrPath, check_output
from anchorkit.interop.configs import load_recipe
from anchorkit.recipes.file import recipe_to_yaml
from anchorkit.recipes.recipe import Recipe
from anchorkit.text import percent
from anchorkit.training.architectures import default_architecture
from anchorkit.training.detector import Detector
from anchorkit.training.extra import require_extra
from anchorkit.training.folder import Manifest, RunFolder
from anchorkit.training.hardware import Team, join_team
from anchorkit.training.loop import Loop
from anchorkit.training.settings import Settings
from anchorkit.training.splits import training_and_validation

_AUDITED_IMAGES = 300
_MANY_MISSED, _FEW_COVERED = 0.05, 0.5
_MAX_WORKERS = 8

Log = Callable[[str], None]


def train(
    data: Dataset | StrPath,
    recipe: Recipe | StrPath | None = None,
    *,
    out: StrPath,
    resume: bool = False,
    device: str | torch.device | None = None,
    workers: int | None = None,
    log: Log | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> list[dict[str, float]]:
    """Train a detector into the folder `out`, and return its metrics, a row for each epoch.

    Args:
        recipe: its class count is replaced by the dataset's. By default "retinanet", or the resumed run's.
        resume: continue the run in `out`. Whatever else is given must be as it was.
        device: by default a GPU, if there is one.
        workers: processes that load images. By default none on the CPU, and up to 8 beside a GPU.
        log: is given a line for each epoch, and the notes at the start.
        progress: is given a stage's name, the work done and the work in all.
        settings: fields of `Settings`, such as `epochs`, `backbone` and `fit_anchors`.
    """
    require_extra()
    folder = RunFolder(out)
    resumed = folder.read_manifest() if resume and folder.stage != "none" else None
    if resumed is None:
        folder.refuse_if_used()
        check_output(folder.manifest_file)
    chosen = resumed.settings if resumed else _settings(settings, None)
    if workers is not None and workers < 0:
        raise AnchorkitError(f"--workers is {workers}. Give 0 or more.")
    dataset = data if isinstance(data, Dataset) else read_dataset(data)
    training, validation, division = training_and_validation(dataset, chosen.seed)

    # A run that was stopped between its first two files has to be given its recipe again.
    has_recipe = resumed is not None and folder.recipe_file.exists()
    given = recipe if isinstance(recipe, Recipe) else load_recipe(recipe or "retinanet")
    given = given.replace(num_classes=len(dataset.class_names))
    if resumed is None:
        chosen = dataclasses.replace(chosen, architecture=chosen.architecture or default_architecture(given))
    manifest = Manifest(
        class_names=dataset.class_names,
        category_ids=dataset.category_ids,
        settings=chosen,
        data_digest=_digest(
            repr(dataset.class_names).encode(), training.boxes, training.labels, training.offsets
        ),
        recipe_digest=_digest(recipe_to_yaml(given.replace(name="custom"), name_own_parts=True).encode()),
    )
    if resumed and manifest.data_digest != resumed.data_digest:
        raise _changed("was trained on other boxes or classes")
    if resumed and (recipe or not has_recipe) and manifest.recipe_digest != resumed.recipe_digest:
        raise _changed("has another --recipe or --image-size")

    stored = folder.read_recipe(given if recipe else None) if has_recipe else None
    if resumed:
        chosen = _settings(settings, resumed.settings_for(stored or given))
        manifest.settings = chosen

    with (
        join_team(device) as team,
        torch.random.fork_rng([team.device] if team.device.type == "cuda" else []),
    ):
        if chosen.batch_size % team.size:
            raise AnchorkitError(
                f"--batch-size is the total, so make it a multiple of the {team.size} processes."
            )
        log = log if log and team.leads else _silent
        progress = progress if progress and team.leads else _silent
        if resume and not resumed:
            log(f"There is no run in {folder.path} to resume, so this one starts afresh.")
        log(division)
        used = stored or _prepared(given, training, chosen, team, log, progress)

        stage = folder.stage if resumed else "none"
        restores = stage in ("checkpointed", "finished")
        torch.manual_seed(chosen.seed)
        detector = Detector(
            used,
            chosen.backbone,
            pretrained=chosen.pretrained and not restores,
            freeze_stem=chosen.freeze_stem and chosen.pretrained,
            width=chosen.width,
            architecture=chosen.architecture,
        )
        # Every process has now looked at the folder, and none sees the leader's files as another run's.
        if len(set(team.gather(stage))) > 1:
            raise AnchorkitError(f"{folder.path}: differs between machines. Put the run on a shared disk.")
        if team.leads and not has_recipe:
            folder.begin(manifest, used)
        loop = Loop(detector, training, validation, chosen, folder, team, log, progress)
        if restores:
            loop.resume()
        if workers is None:
            workers = 0 if team.device.type == "cpu" else min(team.cores, _MAX_WORKERS)
        try:
            loop.run(workers)
        except AnchorkitError:
            if team.leads:
                folder.abandon_if_empty()
            raise
        return loop.state.history


def _settings(given: dict[str, Any], resumed: Settings | None) -> Settings:
    known = [field.name for field in dataclasses.fields(Settings)]
    for name in given.keys() - known:
        raise AnchorkitError(f"Training has no setting {name!r}. {suggest(name, known)}")
    if resumed is None:
        return Settings(**given)
    for name, value in given.items():
        if value != (stored := getattr(resumed, name)):
            raise _changed(f"has --{name.replace('_', '-')} {stored}, not {value}")
    return resumed


def _prepared(
    recipe: Recipe, training: Dataset, settings: Settings, team: Team, log: Log, progress: Progress
) -> Recipe:
    """Fit the anchors if asked to, and otherwise warn where they suit the data badly."""
    if settings.fit_anchors:  # Seeded, so every process finds the same anchors.
        jitter = min(settings.scale_jitter / (1 + settings.scale_jitter), 0.5)
        fitted = fit(training, recipe, scale_jitter=jitter, seed=settings.seed, progress=progress)
        log(fitted.summary)
        for warning in fitted.warnings if team.leads else ():
            warnings.warn(warning, stacklevel=3)
        return fitted.recipe
    if team.leads:
        sample = np.random.default_rng(settings.seed).permutation(len(training))[:_AUDITED_IMAGES]
        found = audit(training.subset(sample), recipe, advice=False)
        if found.missed > _MANY_MISSED * found.boxes or found.covered < _FEW_COVERED * found.boxes:
            remedy = "Try a larger --image-size" if recipe.rule.test == "centre" else "Add --fit-anchors"
            warnings.warn(
                f"These anchors suit the data badly: {percent(found.covered, found.boxes)} of the boxes are "
                f"covered, and {percent(found.missed, found.boxes)} are missed, which training never sees. "
                f"{remedy}, or see why with `anchorkit audit`.",
                stacklevel=3,
            )
    return recipe


def _digest(*parts: Any) -> str:
    return hashlib.sha256(b"".join(map(bytes, parts))).hexdigest()[:16]


def _changed(difference: str) -> AnchorkitError:
    return AnchorkitError(f"The run to resume {difference}. Give what it was started with, or another --out.")


def _silent(*_: object) -> None:
    pass
