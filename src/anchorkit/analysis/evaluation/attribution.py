"""Which undetected boxes can be attributed to the anchors.

Small boxes are both hard to detect and poorly covered, so boxes are compared only with others of their size.
If poorly anchored boxes have a lower recall than covered ones, the gap is attributed to the anchors.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anchorkit.analysis.evaluation.scores import Mask

if TYPE_CHECKING:
    from anchorkit.analysis.audit.result import Audit

_BANDS_PER_OCTAVE = 2
_FEWEST_COVERED = 5  # A band needs so many covered boxes to show what recall boxes of its size can reach.
_STANDARD_ERRORS = 2
_SHAPE_CAUSES = "too-small", "too-large", "between-sizes", "aspect"


class Attribution(NamedTuple):
    """As many of the undetected, uncovered boxes as good anchors would probably recover.

    Attributes:
        significant: (G,) those in bands where covered boxes are detected more often, beyond noise.
        likely: (G,) those in bands with too few covered boxes to compare, if no anchor has their shape.
        recalls: the recall of the covered boxes and of the others at equal sizes; None if no band has both.
    """

    significant: Mask
    likely: Mask
    recalls: tuple[float, float] | None

    @property
    def boxes(self) -> Mask:
        """(G,) all the boxes that are attributed to the anchors."""
        return self.significant | self.likely


def attribute_to_anchors(audit: "Audit", found: Mask) -> Attribution:
    """Compare the recall of covered and uncovered boxes in each size band. `found` is (G,)."""
    random = np.random.default_rng(0)
    covered = audit.verdicts == "covered"
    bands = np.floor(_BANDS_PER_OCTAVE * np.log2(audit.sizes.clip(1e-3)))
    lacks_a_shape = np.isin(audit.causes, _SHAPE_CAUSES)
    overall_recall = found[covered].mean() if covered.sum() >= _FEWEST_COVERED else 1.0

    def shortfall(boxes: Mask, recall: float) -> NDArray[np.int64]:
        """Draw as many of the undetected `boxes` as it would take to bring them up to `recall`."""
        count = max(round(recall * boxes.sum() - found[boxes].sum()), 0)
        return random.permutation(np.flatnonzero(boxes & ~found))[:count]

    significant = np.zeros(len(found), bool)
    likely = np.zeros(len(found), bool)
    compared = detected = 0
    expected = variance = 0.0
    for band in np.unique(bands[~covered]):
        in_band = bands == band
        peers = covered & in_band
        uncovered = ~covered & in_band
        if peers.sum() < _FEWEST_COVERED:
            likely[shortfall(uncovered & lacks_a_shape, overall_recall)] = True
            continue
        recall = found[peers].mean()
        significant[shortfall(uncovered, recall)] = True
        count = int(uncovered.sum())
        compared += count
        expected += recall * count
        detected += int(found[uncovered].sum())
        pooled = found[in_band].mean()
        variance += count**2 * pooled * (1 - pooled) * (1 / count + 1 / peers.sum())
    significant &= expected - detected > _STANDARD_ERRORS * np.sqrt(variance)
    recalls = (float(expected / compared), detected / compared) if compared else None
    return Attribution(significant, likely, recalls)
