"""Which misses lie with the anchors. Small boxes are both hard and ill covered, so like is held to like."""

from typing import NamedTuple

import numpy as np

from anchorkit.analysis.audit.audit import Audit
from anchorkit.analysis.evaluation.scores import Mask

_BANDS_PER_OCTAVE = 2
_PEERS = 5  # the covered boxes that a band needs to say how boxes of its size can fare
_STANDARD_ERRORS = 2
_OF_SHAPE = "too-small", "too-large", "between-sizes", "aspect"


class Blame(NamedTuple):
    """Undetected boxes that are not covered, as (G,) masks: as many as a good anchor would likely recover.

    Attributes:
        proven: covered boxes of the same size are found more often, beyond noise.
        likely: no box of their size is covered, for want of an anchor of their shape.
        recalls: of the covered boxes and of the others, at equal sizes; None if no size has both.
    """

    proven: Mask
    likely: Mask
    recalls: tuple[float, float] | None


def blame_anchors(audit: Audit, found: Mask) -> Blame:
    covered, random = audit.verdicts == "covered", np.random.default_rng(0)
    bands = np.floor(_BANDS_PER_OCTAVE * np.log2(audit.sizes.clip(1e-3)))
    lack_a_shape = np.isin(audit.causes, _OF_SHAPE)
    usual = found[covered].mean() if covered.sum() >= _PEERS else 1.0
    proven, likely = np.zeros((2, len(found)), bool)
    compared, expected, seen, variance = 0, 0.0, 0, 0.0

    def shortfall(boxes: Mask, recall: float) -> np.ndarray:
        count = max(round(recall * boxes.sum() - found[boxes].sum()), 0)
        return random.permutation(np.flatnonzero(boxes & ~found))[:count]

    for band in np.unique(bands[~covered]):
        peers, others = covered & (bands == band), ~covered & (bands == band)
        if peers.sum() < _PEERS:
            likely[shortfall(others & lack_a_shape, usual)] = True
            continue
        recall, pooled, count = found[peers].mean(), found[bands == band].mean(), int(others.sum())
        proven[shortfall(others, recall)] = True
        compared, expected, seen = (
            compared + count,
            expected + recall * count,
            seen + int(found[others].sum()),
        )
        variance += count**2 * pooled * (1 - pooled) * (1 / count + 1 / peers.sum())
    proven &= expected - seen > _STANDARD_ERRORS * np.sqrt(variance)
    return Blame(proven, likely, (float(expected / compared), seen / compared) if compared else None)
