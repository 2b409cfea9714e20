import math

import pytest
import torch

import anchorkit as ak
from anchorkit.detect.postprocess import Candidates

# In a 100 × 100 image, best first.
ORIENTED = torch.tensor(
    [
        [50, 50, 40, 8, math.nan],
        [50, 50, 40, 8, 0.8],
        [51, 51, 40, 8, 0.8],  # a duplicate
        [50, 50, 40, 8, -0.8],  # it crosses those, in the same enclosing box
        [105, 50, 40, 8, 0],  # partly outside
        [105, 20, 40, 8, math.pi / 2],  # wholly outside
        [20, 20, 30, 1, 0.8],  # thin, though its enclosing box is not
    ]
)


def detect(postprocess, nms):
    zeros = torch.zeros(len(ORIENTED), dtype=torch.int64)
    candidates = Candidates(zeros + 1, ORIENTED, torch.linspace(0.9, 0.3, len(ORIENTED)), zeros, zeros)
    return postprocess.apply(candidates, nms, [(128, 128), (100, 100)], (128, 128))


@pytest.mark.parametrize(
    ("settings", "nms", "rows"),
    [
        ({"clip": "never"}, ak.NMS(0.5), [1, 3, 4, 5, 6]),
        ({"clip": "never", "max_detections": 3}, None, [1, 2, 3]),
        ({"clip": "before-nms"}, ak.NMS(0.5), [1, 3, 4, 6]),
        ({"clip": "before-nms", "min_side": 2}, ak.NMS(0.5), [1, 3, 4]),
        ({"clip": "after-nms", "min_side": 2}, ak.NMS(0.5), [1, 3, 4]),
    ],
)
def test_oriented_boxes_are_kept_whole_or_dropped(settings, nms, rows):
    empty, found = detect(ak.Postprocess(**settings), nms)
    assert empty["boxes"].shape == (0, 5)
    assert torch.equal(found["boxes"], ORIENTED[rows])


def test_diou_nms_refuses_oriented_boxes():
    with pytest.raises(ak.AnchorkitError, match="DIoU-NMS is for upright boxes"):
        detect(ak.Postprocess(), ak.NMS(0.5, distance_exponent=0.6))
