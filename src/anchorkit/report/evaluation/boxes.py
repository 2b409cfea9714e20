"""The CSV that lists every ground-truth box and its outcome."""

from functools import cache

import numpy as np

from anchorkit.analysis.evaluation.evaluation import ORIENTED_COLUMNS, Evaluation
from anchorkit.report.tables import csv_file
from anchorkit.text import inert


def outcomes_csv(evaluation: Evaluation) -> bytes:
    """Return `Evaluation.table` as a CSV, with the file and line of each box."""
    dataset = evaluation.scores.dataset
    columns = evaluation.table()
    locations = np.array([dataset.box_location(row) for row in range(len(dataset.boxes))], object)
    columns = {"image": columns["image"], "location": locations} | columns
    escaped = cache(inert)

    def cells(column: np.ndarray) -> list[object]:
        if column.dtype.kind != "f":
            return list(map(escaped, column.tolist()))
        return list(np.where(np.isnan(column), "", column.astype(float).round(4).astype(object)))

    # With plain x1 to y2 as headers, the dataset reader would take this file for more annotations.
    prefixes = dict.fromkeys(("x1", "y1", "x2", "y2"), "box_") | dict.fromkeys(ORIENTED_COLUMNS, "oriented_")
    headers = [prefixes.get(name, "") + name for name in columns]
    return csv_file(headers, zip(*map(cells, columns.values()), strict=True))
