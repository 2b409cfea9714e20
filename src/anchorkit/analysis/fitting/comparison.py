"""The results of recipes that were trained alike, and whether their AP differs by more than seed noise."""

import math
import statistics
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from anchorkit.analysis.statistics import Gain, unpaired_gain
from anchorkit.recipes.recipe import Recipe
from anchorkit.text import ap_points
from anchorkit.tiling.plan import Tiling

JSON_VERSION = 1

TrainerName = Literal["anchorkit", "ultralytics"]


@dataclass(frozen=True, eq=False)
class Arm:
    """The runs of one recipe. AP is measured on the validation images, and goes from 0 to 1.

    Attributes:
        name: the recipe's name in the comparison.
        recipe: the recipe, with the dataset's class count.
        compute: its network's multiply-adds on the validation images, as a multiple of the first arm's.
        epochs: how long it trained. This is less than for other arms if a trial dropped it early.
        ap: each seed's mAP50-95.
        ap50: each seed's mAP50.
        seconds: each seed's training time.
        runs: each seed's run folder.
        trainer: whose trainer trained it.
        network: the network that was trained, in words.
        diverged: the seeds whose loss stopped being finite. They have no results, and the arm cannot win.
        tiling: the tiles that it was trained and scored on, or None for whole images.
    """

    name: str
    recipe: Recipe
    compute: float
    epochs: int
    ap: tuple[float, ...]
    ap50: tuple[float, ...]
    seconds: tuple[float, ...]
    runs: tuple[Path, ...]
    trainer: TrainerName = "anchorkit"
    network: str = ""
    diverged: tuple[int, ...] = ()
    tiling: Tiling | None = None

    @property
    def mean(self) -> float:
        """The mean mAP50-95 over the seeds, or NaN if every seed diverged."""
        return statistics.mean(self.ap) if self.ap else math.nan

    @property
    def spread(self) -> float | None:
        """The standard deviation of mAP50-95 over the seeds, or None with a single seed."""
        return statistics.stdev(self.ap) if len(self.ap) > 1 else None

    @property
    def best_run(self) -> Path:
        """The folder of the seed with the highest mAP50-95."""
        return self.runs[self.ap.index(max(self.ap))]

    def lead_over(self, other: "Arm") -> Gain:
        """Return how much higher this arm's mean AP is, and how much of that seed noise could explain."""
        return unpaired_gain(other.ap, self.ap)


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The outcome of `compare`, or of a trial.

    Attributes:
        arms: one for each recipe, in the order given. At least one did not diverge.
        notes: which networks and images were used, and other things worth knowing.
    """

    arms: tuple[Arm, ...]
    notes: tuple[str, ...]

    @property
    def finalists(self) -> list[Arm]:
        """The arms that trained longest without diverging, the best first."""
        stable = [arm for arm in self.arms if not arm.diverged]
        epochs = max(arm.epochs for arm in stable)
        return sorted((arm for arm in stable if arm.epochs == epochs), key=lambda arm: -arm.mean)

    @property
    def best(self) -> Arm:
        """The finalist with the highest mean AP, however small its lead."""
        return self.finalists[0]

    @property
    def winner(self) -> Arm | None:
        """The best arm if it leads every other finalist by more than noise, and otherwise None."""
        return None if self._tied_with_best() else self.best

    @property
    def verdict(self) -> str:
        """The outcome in a sentence or two."""
        diverged = "; ".join(arm.name for arm in self.arms if arm.diverged)
        return f"{self._ranking()} Training diverged for {diverged}." if diverged else self._ranking()

    def to_dict(self) -> dict[str, Any]:
        """Return the plain data that `anchorkit compare --json` prints."""
        arms = [
            {
                "name": arm.name,
                "trainer": arm.trainer,
                "network": arm.network,
                "compute": arm.compute,
                "tiles": arm.tiling and asdict(arm.tiling),
                "epochs": arm.epochs,
                "AP": arm.mean if arm.ap else None,
                "AP_spread": arm.spread,
                "AP_by_seed": list(arm.ap),
                "AP50_by_seed": list(arm.ap50),
                "seconds": list(arm.seconds),
                "runs": list(map(str, arm.runs)),
                "diverged": list(arm.diverged),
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

    def _ranking(self) -> str:
        best, *others = self.finalists
        if not others:
            if any(arm is not best and not arm.diverged for arm in self.arms):
                return f"{best.name} is best: the others fell far behind early."
            return f"Only {best.name} has a result."
        tied = self._tied_with_best()
        rival = (tied or others)[0]
        lead = best.lead_over(rival)
        margin = f'leads "{rival.name}" by {ap_points(lead.change)} mAP50-95'
        if len(best.ap) + len(rival.ap) < 3:
            return f"Undecided: {best.name} {margin}, but with one seed that may be luck. Use more seeds."
        margin += f", where seed noise explains up to {ap_points(lead.noise)}"
        if not tied:
            return f"{best.name} is best: it {margin}."
        if behind := "; ".join(arm.name for arm in others if arm not in tied):
            return f"No difference at the top: {best.name} {margin}. Clearly behind: {behind}."
        return f"No difference: {best.name} {margin}."

    def _tied_with_best(self) -> list[Arm]:
        best, *others = self.finalists
        return [arm for arm in others if not best.lead_over(arm).exceeds(0)]

    def __repr__(self) -> str:
        return f"Comparison({self.verdict!r})"
