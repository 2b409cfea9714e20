"""Telling whether a run's data is still what it was, and what has changed if not."""

import hashlib
from collections import Counter
from typing import Any

from anchorkit.data import Dataset
from anchorkit.data.class_names import listed
from anchorkit.text import counted

Listing = list[tuple[str, str]]
"""Each image's name, and a digest of its boxes."""


def digest(*parts: Any) -> str:
    return hashlib.sha256(b"".join(map(bytes, parts))).hexdigest()[:16]


def listing(dataset: Dataset) -> Listing:
    spans = zip(dataset.image_names, dataset.offsets[:-1].tolist(), dataset.offsets[1:].tolist(), strict=True)
    return [
        (name, digest(dataset.boxes[start:stop], dataset.labels[start:stop])) for name, start, stop in spans
    ]


def differences(before: Listing | None, now: Listing) -> str:
    """Return what has changed, in words. A run of format 1 has no listing."""
    gone, come = (
        dict.fromkeys(name for name, _ in Counter(first) - Counter(second))
        for first, second in ((before or now, now), (now, before or now))
    )
    groups = {
        "gone or unreadable": [name for name in gone if name not in come],
        "new": [name for name in come if name not in gone],
        "with other boxes": [name for name in gone if name in come],
    }
    parts = [
        f"{counted(len(names), 'image')} {how} ({listed(names)})" for how, names in groups.items() if names
    ]
    return "; ".join(parts) or "other boxes, or images in other splits"
