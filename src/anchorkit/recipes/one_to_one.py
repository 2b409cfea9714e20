"""A second head that learns one anchor for each box, so that inference needs no NMS."""

from dataclasses import dataclass, field, replace
from typing import Self

from anchorkit.assign.assigner import Assigner
from anchorkit.assign.dynamic import TaskAlignedAssigner
from anchorkit.part import Fraction, Part, with_coarser_level, with_finer_level, with_levels


@dataclass(frozen=True)
class OneToOne(Part):
    """The one-to-one head of YOLOv10 and YOLO26. It shares the recipe's coder and criterion.

    Attributes:
        first_share, last_share: its share of the loss in the first epoch and in the last, and a straight line
            between them. The one-to-many head has the rest.
    """

    assigner: Assigner = field(default_factory=lambda: TaskAlignedAssigner(7, keep_best=True))
    first_share: Fraction = 0.2
    last_share: Fraction = 0.9

    def share(self, progress: float) -> float:
        """Return its share of the loss, when `progress` runs from 0 in the first epoch to 1 in the last."""
        return self.first_share + (self.last_share - self.first_share) * min(max(progress, 0), 1)

    def with_finer_level(self) -> Self:
        return replace(self, assigner=with_finer_level(self.assigner))

    def with_coarser_level(self) -> Self:
        return replace(self, assigner=with_coarser_level(self.assigner))

    def with_levels(self, kept: slice) -> Self:
        return replace(self, assigner=with_levels(self.assigner, kept))
