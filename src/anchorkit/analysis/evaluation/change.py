"""The difference between two sources on the same boxes: in AP, and in the boxes gained and lost."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anchorkit.analysis.evaluation.scores import Scores, groups_of
from anchorkit.text import ap_points

INTERVAL_NOTE = (
    "The 95% confidence interval is bootstrapped over images. It does not include the variation between "
    "training seeds, which can be larger. The compare command measures that."
)
_FEWEST_IMAGES = 5
_FIGURES = "AP", "AP50", "AP75", "AP_probiou", "AP50_probiou"


class Turnover(NamedTuple):
    """Of so many boxes, those that only the evaluated source detects, and those that only the other does."""

    boxes: int
    gained: int
    lost: int


@dataclass(frozen=True, eq=False)
class Change:
    """The change from `other` to `own`. Each is taken at its own confidence threshold."""

    own: Scores
    other: Scores
    own_name: str
    other_name: str

    @property
    def ap(self) -> float:
        """The change in mAP50-95, on a scale of 0 to 1."""
        return float(self.own.metrics["AP"] - self.other.metrics["AP"])

    @cached_property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval of `ap`."""
        from anchorkit.analysis.evaluation.bootstrap import ap_difference_interval  # Numba is slow to start.

        return ap_difference_interval(self.own.dataset, self.own.matched_for_ap, self.other.matched_for_ap)

    @property
    def within_noise(self) -> bool:
        """Whether the interval includes 0, or rests on too few images to be trusted."""
        return self.interval[0] <= 0 <= self.interval[1] or len(self.own.dataset) < _FEWEST_IMAGES

    @property
    def verdict(self) -> str:
        """Which of the two is better, in a sentence."""
        low, high = (ap_points(end, signed=True) for end in self.interval)
        difference = f"{ap_points(self.ap, signed=True)} mAP50-95"
        figures = f"{difference} (95% confidence interval {low} to {high})"
        if len(self.own.dataset) < _FEWEST_IMAGES:
            figures = f"{difference}, on too few images to tell"
        if self.within_noise:
            return f"The change from {self.other_name} to {self.own_name} is within noise: {figures}."
        direction = "better" if self.ap > 0 else "worse"
        return f"Beyond noise, {self.own_name} is {direction} than {self.other_name}: {figures}."

    @cached_property
    def turnover(self) -> dict[str, dict[str, Turnover]]:
        """The boxes gained and lost by "class", by "size" and, with a recipe, by the audit's "verdict".

        Where two recipes give a box different verdicts, its group is named like "fallback → covered".
        """
        groups = {"class": self.own.by_class, "size": self.own.by_size}
        if audits := [scores.audit for scores in (self.other, self.own) if scores.audit]:
            before, after = audits[0].verdicts, audits[-1].verdicts
            moves = np.where(before == after, before, np.char.add(np.char.add(before, " → "), after))
            names, codes = np.unique(moves, return_inverse=True)
            groups["verdict"] = groups_of(codes, names.tolist())
        return {by: {name: self._among(rows) for name, rows in table.items()} for by, table in groups.items()}

    def to_dict(self) -> dict[str, Any]:
        """Return the "against" part of the JSON."""
        return {
            "name": self.other_name,
            **{name: self.other.metrics[name] for name in _FIGURES if name in self.other.metrics},
            "score_threshold": self.other.operating.score_threshold,
            "change": self.ap,
            "interval": list(self.interval),
            "within_noise": self.within_noise,
            "verdict": self.verdict,
            "note": INTERVAL_NOTE,
            **self._among(slice(None))._asdict(),
            **{
                f"by_{by}": {name: row._asdict() for name, row in table.items()}
                for by, table in self.turnover.items()
            },
        }

    def _among(self, rows: NDArray[np.int64] | slice) -> Turnover:
        own, other = self.own.found[rows], self.other.found[rows]
        return Turnover(len(own), int((own & ~other).sum()), int((other & ~own).sum()))
