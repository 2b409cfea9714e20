"""Which images a fit sees, and which judge it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from anchorkit.data import Dataset

FEWEST_IMAGES = 20
"""With fewer images that have boxes, none is held out."""

_FEWEST_HELD_OUT, _MOST_HELD_OUT = 5, 5000
_USUAL_SHARE = 0.25


class Division(NamedTuple):
    whole: Dataset
    fitting: Dataset
    judging: Dataset
    held_out: bool
    description: str

    @property
    def units(self) -> NDArray[np.int64]:
        """(G,) for each judging box, the group of those that are not independent of it.

        That is its image. A handful of images would make any gain look like noise, so there it is itself.
        """
        return self.judging.box_images if self.held_out else np.arange(len(self.judging.boxes))


def divide(dataset: Dataset, share: float | None, seed: int) -> Division:
    """Hold out this `share` of the images; by default, the validation split or else a quarter."""
    has_boxes = np.diff(dataset.offsets) > 0
    usable = np.random.default_rng(seed).permutation(np.flatnonzero(has_boxes))
    if len(usable) < FEWEST_IMAGES:
        text = (
            f"Too few images have boxes to hold any out ({len(usable)}; it takes {FEWEST_IMAGES}). "
            "Before and after are measured on the boxes that were fitted to, so new images may gain less."
        )
        return Division(dataset, dataset, dataset, False, text)

    splits = np.array(dataset.image_splits)[usable]
    for name in ("val", "test") if share is None else ():
        fitting, judging = usable[splits == "train"], usable[splits == name]
        if len(fitting) >= FEWEST_IMAGES - _FEWEST_HELD_OUT and len(judging) >= _FEWEST_HELD_OUT:
            judging = judging[:_MOST_HELD_OUT]
            text = f"Fitted to {len(fitting):,} train images, and measured on {len(judging):,} {name} images."
            break
    else:
        count = (
            round(len(usable) * share) if share else min(round(len(usable) * _USUAL_SHARE), _MOST_HELD_OUT)
        )
        judging, fitting = np.split(usable, [np.clip(count, _FEWEST_HELD_OUT, len(usable) - 1)])
        text = f"Fitted to {len(fitting):,} images, and measured on {len(judging):,} others chosen at random."
    return Division(dataset, dataset.subset(np.sort(fitting)), dataset.subset(np.sort(judging)), True, text)
