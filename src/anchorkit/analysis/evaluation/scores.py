"""One source's detections, matched with the ground truth and explained."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from anchorkit.analysis.evaluation.ground_truth import GroundTruth
from anchorkit.analysis.evaluation.matching import IGNORED, TRUE_POSITIVE, MatchedDetections, match
from anchorkit.analysis.evaluation.pairs import MATCHING_IOU, are_oriented, areas, compared_boxes
from anchorkit.analysis.evaluation.precision import (
    ClassRanking,
    OperatingPoint,
    coco_metrics,
    operating_point,
)
from anchorkit.analysis.evaluation.probiou import probiou_metrics
from anchorkit.analysis.evaluation.reasons import (
    DETECTION_KINDS,
    FOUND,
    LOW_SCORE,
    OUTCOMES,
    WRONG_ANGLE,
    Explanation,
    explain,
)
from anchorkit.analysis.evaluation.split_detections import SplitDetections
from anchorkit.data import Dataset
from anchorkit.detections import Detections
from anchorkit.geometry.oriented import iou
from anchorkit.geometry.size_bands import SIZE_BANDS, SIZE_EDGES

if TYPE_CHECKING:
    from anchorkit.analysis.audit.result import Audit
    from anchorkit.analysis.evaluation.tile_chooser import TileChooser

Groups = dict[str, NDArray[np.int64]]
"""The rows of each group that has any, by the group's name."""

Mask = NDArray[np.bool_]

_FEWEST_MIRRORED = 5  # boxes


def groups_of(codes: NDArray[np.int64], names: Sequence[str]) -> Groups:
    """Group rows by their codes, which index `names`."""
    order = np.argsort(codes, kind="stable")
    present, starts = np.unique(codes[order], return_index=True)
    return {
        names[code]: rows for code, rows in zip(present.tolist(), np.split(order, starts[1:]), strict=False)
    }


@dataclass(frozen=True, eq=False)
class Scores:
    """The metrics and the errors of one source. Arrays are (G,) for `dataset`, or (D,) for `detections`.

    AP is measured on the source's validation output. All else describes what it gives in use.

    Attributes:
        audit: what training offered each box, if the recipe is known.
        given_threshold: the user's confidence threshold, or None for the one with the best F1.
        tile_chooser: says which tiles training on this data would take, if the recipe is known.
    """

    source: SplitDetections
    truth: GroundTruth
    audit: "Audit | None"
    given_threshold: float | None
    tile_chooser: "TileChooser | None" = None

    @property
    def dataset(self) -> Dataset:
        """The images and boxes that are scored."""
        return self.truth.dataset

    @property
    def oriented(self) -> bool:
        """Whether IoU is that of oriented boxes. Otherwise any angles gave way to the enclosing boxes."""
        return are_oriented(self.dataset, self.source.detections)

    @cached_property
    def labelled_boxes(self) -> NDArray[np.float64]:
        """The ground truth as it is scored: (G, 5) if `oriented`, and otherwise (G, 4) xyxy."""
        return compared_boxes(self.dataset, self.detections)[1]

    @cached_property
    def detected_boxes(self) -> NDArray[np.float64]:
        """The boxes of `detections`, in the same form."""
        return compared_boxes(self.dataset, self.detections)[0]

    @cached_property
    def matched_for_ap(self) -> MatchedDetections:
        """The validation output, matched."""
        return match(self.truth, self.source.detections, self.source.cap)

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """COCO's figures, as `coco_metrics` gives them, and those of `probiou_metrics`."""
        ranking = self._ranking if self.source.deployed is None else None
        figures = coco_metrics(self.dataset, self.matched_for_ap, self.source.classes, ranking)
        return figures | probiou_metrics(self.truth.labelled, self.source.detections)

    @cached_property
    def matched(self) -> MatchedDetections:
        """The output in use, matched."""
        if self.source.deployed is None:
            return self.matched_for_ap
        return match(self.truth, self.source.deployed, self.source.cap)

    @property
    def detections(self) -> Detections:
        """The detections of `matched`."""
        return self.matched.detections

    @cached_property
    def best_f1(self) -> OperatingPoint:
        """The operating point with the best F1."""
        return self._operating_point(slice(None), len(self.dataset.boxes), None)

    @cached_property
    def operating(self) -> OperatingPoint:
        """The operating point at the threshold in use."""
        if self.given_threshold is None:
            return self.best_f1
        return self._operating_point(slice(None), len(self.dataset.boxes), self.given_threshold)

    @cached_property
    def operating_by_class(self) -> dict[str, tuple[OperatingPoint, OperatingPoint]]:
        """For each class that has a box, its point at the threshold in use and at its own best F1."""
        detections = groups_of(self.detections.labels, self.dataset.class_names)
        return {
            name: (
                self._operating_point(detections.get(name, []), len(rows), self.operating.score_threshold),
                self._operating_point(detections.get(name, []), len(rows), None),
            )
            for name, rows in self.by_class.items()
        }

    @cached_property
    def explanation(self) -> Explanation:
        """The outcome of each box and the kind of each false positive, as codes."""
        source = self.source
        uncapped = source.detections if source.deployed is None else source.deployed
        return explain(self.truth, self.matched, self.operating.score_threshold, uncapped, source.cutoffs)

    @cached_property
    def outcomes(self) -> NDArray[np.str_]:
        """(G,) "found", or the reason why the box is undetected."""
        return np.array(OUTCOMES)[self.explanation.outcomes]

    @cached_property
    def found(self) -> Mask:
        """(G,) whether each box is detected at the threshold in use."""
        return np.asarray(self.explanation.outcomes == FOUND)

    def false_positives(self, kind: str) -> Mask:
        """Return (D,) whether each detection is a false positive of this kind, at the threshold in use."""
        confident = self.detections.scores >= self.operating.score_threshold
        return np.asarray(confident & (self.explanation.kinds == DETECTION_KINDS.index(kind)))

    @cached_property
    def has_mirrored_angles(self) -> bool:
        """Whether the detections' angles are the labels' mirrored, as counter-clockwise ones are."""
        if not self.oriented:
            return False
        nearest = self.explanation.nearest
        rows = np.flatnonzero(nearest >= 0)
        mirrored = self.detected_boxes[nearest[rows]] * (1, 1, 1, 1, -1)
        would_match = iou(mirrored, self.labelled_boxes[rows]) >= MATCHING_IOU
        outcomes = self.explanation.outcomes[rows]
        is_turned = outcomes == WRONG_ANGLE
        gained = np.count_nonzero(is_turned & would_match)
        lost = np.count_nonzero(np.isin(outcomes, (FOUND, LOW_SCORE)) & ~would_match)
        # Angles that are merely poor gain as much from a mirror as they lose, and most stay wrong.
        return bool(gained >= 3 * lost + _FEWEST_MIRRORED and 2 * gained > is_turned.sum())

    @cached_property
    def confusions(self) -> dict[tuple[int, int], int]:
        """The counts of wrong-class detections by (true label, detected label), the commonest first."""
        wrong = self.false_positives("wrong-class")
        true_labels = self.dataset.labels[self.explanation.targets[wrong]]
        pairs, counts = np.unique(
            np.column_stack([true_labels, self.detections.labels[wrong]]), axis=0, return_counts=True
        )
        return {tuple(pairs[row].tolist()): int(counts[row]) for row in np.argsort(-counts, kind="stable")}

    @cached_property
    def sizes(self) -> NDArray[np.float32]:
        """(G,) √area, in input pixels if the recipe is known, and otherwise in the image's own."""
        return self.audit.sizes if self.audit else np.sqrt(areas(self.labelled_boxes.astype(np.float32)))

    @cached_property
    def by_class(self) -> Groups:
        """The boxes of each class."""
        return groups_of(self.dataset.labels, self.dataset.class_names)

    @cached_property
    def by_size(self) -> Groups:
        """The boxes of each band of `sizes`."""
        return groups_of(np.digitize(self.sizes, SIZE_EDGES), SIZE_BANDS)

    @cached_property
    def ap50_in_use(self) -> float:
        """The mAP50 of the output in use, from which corrected errors are measured."""
        return float(self.metrics["AP50"] if self.source.deployed is None else self.curves().mean())

    def curves(self, recovered: Mask | None = None, removed: Mask | None = None) -> NDArray[np.float64]:
        """Return (C, 101) precisions at IoU 0.5 for the classes of `by_class`, perhaps with errors corrected.

        Args:
            recovered: (G,) undetected boxes to count as detected, ahead of every real detection.
            removed: (D,) detections to leave out.
        """
        rows = np.flatnonzero([] if recovered is None else recovered)
        ignored = np.isin(self.matched.boxes, rows)
        if removed is not None:
            ignored |= removed
        states = np.append(self.matched.states_at_50, np.full(len(rows), TRUE_POSITIVE, np.int8))
        states[np.flatnonzero(ignored)] = IGNORED
        labels = self.dataset.labels
        precision, _ = self._ranking.led_by(labels[rows], len(self.detections)).curves(states[None], labels)
        return precision[:, 0]

    @cached_property
    def _ranking(self) -> ClassRanking:
        return ClassRanking.of(self.dataset, self.detections)

    def _operating_point(self, rows: Any, boxes: int, threshold: float | None) -> OperatingPoint:
        return operating_point(
            self.detections.scores[rows], self.matched.states_at_50[rows], boxes, threshold
        )
