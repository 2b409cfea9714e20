"""The trial: a fit's short list goes through training, and validation AP chooses."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from anchorkit.analysis.audit.audit import audit_on
from anchorkit.analysis.fitting.comparison import Arm, Comparison
from anchorkit.analysis.fitting.fit import Fit
from anchorkit.assign.atss import ATSSAssigner
from anchorkit.data import Dataset
from anchorkit.data.splits import FittingSplit, split_for_fitting
from anchorkit.errors import AnchorkitError
from anchorkit.files import StrPath
from anchorkit.interop.ultralytics.checkpoint import find_checkpoint
from anchorkit.progress import Progress
from anchorkit.recipes.recipe import Recipe
from anchorkit.text import ap_points, counted, option
from anchorkit.tiling.plan import Tiling, same_tiles
from anchorkit.tuning.budget import LEEWAY, with_choice
from anchorkit.tuning.runs import Job, Log, Runs, check_seeds
from anchorkit.tuning.trainer import Trainer

GIVEN = "as given"
"""The name of the arm that trains the given recipe unchanged."""

EPOCHS = 10
_MOST_IMAGES = 2000, 500  # for training and for validation

# After each of these shares of the epochs, only this many arms go on, and only those with this share of the
# best AP. Some recipes start slowly, so the first cut is the milder one.
_CUTS = (0.25, 3, 0.5), (0.5, 2, 0.75)
# The given recipe also goes on if it has this share of the best AP, or is within this much of it.
_GIVEN_SHARE = 0.85
_GIVEN_DISTANCE = 0.02
# A fine-tuned model also replaces the unchanged one if its worst seed beats the other's best by this much.
_CLEAR_GAP = 0.01
_TILE_NOTES = {  # By whether the trainer delivers its weights.
    False: "Arms on tiles train for as many steps as the others, and are scored on whole images.",
    True: "An epoch on tiles has all the tiles, so it has more steps. Every arm is scored on whole images.",
}


class Trial:
    """Trains a fit's candidates. It checks its arguments when it is made, before the slow work begins.

    If the trainer delivers its weights, every arm trains on all the images and to the last epoch. Otherwise
    the runs only rank the recipes, so they take a sample of the images and the weak ones are dropped early.
    """

    def __init__(
        self,
        dataset: Dataset,
        trainer: Trainer,
        folder: StrPath,
        minutes: float,
        seeds: int,
        devices: Sequence[str] | str | None,
        log: Log | None,
        progress: Progress | None,
    ) -> None:
        check_seeds(seeds)
        if not (isinstance(minutes, int | float) and minutes > 0):
            raise AnchorkitError(f"{option('minutes')} is the trial's time limit, above 0, not {minutes!r}.")
        self._seconds = 60 * float(minutes)
        self._seeds = seeds
        self._trainer = trainer
        most_images = None if trainer.delivers_weights else _MOST_IMAGES
        self.runs = Runs(dataset, folder, [trainer], devices, log, progress, most_images)

    def fitting_split(self, share: float | None, seed: int) -> FittingSplit:
        """Return the images to fit the candidates to. No image that the runs are scored on is among them."""
        images = self.runs.whole_dataset
        split = split_for_fitting(images, share, seed)
        if "val" in split.fitting.splits:
            return split_for_fitting(images.split("train"), share, seed)
        return split

    def judge(self, fit: Fit, budget: float) -> Fit:
        """Return the fit with the trial's winner in the place of its recommendation."""
        runs = self.runs
        for name, recipe, tiling in _arms(fit, budget):
            runs.add(name, recipe, self._trainer, tiling)
        if len(runs.names) == 1 and not self._trainer.delivers_weights:
            return replace(fit, notes=(*fit.notes, "There is only one candidate, so nothing was trained."))

        with runs.opened(self._seeds):
            arms, is_finished = self._race(time.time() + self._seconds)
            stopped = (
                f"The time limit stopped the trial. Run it again to continue, or raise {option('minutes')}."
            )
            if not is_finished and all(arm.diverged for arm in arms):
                warning = f"{stopped} With no result yet, this recommendation rests on the labels alone."
                return replace(fit, warnings=(warning, *fit.warnings))
            if GIVEN not in runs.names:  # Compute is relative to the given recipe, and not to the first arm.
                unit = runs.multiply_adds(fit.before.recipe, self._trainer, fit.before.tiling)
                arms = [
                    replace(arm, compute=runs.multiply_adds(arm.recipe, self._trainer, arm.tiling) / unit)
                    for arm in arms
                ]
            comparison = runs.conclude(arms)
        outcome = self._outcome(fit, comparison)
        return outcome if is_finished else replace(outcome, warnings=(stopped, *outcome.warnings))

    def _race(self, deadline: float) -> tuple[list[Arm], bool]:
        """Return each arm's latest results that its rivals also have, and whether the race has ended."""
        runs = self.runs
        epochs = self._trainer.epochs
        arms: dict[str, Arm] = {}
        names = runs.names

        def advance(seeds: int, epoch: int) -> bool:
            runs.expect([Job(name, seed, epochs) for name in names for seed in range(self._seeds)])
            if not runs.train([Job(name, seeds - 1, epoch) for name in names], deadline):
                return False
            arms.update({name: runs.arm(name, seeds, epoch) for name in names})
            return True

        cuts = () if self._trainer.delivers_weights else _CUTS
        for share, places, least in cuts:
            if not advance(1, math.ceil(share * epochs)):
                return list(arms.values()), False
            names = _survivors([arms[name] for name in names], places, least)
        for seeds in range(1, self._seeds + 1):
            if not advance(seeds, epochs):
                return list(arms.values()), False
            names = [name for name in names if not arms[name].diverged]
            if len(names) < 2 or Comparison(tuple(arms.values()), ()).winner:
                break
        return list(arms.values()), True

    def _outcome(self, fit: Fit, comparison: Comparison) -> Fit:
        given = next((arm for arm in comparison.finalists if arm.name == GIVEN), None)
        chosen, reasons = _choose(comparison.best, given, self._trainer.delivers_weights)
        # The fit's notes after the first are about the candidate that the labels recommended.
        notes = fit.notes if fit.is_result(chosen.recipe, chosen.tiling) else fit.notes[:1]
        if chosen.recipe.has_points:  # Nothing was fitted to the labels.
            notes = notes[1:]
        after = audit_on(fit.before.dataset, chosen.recipe, chosen.tiling, self._trainer.name)
        fit = with_choice(fit, chosen.recipe, after)

        if any(arm.tiling for arm in comparison.arms):
            notes = (_TILE_NOTES[self._trainer.delivers_weights], *notes)
        result = f"validation mAP50-95 {ap_points(chosen.mean)} after {counted(chosen.epochs, 'epoch')}"
        if fit.kept_current:
            summary = f"Keep the recipe as it is: {result}."
        else:
            summary = f"The trial chose {chosen.name}, at {chosen.compute:.2f} times the compute: {result}"
            summary += f", against {ap_points(given.mean)} as given." if given else "."
        fit = replace(
            fit,
            summary=summary,
            notes=(comparison.verdict, *reasons, *comparison.notes, *notes),
            trial=comparison,
        )
        return self._with_checkpoint(fit, chosen) if self._trainer.delivers_weights else fit

    def _with_checkpoint(self, fit: Fit, chosen: Arm) -> Fit:
        """Add the checkpoint of the winner's best seed, or the starting model's if that scores higher."""
        fit = replace(fit, checkpoint=find_checkpoint(chosen.best_run))
        runs = self.runs
        [start] = runs.starting_scores.values()
        if start is None:
            return fit
        # A larger input or tiles can help without any training, and the winner has to beat that too.
        size = max(chosen.recipe.resize.input_size)
        same_input = start
        if chosen.tiling or size != self._trainer.starting_size:
            same_input = (
                self._trainer.starting_score(runs.dataset, runs.devices[0], size, chosen.tiling) or start
            )
        on_that_input = " on the winner's tiles" if chosen.tiling else f" at {size} px"
        if max(chosen.ap) >= max(start.ap, same_input.ap):
            scores = ap_points(start.ap)
            if same_input.ap != start.ap:
                scores += f", and {ap_points(same_input.ap)}{on_that_input}"
            return replace(fit, summary=f"{fit.summary} Before fine-tuning, the model scored {scores}.")

        input_helps = same_input.ap > start.ap
        recipe = fit.before.recipe.replace(image_size=size) if input_helps else fit.before.recipe
        tiling = chosen.tiling if input_helps else None
        score = f"{ap_points(max(start.ap, same_input.ap))} validation mAP50-95"
        if input_helps:
            score += on_that_input
        summary = (
            f"Fine-tuning did not help, so the result keeps your weights. They score {score}, and the best "
            f"fine-tuned ones only {ap_points(max(chosen.ap))}. Try more epochs or a lower learning rate."
        )
        return replace(
            with_choice(fit, recipe, audit_on(fit.before.dataset, recipe, tiling, self._trainer.name)),
            summary=summary,
            checkpoint=self._trainer.starting_checkpoint(chosen.best_run, size if input_helps else None),
        )


def _choose(best: Arm, given: Arm | None, accepts_clear_gap: bool) -> tuple[Arm, list[str]]:
    """Return the best arm, or the given recipe if the lead over it may be luck; and a note that says why."""
    if given is None or given is best or len(given.ap) < 2 or best.lead_over(given).exceeds(0):
        return best, []
    gap = min(best.ap) - max(given.ap)
    if accepts_clear_gap and gap >= _CLEAR_GAP:
        return best, [
            f"So few seeds prove little, but every run of {best.name} beat every run of the unchanged model "
            f"by {ap_points(gap)} or more, so it was chosen."
        ]
    return given, [f"The given recipe is kept, since the lead of {best.name} over it is within seed noise."]


def _survivors(arms: list[Arm], places: int, least: float) -> list[str]:
    """Return the names of the arms that go on after a cut."""
    stable = [arm for arm in arms if not arm.diverged]
    ranked = sorted(stable, key=lambda arm: -arm.mean)
    best = ranked[0].mean if ranked else 0.0
    return [
        arm.name
        for arm in stable
        if (arm in ranked[:places] and arm.mean >= least * best)
        or (arm.name == GIVEN and arm.mean >= min(_GIVEN_SHARE * best, best - _GIVEN_DISTANCE))
    ]


def _arms(fit: Fit, budget: float) -> Iterator[tuple[str, Recipe, Tiling | None]]:
    """Yield the name, the recipe and the tiles of each arm."""
    given = fit.before.recipe
    if budget * LEEWAY >= 1:
        yield GIVEN, given, fit.before.tiling
    first = fit.candidates[0]
    for candidate in fit.candidates:
        is_coarser = candidate.recipe.generator.strides[0] > first.recipe.generator.strides[0]
        if is_coarser and candidate.served <= first.served:
            continue  # It is listed because it is cheaper, and a trial looks only at AP.
        tiling = candidate.audit.tiling
        if candidate.recipe != given or not same_tiles(tiling, fit.before.tiling):
            yield candidate.name, candidate.recipe, tiling
        if given.rule.test == "iou":
            with suppress(AnchorkitError):  # ATSS may not suit the recipe's other parts.
                yield f"{candidate.name}, ATSS", candidate.recipe.replace(assigner=ATSSAssigner()), tiling
