"""Comparing detections as sets, since the order of nearly equal scores depends on the processor."""

import numpy as np
from scipy.optimize import linear_sum_assignment


def assert_same_detections(found, expected, *, pixels=1e-3, score=1e-5, capped=False):
    """Assert that two dicts of "boxes", "scores" and "labels" hold the same detections, in any order.

    With `capped`, detections that tie with the weakest one may differ, since a cap can keep either.
    """
    ours, theirs = _rows(found), _rows(expected)
    assert len(ours) == len(theirs), f"There are {len(ours)} detections, not {len(theirs)}."
    if not len(ours):
        return
    agree = (np.abs(ours[:, None] - theirs) <= [pixels] * (ours.shape[1] - 2) + [score, 0]).all(axis=2)
    if capped:
        weakest = theirs[:, -2].min() + score
        agree |= (ours[:, None, -2] <= weakest) & (theirs[:, -2] <= weakest)
    rows, columns = linear_sum_assignment(agree, maximize=True)
    unpaired = ~agree[rows, columns]
    assert not unpaired.any(), f"Found\n{ours[rows[unpaired]]}\nin place of\n{theirs[columns[unpaired]]}"


def _rows(found):
    return np.column_stack(
        [
            np.reshape(found["boxes"].tolist(), (-1, found["boxes"].shape[-1])),
            found["scores"].tolist(),
            found["labels"].tolist(),
        ]
    )
