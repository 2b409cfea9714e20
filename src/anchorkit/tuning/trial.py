"""The trial: a fit's short list goes through training, and the weak are dropped early."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from anchorkit import notebook
from anchorkit.analysis.audit.audit import audit
from anchorkit.analysis.fitting.comparison import Arm, Comparison
from anchorkit.analysis.fitting.fit import Fit
from anchorkit.assign.atss import ATSSAssigner
from anchorkit.data import Dataset
from anchorkit.errors import AnchorkitError
from anchorkit.files import StrPath
from anchorkit.progress import Progress
from anchorkit.recipes.recipe import Recipe
from anchorkit.text import counted
from anchorkit.tuning.budget import LEEWAY, UNKNOWN, with_choice
from anchorkit.tuning.compare import SEEDS_ONLY, check_seeds, saved
from anchorkit.tuning.runs import Job, Log, Runs

GIVEN = "as given"
EPOCHS = 10
_MOST_IMAGES = 2000, 500  # of training and of validation
# After each of these shares of the epochs, only so many arms go on, and only those with this share of the
# best AP. Some recipes start slowly, so the first cut is the milder.
_CUTS = (0.25, 3, 0.5), (0.5, 2, 0.75)
# The given recipe goes on beside them with this share, or within this much AP, so a trial seldom does harm.
_GIVEN_STAYS, _CLOSE = 0.85, 0.02


class Trial:
    """Checks what it is given at once, before the fit takes its time."""

    def __init__(
        self,
        dataset: Dataset,
        folder: StrPath,
        minutes: float,
        seeds: int,
        devices: Sequence[str] | str | None,
        settings: dict[str, Any],
        log: Log | None,
        progress: Progress | None,
    ) -> None:
        check_seeds(seeds)
        if not (isinstance(minutes, int | float) and minutes > 0):
            raise AnchorkitError(f"--minutes is the trial's time limit, above 0, not {minutes!r}.")
        if settings.get("fit_anchors"):
            raise AnchorkitError("A trial's anchors are fitted already. Leave fit_anchors out.")
        self._deadline: float = time.time() + 60 * float(minutes)
        self._seeds: int = seeds
        log = log or (print if notebook.in_notebook() else None)
        self._runs: Runs = Runs(
            dataset, folder, devices, {"epochs": EPOCHS, **settings}, log, progress, _MOST_IMAGES
        )
        self.scale_jitter: float = self._runs.settings.jitter_for_fitting

    def judge(self, fit: Fit, budget: float) -> Fit:
        """Return the fit with the trial's winner in the place of its recommendation."""
        runs = self._runs
        for name, recipe in _arms(fit, budget):
            runs.add(name, recipe)
        if len(runs.recipes) == 1:
            return replace(
                fit, notes=(*fit.notes[:-1], "There is only one candidate, so nothing was trained.")
            )
        arms, finished = self._race()
        again = "The time limit stopped the trial. The same command continues it; --minutes gives it longer."
        if not arms:
            warning = f"{again} No result is in yet, so this recommendation rests on the labels alone."
            return replace(fit, warnings=(warning, *fit.warnings))
        unit = 1.0 if GIVEN in arms else fit.candidates[0].compute
        listed = tuple(replace(arm, compute=arm.compute * unit) for arm in arms.values())
        comparison = saved(Comparison(listed, (runs.description, SEEDS_ONLY)), runs)

        chosen = comparison.best
        given = next((arm for arm in comparison.finalists if arm.name == GIVEN), None)
        if given and len(given.ap) > 1 and not chosen.lead_over(given).exceeds(0):
            chosen = given
        after = audit(fit.before.dataset, chosen.recipe, advice=False)
        # The notes after the first are of the recommended candidate.
        notes = [note for note in fit.notes if note != UNKNOWN][: None if chosen.recipe == fit.recipe else 1]
        fit = with_choice(fit, chosen.recipe, after)
        outcome = "Keep the recipe as it is" if fit.kept_current else f"The trial chose {chosen.name}"
        result = f"validation AP {100 * chosen.mean:.1f} after {counted(chosen.epochs, 'epoch')}"
        return replace(
            fit,
            summary=f"{outcome}: {result}.",
            notes=(*notes, comparison.verdict, *comparison.notes),
            warnings=fit.warnings if finished else (again, *fit.warnings),
            trial=comparison,
        )

    def _race(self) -> tuple[dict[str, Arm], bool]:
        """Return each arm's latest results that its rivals have too, and whether the race has ended."""
        runs, epochs = self._runs, self._runs.settings.epochs
        arms: dict[str, Arm] = {}
        names = list(runs.recipes)

        def advance(seeds: int, epoch: int) -> bool:
            done = runs.train([Job(name, seeds - 1, epoch) for name in names], self._deadline)
            arms.update({name: runs.arm(name, seeds, epoch) for name in names if done})
            return done

        for share, places, least in _CUTS:
            if not advance(1, math.ceil(share * epochs)):
                return arms, False
            names = _survivors([arms[name] for name in names], places, least)
            if len(names) == 1:
                return arms, advance(1, epochs)
        for seeds in range(1, self._seeds + 1):
            if not advance(seeds, epochs):
                return arms, False
            if Comparison(tuple(arms.values()), ()).winner:
                break
        return arms, True


def _survivors(arms: list[Arm], places: int, least: float) -> list[str]:
    ranked = sorted(arms, key=lambda arm: -arm.mean)
    best = ranked[0].mean
    return [
        arm.name
        for arm in arms
        if (arm in ranked[:places] and arm.mean >= least * best)
        or (arm.name == GIVEN and arm.mean >= min(_GIVEN_STAYS * best, best - _CLOSE))
    ]


def _arms(fit: Fit, budget: float) -> Iterator[tuple[str, Recipe]]:
    given = fit.before.recipe
    if budget * LEEWAY >= 1:
        yield GIVEN, given
    first = fit.candidates[0]
    for candidate in fit.candidates:
        coarser = candidate.recipe.generator.strides[0] > first.recipe.generator.strides[0]
        if coarser and candidate.served <= first.served:
            continue  # It is listed for its saving, and a trial looks only at AP.
        if candidate.recipe != given:
            yield candidate.name, candidate.recipe
        if given.rule.test == "iou":
            with suppress(AnchorkitError):  # It does not go with the recipe's other parts.
                yield f"{candidate.name}, ATSS", candidate.recipe.replace(assigner=ATSSAssigner())
