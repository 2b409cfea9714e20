"""One source's detections, matched with the labels and explained."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anchorkit.analysis.audit.audit import Audit
from anchorkit.analysis.evaluation.detected import Detected
from anchorkit.analysis.evaluation.matching import IGNORED, TRUE, Matches, match
from anchorkit.analysis.evaluation.precision import Operating, Ranking, coco_metrics, operating_point
from anchorkit.analysis.evaluation.reasons import DETECTION_KINDS, FOUND, OUTCOMES, Explanation, explain
from anchorkit.data import Dataset
from anchorkit.geometry.boxes import SIZE_BANDS, SIZE_EDGES

Groups = dict[str, NDArray[np.int64]]
"""The rows of each group that has any, by its name."""

Mask = NDArray[np.bool_]


def groups_of(codes: NDArray[np.int64], names: Sequence[str]) -> Groups:
    order = np.argsort(codes, kind="stable")
    present, starts = np.unique(codes[order], return_index=True)
    return {
        names[code]: rows for code, rows in zip(present.tolist(), np.split(order, starts[1:]), strict=False)
    }


@dataclass(frozen=True, eq=False)
class Scores:
    """Arrays are (G,) for the dataset's boxes, or (D,) for `matches.detections`."""

    detected: Detected
    audit: Audit | None
    given_threshold: float | None

    @property
    def dataset(self) -> Dataset:
        return self.detected.dataset

    @cached_property
    def matches(self) -> Matches:
        return match(self.dataset, self.detected.detections, self.detected.cap)

    @cached_property
    def metrics(self) -> dict[str, Any]:
        return coco_metrics(self.dataset, self.matches, self.detected.classes)

    @cached_property
    def best_f1(self) -> Operating:
        return self._operating(slice(None), len(self.dataset.boxes), None)

    @cached_property
    def operating(self) -> Operating:
        """At the threshold in use."""
        given = self.given_threshold
        return self.best_f1 if given is None else self._operating(slice(None), len(self.dataset.boxes), given)

    @cached_property
    def operating_by_class(self) -> dict[str, tuple[Operating, Operating]]:
        """Each class that has a box, at the threshold in use and at its own best."""
        own = groups_of(self.matches.detections.labels, self.dataset.class_names)
        return {
            name: (
                self._operating(own.get(name, []), len(rows), self.operating.score_threshold),
                self._operating(own.get(name, []), len(rows), None),
            )
            for name, rows in self.by_class.items()
        }

    @cached_property
    def explanation(self) -> Explanation:
        return explain(self.dataset, self.matches, self.operating.score_threshold, self.detected.full)

    @cached_property
    def outcomes(self) -> NDArray[np.str_]:
        """(G,) "found", or the reason."""
        return np.array(OUTCOMES)[self.explanation.outcomes]

    @cached_property
    def found(self) -> Mask:
        return np.asarray(self.explanation.outcomes == FOUND)

    def false(self, kind: str) -> Mask:
        """(D,) whether each is a false detection of this kind, at or above the threshold."""
        confident = self.matches.detections.scores >= self.operating.score_threshold
        return np.asarray(confident & (self.explanation.kinds == DETECTION_KINDS.index(kind)))

    @cached_property
    def confusions(self) -> dict[tuple[int, int], int]:
        """The counts of wrong-class detections by (the box's label, the detection's), commonest first."""
        wrong = self.false("wrong-class")
        pairs = [self.dataset.labels[self.explanation.targets[wrong]], self.matches.detections.labels[wrong]]
        kinds, counts = np.unique(np.column_stack(pairs), axis=0, return_counts=True)
        return {tuple(kinds[at].tolist()): int(counts[at]) for at in np.argsort(-counts, kind="stable")}

    @cached_property
    def sizes(self) -> NDArray[np.float32]:
        """(G,) √area in input pixels if there is a recipe, and otherwise in the image's own."""
        boxes = self.dataset.boxes
        return self.audit.sizes if self.audit else np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(axis=1))

    @cached_property
    def by_class(self) -> Groups:
        return groups_of(self.dataset.labels, self.dataset.class_names)

    @cached_property
    def by_size(self) -> Groups:
        return groups_of(np.digitize(self.sizes, SIZE_EDGES), SIZE_BANDS)

    def curves(self, found: Mask | None = None, without: Mask | None = None) -> NDArray[np.float64]:
        """Return (C, 101) precisions at IoU 0.5, for the classes of `by_class`.

        Args:
            found: (G,) undetected boxes to count as found, with the lowest score that passes the threshold.
            without: (D,) detections to leave out.
        """
        dataset, detections, boxes = self.dataset, self.matches.detections, self.matches.boxes
        rows = np.flatnonzero([] if found is None else found)
        dropped = np.isin(boxes, rows) | (False if without is None else without)
        states = np.append(np.where(dropped, IGNORED, self.matches.states[:, 0, 0]), [TRUE] * len(rows))
        ranking = Ranking.of(
            dataset,
            np.append(detections.images, dataset.box_images[rows]),
            np.append(detections.scores, [self.operating.score_threshold] * len(rows)),
            np.append(detections.labels, dataset.labels[rows]),
        )
        return ranking.curves(states[ranking.rows, None].astype(np.int8), dataset.labels)[0][:, 0]

    def _operating(self, rows: Any, boxes: int, threshold: float | None) -> Operating:
        scores, states = self.matches.detections.scores[rows], self.matches.states[rows, 0, 0]
        return operating_point(scores, states, boxes, threshold)
