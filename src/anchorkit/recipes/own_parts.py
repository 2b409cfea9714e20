"""Placeholders for a user's own parts in a stored recipe, which keeps only their names and settings."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NoReturn

from anchorkit.errors import AnchorkitError
from anchorkit.part import Part
from anchorkit.predictions import HeadSpec

ONLY_FOR_TRAINING = "assigner", "box_loss", "criterion"


@dataclass(frozen=True)
class OwnPart(Part):
    """Stands in for a part that only training needs, so that a run can detect without it."""

    name: str
    settings: str = ""

    oriented = None  # It fits either kind of box.

    @classmethod
    def of(cls, part: Any) -> "OwnPart":
        if isinstance(part, OwnPart):
            return part
        # Any other object's text may hold its address, which would differ when the run resumes.
        return cls(type(part).__name__, repr(part) if dataclasses.is_dataclass(part) else "")

    def refuse(self, *_: Any) -> NoReturn:
        raise AnchorkitError(
            f"This needs your own {self.name}, and a run does not store code. In Python, pass the recipe "
            "that trained the run: load_run(folder, recipe=...)."
        )

    assign = per_pair = compute = head = refuse


@dataclass(frozen=True)
class OwnCriterion(OwnPart):
    """Stands in for a user's criterion, and takes the head's layout from the selector."""

    selector: Any = None

    def __post_init__(self) -> None:
        pass

    def head(self, num_classes: int) -> HeadSpec:  # type: ignore[override]
        spec: HeadSpec = self.selector.head(num_classes)
        return spec
