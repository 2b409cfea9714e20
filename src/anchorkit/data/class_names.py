"""Matching one list of classes with another, by name."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

# darknet's list of COCO's classes has Pascal VOC's words for these.
_SYNONYMS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}


def same_classes(names: Sequence[str], others: Sequence[str]) -> NDArray[np.int64]:
    """Return each name's place among `others`, or -1. Letter case and spacing matter only for ties."""
    if tuple(names) == tuple(others):
        return np.arange(len(names))
    exact = {name: place for place, name in enumerate(others)}
    loose = {_plain(name): place for name, place in exact.items() if name not in names}
    return np.array([exact.get(name, loose.get(_plain(name), -1)) for name in names], np.int64)


def listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _plain(name: str) -> str:
    joined = re.sub(r"[\s_-]+", "", name.casefold())
    return _SYNONYMS.get(joined, joined)
