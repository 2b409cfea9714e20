"""Recipes that were trained alike, and whether their validation AP differs by more than seeds make it."""

import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anchorkit.analysis.statistics import Gain, unpaired_gain
from anchorkit.recipes.recipe import Recipe

JSON_VERSION = 1


@dataclass(frozen=True, eq=False)
class Arm:
    """One recipe's runs. AP is on the validation images after `epochs` epochs, from 0 to 1.

    Attributes:
        compute: its multiply-adds, as a multiple of the first recipe's.
        epochs: fewer than the others' if a trial dropped it.
        ap, ap50, seconds, runs: for each seed.
    """

    name: str
    recipe: Recipe
    compute: float
    epochs: int
    ap: tuple[float, ...]
    ap50: tuple[float, ...]
    seconds: tuple[float, ...]
    runs: tuple[Path, ...]

    @property
    def mean(self) -> float:
        return statistics.mean(self.ap)

    @property
    def spread(self) -> float | None:
        """The standard deviation of AP over the seeds; None with one seed."""
        return statistics.stdev(self.ap) if len(self.ap) > 1 else None

    def lead_over(self, other: "Arm") -> Gain:
        return unpaired_gain(other.ap, self.ap)


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The arms in the order given. `notes` say which images were used, and what else is worth knowing."""

    arms: tuple[Arm, ...]
    notes: tuple[str, ...]

    @property
    def finalists(self) -> list[Arm]:
        """The arms that trained longest, the best first."""
        epochs = max(arm.epochs for arm in self.arms)
        return sorted((arm for arm in self.arms if arm.epochs == epochs), key=lambda arm: -arm.mean)

    @property
    def best(self) -> Arm:
        """The finalist of the highest mean AP, however small its lead."""
        return self.finalists[0]

    @property
    def winner(self) -> Arm | None:
        """The best arm, if it leads every other finalist by more than noise."""
        return None if self._ties() else self.best

    @property
    def verdict(self) -> str:
        best, *others = self.finalists
        if not others:
            return f"{best.name} is best: the others fell far behind early."
        ties = self._ties()
        rival = (ties or others)[0]
        lead = best.lead_over(rival)
        margin = f"{best.name} leads {rival.name} by {100 * lead.change:.1f} AP"
        if len(best.ap) + len(rival.ap) < 3:
            return f"Undecided: {margin}, but one seed cannot tell that from luck. Give more --seeds."
        margin += f", where seeds alone explain up to {100 * lead.noise:.1f}"
        if not ties:
            return f"{best.name} is best: {margin.replace(best.name, 'it', 1)}."
        behind = [arm.name for arm in others if arm not in ties]
        return f"No difference{' at the top' * bool(behind)}: {margin}." + (
            f" Clearly behind: {'; '.join(behind)}." if behind else ""
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the plain data that `anchorkit compare --json` prints."""
        arms = [
            {
                "name": arm.name,
                "compute": arm.compute,
                "epochs": arm.epochs,
                "AP": arm.mean,
                "AP_spread": arm.spread,
                "AP_by_seed": list(arm.ap),
                "AP50_by_seed": list(arm.ap50),
                "seconds": list(arm.seconds),
                "runs": list(map(str, arm.runs)),
            }
            for arm in self.arms
        ]
        return {
            "anchorkit_compare": JSON_VERSION,
            "verdict": self.verdict,
            "winner": self.winner and self.winner.name,
            "arms": arms,
            "notes": list(self.notes),
        }

    def _ties(self) -> list[Arm]:
        best, *others = self.finalists
        return [arm for arm in others if not best.lead_over(arm).exceeds(0)]

    def __repr__(self) -> str:
        return f"Comparison({self.verdict!r})"
