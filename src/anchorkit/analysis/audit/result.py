"""The result of an audit: which boxes a recipe trains on, which it does not, and why."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from anchorkit import notebook
from anchorkit.analysis.audit import causes
from anchorkit.analysis.audit.advice import Advice
from anchorkit.analysis.audit.ceiling import Ceiling, ceiling_of
from anchorkit.analysis.audit.outcomes import COVERED, MISSED, VERDICTS, Outcomes
from anchorkit.analysis.audit.tally import Tally, tally, tally_by
from anchorkit.analysis.audit.tiles import (
    TileSummary,
)
from anchorkit.analysis.label_errors.problems import LabelProblems, find_label_problems
from anchorkit.analysis.match_rules import covered_means
from anchorkit.assign.assigner import MatchRule
from anchorkit.data import Dataset, Skipped
from anchorkit.data.dropped import Dropped, dropped_images
from anchorkit.data.oriented import boxes_for, enclosing_notice
from anchorkit.errors import AnchorkitError
from anchorkit.files import StrPath
from anchorkit.geometry.size_bands import SIZE_BANDS, SIZE_EDGES
from anchorkit.outputs import write_output
from anchorkit.recipes.recipe import Recipe
from anchorkit.text import option
from anchorkit.tiling.plan import Tiling

JSON_VERSION = 1
_EXAMPLES = 100


@dataclass(frozen=True)
class AnchorUse:
    """One cell anchor, in input pixels, and how often it is positive over the whole dataset."""

    level: int
    width: float
    height: float
    positives: int


@dataclass(frozen=True)
class LevelUse:
    """One level, and how often its anchors are positive over the whole dataset."""

    level: int
    stride: int
    anchors_per_image: float
    positives: int

    @property
    def name(self) -> str:
        """The level's key in `Audit.by_level`."""
        return f"{self.level} (stride {self.stride})"


@dataclass(frozen=True, eq=False, repr=False)
class Audit:
    """The result of running a recipe's real resize and assignment on every usable box of a dataset.

    Arrays have one entry for each of the G rows of `dataset.boxes`.

    Attributes:
        recipe: the recipe that was audited, with the dataset's class count.
        trainer: the framework whose data loader the audit follows, and in whose terms it gives advice.
        advice: remedies measured on a sample, or None if they were turned off or there are no boxes.
        tiles: the tiles and their cost, if each box has the verdict of its best tile.
    """

    dataset: Dataset
    recipe: Recipe
    _outcomes: Outcomes
    trainer: str | None = None
    advice: Advice | None = None
    tiles: TileSummary | None = None

    @property
    def tiling(self) -> Tiling | None:
        """The tiles that were audited, or None for whole images."""
        return self.tiles.tiling if self.tiles else None

    @cached_property
    def audited_boxes(self) -> NDArray[np.float32]:
        """(G, 4) xyxy in the images' pixels, or (G, 5) oriented boxes if the recipe is for those."""
        return boxes_for(self.dataset, self.recipe.oriented)

    @property
    def warnings(self) -> list[str]:
        """The dataset's warnings, and one if the recipe is for the other kind of box."""
        return [*self.dataset.warnings, *filter(None, [angle_notice(self.dataset, self.recipe)])]

    @property
    def images(self) -> int:
        """The number of images."""
        return len(self.dataset)

    @property
    def boxes(self) -> int:
        """The number of usable boxes. Together with `skipped`, they are all of the input's annotations."""
        return self.overall.boxes

    @property
    def covered(self) -> int:
        """The number of boxes with a positive anchor that passes the assigner's own test."""
        return self.overall.covered

    @property
    def fallback(self) -> int:
        """The number of boxes whose only positives are low-quality matches, or cells outside the box."""
        return self.overall.fallback

    @property
    def missed(self) -> int:
        """The number of unassigned boxes. They have no positive anchor, so training never sees them."""
        return self.overall.missed

    @property
    def skipped(self) -> dict[str, int]:
        """Annotations that are not usable boxes, by reason. `dataset.skipped` locates each."""
        return {str(reason): count for reason, count in self.dataset.skipped_counts.items()}

    @cached_property
    def dropped(self) -> list[Dropped]:
        """The images that YOLOv5's or Ultralytics' own loader leaves out for a line of their YOLO labels.

        Their boxes still have verdicts, which hold once the line is corrected.
        """
        return dropped_images(self.dataset, self.trainer)

    @property
    def dropped_boxes(self) -> int:
        """The usable boxes of the `dropped` images. That trainer never sees them."""
        return sum(image.boxes for image in self.dropped)

    @property
    def sharing(self) -> int:
        """Boxes that train an anchor together with another box, as YOLOv4 and v5 allow."""
        return int(self._outcomes.sharing.sum())

    @property
    def rule(self) -> MatchRule:
        """The recipe's matching rule. `reads_predictions` is off if a model was run."""
        return self._outcomes.rule

    @property
    def counted(self) -> str:
        """What `positives` counts: "positives", or "candidates" where a network picks among them."""
        return "candidates" if self.rule.reads_predictions else "positives"

    @property
    def crowded_out(self) -> int:
        """The minimum number of boxes that get no positive because others need the same candidates."""
        return int(self._outcomes.crowded_out.sum())

    @cached_property
    def label_problems(self) -> LabelProblems:
        """Duplicate boxes, one place with two classes, boxes that fill their image, and leaked images."""
        return find_label_problems(self.dataset)

    @cached_property
    def ceiling(self) -> Ceiling:
        """The boxes that even a perfect model cannot report: `over_cap` and `nms_merged`."""
        return ceiling_of(self.dataset, self.recipe, self.tiling)

    @property
    def mean_best_iou(self) -> float:
        """The mean of `best_iou`."""
        return self.overall.mean_best_iou

    @property
    def positives_per_box(self) -> float:
        """The mean of `positives`."""
        return self.overall.positives_per_box

    @property
    def anchors_per_image(self) -> float:
        """The mean number of anchors in an input, or in all the tiles of an image."""
        return float(self._outcomes.level_anchors.sum() / max(self.images, 1))

    @property
    def covered_means(self) -> str:
        """What a covered box has under this recipe, in words."""
        return covered_means(self.rule)

    @cached_property
    def verdicts(self) -> NDArray[np.str_]:
        """(G,) "covered", "fallback" or "missed"."""
        return np.array(VERDICTS)[self._outcomes.verdicts]

    @cached_property
    def causes(self) -> NDArray[np.str_]:
        """(G,) why each box is not covered, such as "too-small" or "stride"; "" where it is."""
        return np.array(causes.NAMES)[self._outcomes.causes]

    @property
    def neighbours(self) -> NDArray[np.int64]:
        """(G,) the row of the box that took each one's anchors, or -1."""
        return self._outcomes.neighbours

    @property
    def best_iou(self) -> NDArray[np.float32]:
        """(G,) the highest IoU with any anchor on the real grid that takes part in training."""
        return self._outcomes.best_iou

    @property
    def shape_iou(self) -> NDArray[np.float32]:
        """(G,) the highest IoU with centres aligned, which is what clustering shapes would report."""
        return self._outcomes.shape_iou

    @property
    def positives(self) -> NDArray[np.int64]:
        """(G,) how many anchors train on each box, or are its candidates: see `counted`."""
        return self._outcomes.positives

    @property
    def cell_centres(self) -> NDArray[np.int64]:
        """(G,) the cell centres of all levels inside each box, if the rule looks for them; else 0."""
        return self._outcomes.centres

    @property
    def crowded(self) -> NDArray[np.bool_]:
        """(G,) whether each box is in a cluster that has more boxes than candidates."""
        return self._outcomes.crowded

    @property
    def too_large(self) -> NDArray[np.bool_]:
        """(G,) whether each box is too large for the coder's bins, from every one of its anchors."""
        return self._outcomes.too_large

    @property
    def served(self) -> NDArray[np.bool_]:
        """(G,) whether each box is covered, and neither shares an anchor, is crowded out nor is too large."""
        outcomes = self._outcomes
        return (outcomes.verdicts == COVERED) & ~(
            outcomes.sharing | outcomes.crowded_out | outcomes.too_large
        )

    @property
    def levels(self) -> NDArray[np.int64]:
        """(G,) the level of each box's best anchor, or -1 where it overlaps none."""
        return self._outcomes.levels

    @property
    def sides(self) -> NDArray[np.float32]:
        """(G, 2) widths and heights in input pixels. For an oriented box, its own, with the longer first."""
        return self._outcomes.sides

    @cached_property
    def sizes(self) -> NDArray[np.float32]:
        """(G,) √area in input pixels."""
        return np.sqrt(self.sides.prod(axis=1))

    @cached_property
    def overall(self) -> Tally:
        """The tally of all boxes."""
        return tally(self._outcomes)

    @cached_property
    def by_class(self) -> dict[str, Tally]:
        """A tally for each class that has boxes."""
        return tally_by(self._outcomes, self.dataset.labels, self.dataset.class_names)

    @cached_property
    def by_size(self) -> dict[str, Tally]:
        """A tally for each band of `sizes`, such as "16-32"."""
        return self.by_bands_of(self.sizes)

    def by_bands_of(self, sizes: NDArray[np.float32]) -> dict[str, Tally]:
        """Return a tally for each band of other (G,) sizes in pixels, such as another audit's."""
        return tally_by(self._outcomes, np.digitize(sizes, SIZE_EDGES), SIZE_BANDS)

    @cached_property
    def by_level(self) -> dict[str, Tally]:
        """A tally for each of `levels`."""
        names = [*(level.name for level in self.level_use), "none"]
        return tally_by(self._outcomes, self.levels % len(names), names)

    @cached_property
    def by_cause(self) -> dict[str, dict[str, int]]:
        """Each cause's counts of "fallback" and "missed" boxes, the commonest first."""
        codes = self._outcomes.causes
        count = len(causes.NAMES)
        totals = np.bincount(codes, minlength=count).tolist()
        missed = np.bincount(codes[self._outcomes.verdicts == MISSED], minlength=count).tolist()
        return {
            causes.NAMES[code]: {"fallback": totals[code] - missed[code], "missed": missed[code]}
            for code in sorted(range(1, count), key=lambda code: -totals[code])
            if totals[code]
        }

    @cached_property
    def anchor_use(self) -> list[AnchorUse]:
        """Every cell anchor, in anchor order. Those with no positives never match."""
        tables = self.recipe.anchors().tables
        columns = (
            tables.layout[:, -1],
            tables.metrics[:, 4],
            tables.metrics[:, 5],
            self._outcomes.shape_positives,
        )
        return [AnchorUse(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]

    @cached_property
    def level_use(self) -> list[LevelUse]:
        """Every level, finest first. Those with no positives never match."""
        anchors = (self._outcomes.level_anchors / max(self.images, 1)).tolist()
        return [
            LevelUse(
                level, stride, anchors[level], sum(a.positives for a in self.anchor_use if a.level == level)
            )
            for level, stride in enumerate(self.recipe.generator.strides)
        ]

    def table(self, by: Literal["box", "class", "size", "level"] = "box") -> dict[str, Any]:
        """Return columns as `pandas.DataFrame` takes them, with a row for each box or for each group."""
        dataset = self.dataset
        if by == "box":
            oriented = zip(("cx", "cy", "w", "h", "angle"), self.audited_boxes.T, strict=False)
            return {
                "image": np.array(dataset.image_names, object)[dataset.box_images],
                "class": np.array(dataset.class_names, object)[dataset.labels],
                **dict(zip(("x1", "y1", "x2", "y2"), dataset.boxes.T, strict=True)),
                **dict(oriented if self.recipe.oriented else ()),
                **dict(zip(("input_width", "input_height"), self.sides.T, strict=True)),
                "verdict": self.verdicts,
                "cause": self.causes,
                "best_iou": self.best_iou,
                self.counted: self.positives,
            }
        groups = {"class": self.by_class, "size": self.by_size, "level": self.by_level}
        if by not in groups:
            raise AnchorkitError(f"A table is by 'box', 'class', 'size' or 'level', not {by!r}.")
        rows = [{by: name, **asdict(counts)} for name, counts in groups[by].items()]
        return {key: [row[key] for row in rows] for key in (rows[0] if rows else [by])}

    def save_report(self, path: StrPath) -> None:
        """Write the HTML page that `--report` writes."""
        write_output(path, self._page(), inputs=self.dataset.sources)

    def _repr_html_(self) -> str:
        return notebook.framed(self._page())

    def _page(self) -> str:
        from anchorkit.report.audit.page import audit_page

        return audit_page([self], "the dataset")

    def to_dict(self) -> dict[str, Any]:
        """Return the plain data that `anchorkit audit --json` prints."""
        tables = {"by_class": self.by_class, "by_size": self.by_size, "by_level": self.by_level}
        return {
            "anchorkit_audit": JSON_VERSION,
            "recipe": self.recipe.name,
            "oriented": self.recipe.oriented,
            "input_size": list(self.recipe.resize.input_size),
            "covered_means": self.covered_means,
            "counted": self.counted,
            "images": self.images,
            "tiles": self.tiles and asdict(self.tiles),
            **asdict(self.overall),
            "skipped": self.skipped,
            "sharing": self.sharing,
            "crowded_out": self.crowded_out,
            "too_large": int(self.too_large.sum()),
            "over_cap": self.ceiling.over_cap,
            "nms_merged": self.ceiling.nms_merged,
            "anchors_per_image": self.anchors_per_image,
            **{key: {name: asdict(row) for name, row in table.items()} for key, table in tables.items()},
            "by_cause": self.by_cause,
            "level_use": [asdict(level) for level in self.level_use],
            "anchor_use": [asdict(anchor) for anchor in self.anchor_use],
            "missed_examples": [self._example(row) for row in largest_missed(self, _EXAMPLES)],
            "skipped_examples": [
                {
                    "reason": str(record.reason),
                    "location": record.location,
                    "image": record.image,
                    "detail": record.detail,
                }
                for record in first_skipped(self.dataset, _EXAMPLES)
            ],
            "dropped_boxes": self.dropped_boxes,
            "dropped_images": [image._asdict() for image in self.dropped],
            "label_problems": self.label_problems.counts,
            "label_problem_examples": [
                problem._asdict() for problem in self.label_problems.examples(_EXAMPLES)
            ],
            "advice": self.advice and self.advice.to_dict(),
            "warnings": self.warnings,
        }

    def _example(self, row: int) -> dict[str, Any]:
        dataset = self.dataset
        neighbour = int(self.neighbours[row])
        return {
            "location": dataset.box_location(row),
            "image": dataset.image_names[dataset.box_images[row]],
            "class": dataset.class_names[dataset.labels[row]],
            "box": dataset.boxes[row].tolist(),
            **({"oriented_box": self.audited_boxes[row].tolist()} if self.recipe.oriented else {}),
            "cause": causes.NAMES[self._outcomes.causes[row]],
            "neighbour": dataset.box_location(neighbour) if neighbour >= 0 else None,
        }

    def __repr__(self) -> str:
        verdicts = f"{self.covered} covered, {self.fallback} fallback, {self.missed} unassigned"
        return f"Audit({self.recipe.name!r}, {self.images} images, {self.boxes} boxes: {verdicts})"


def angle_notice(dataset: Dataset, recipe: Recipe) -> str:
    """Return what to say if only one of the labels and the recipe is oriented, or else ""."""
    if recipe.oriented:
        is_upright = dataset.oriented_boxes is None and len(dataset.boxes)
        return "The labels have no angles, so every box is audited at an angle of 0." if is_upright else ""
    notice = enclosing_notice(dataset, f"The recipe {recipe.name}")
    return notice and f"{notice} To audit the rotated boxes, give {option('recipe', 'yolov8-obb')}."


def largest_missed(audit: Audit, limit: int) -> list[int]:
    """Return the rows of the largest unassigned boxes, which are the most surprising."""
    rows = np.flatnonzero(audit.verdicts == "missed")
    return rows[np.argsort(-audit.sizes[rows], kind="stable")[:limit]].tolist()


def first_skipped(dataset: Dataset, limit: int) -> list[Skipped]:
    """Return the first records of each reason, so that a common one never hides a rare one."""
    by_reason: dict[str, list[Skipped]] = {}
    for record in dataset.skipped:
        by_reason.setdefault(record.reason, []).append(record)
    return [record for records in by_reason.values() for record in records[:limit]]
