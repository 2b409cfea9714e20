"""Writes an audit's CSV, with a row for each box, skipped record and leaked image."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from anchorkit.analysis.audit.result import Audit
from anchorkit.report.audit.findings import goes_by_centres
from anchorkit.report.tables import csv_file
from anchorkit.text import inert

# With plain x1 to y2, a copy saved in the dataset's folder would be read as more annotations.
_COLUMNS = (
    *("recipe", "image", "location", "class", "verdict", "cause", "neighbour", "detail"),
    *("box_x1", "box_y1", "box_x2", "box_y2"),
    *("input_width", "input_height", "best_iou", "positives", "level", "candidates", "cell_centres"),
    "label_problem",
)
# Only if a recipe is oriented. The names are those of eval's file.
_ORIENTED_COLUMNS = "oriented_cx", "oriented_cy", "oriented_width", "oriented_height", "oriented_angle"
_ROWS_AT_ONCE = 50_000
_CROWDED = "more boxes than candidates in its cluster"
_TOO_LARGE = "too large for the bins"
_DETAILS = np.array(["", _CROWDED, _TOO_LARGE, f"{_CROWDED}; {_TOO_LARGE}"], object)


def boxes_csv(audits: Sequence[Audit]) -> bytes:
    """Return the file's content. Each box has a row for each audit."""
    columns = _COLUMNS + _ORIENTED_COLUMNS if any(audit.recipe.oriented for audit in audits) else _COLUMNS
    rows = chain(*map(_box_rows, audits), _skipped_rows(audits[0]), _leak_rows(audits[0]))
    return csv_file(columns, ([*row, *[""] * (len(columns) - len(row))] for row in rows))


def _skipped_rows(audit: Audit) -> Iterator[Sequence[object]]:
    for record in audit.dataset.skipped:
        cells = "", record.image, record.location, "", "skipped", record.reason, "", record.detail
        yield list(map(inert, cells))


def _leak_rows(audit: Audit) -> Iterator[Sequence[object]]:
    for problem in audit.label_problems.leaked_images():
        cells = {"image": problem.image, "location": problem.location, "neighbour": problem.other or ""}
        yield [*(inert(cells.get(column, "")) for column in _COLUMNS[:-1]), problem.kind]


def _box_rows(audit: Audit) -> Iterator[Sequence[object]]:
    dataset = audit.dataset
    recipe = inert(audit.recipe.name)
    images, classes, origins = (
        [inert(name) for name in names]
        for names in (dataset.image_names, dataset.class_names, dataset.origins)
    )

    def locations(rows: np.ndarray) -> list[str]:
        found = zip(rows.tolist(), dataset.box_origins[rows].tolist(), strict=True)
        return [f"{origins[origin]} {number}" if row >= 0 else "" for row, (origin, number) in found]

    def where(applies: bool, values: np.ndarray) -> list[object]:
        return values.tolist() if applies else [""] * len(values)

    problems = audit.label_problems.by_box
    by_centres = goes_by_centres(audit)
    for start in range(0, audit.boxes, _ROWS_AT_ONCE):
        rows = np.arange(start, min(start + _ROWS_AT_ONCE, audit.boxes))
        yield from zip(
            [recipe] * len(rows),
            [images[image] for image in dataset.box_images[rows].tolist()],
            locations(rows),
            [classes[label] for label in dataset.labels[rows].tolist()],
            audit.verdicts[rows].tolist(),
            audit.causes[rows].tolist(),
            locations(audit.neighbours[rows]),
            _DETAILS[audit.crowded[rows] + 2 * audit.too_large[rows]].tolist(),
            *np.hstack([dataset.boxes[rows], audit.sides[rows]]).astype(float).round(2).T.tolist(),
            where(not by_centres, audit.best_iou[rows].astype(float).round(4)),
            where(audit.counted == "positives", audit.positives[rows]),
            where(not by_centres, audit.levels[rows]),
            where(audit.counted == "candidates", audit.positives[rows]),
            where(by_centres, audit.cell_centres[rows]),
            problems[rows].tolist(),
            *(audit.audited_boxes[rows].astype(float).round(4).T.tolist() if audit.recipe.oriented else ()),
            strict=True,
        )
