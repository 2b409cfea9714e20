"""The CSV of every labelled box and its outcome."""

from functools import cache

import numpy as np

from anchorkit.analysis.evaluation.evaluation import Evaluation
from anchorkit.report.tables import csv_file
from anchorkit.text import inert


def outcomes_csv(evaluation: Evaluation) -> bytes:
    dataset, table, safe = evaluation.judged.dataset, evaluation.table(), cache(inert)
    locations = np.array([dataset.box_location(row) for row in range(len(dataset.boxes))], object)
    table = {"image": table["image"], "location": locations} | table

    def cells(column: np.ndarray) -> list[object]:
        if column.dtype.kind != "f":
            return list(map(safe, column.tolist()))
        return list(np.where(np.isnan(column), "", column.astype(float).round(4).astype(object)))

    # As in the audit's file, plain x1 to y2 would make it look like more annotations.
    names = [f"box_{name}" if name in ("x1", "y1", "x2", "y2") else name for name in table]
    return csv_file(names, zip(*map(cells, table.values()), strict=True))
