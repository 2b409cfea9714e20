"""The operators in Numba. `kernels.reference` says what each computes."""

from anchorkit.kernels.cpu.aligned import match_aligned
from anchorkit.kernels.cpu.box_loss import box_loss, box_loss_backward
from anchorkit.kernels.cpu.cells import nearest_anchors, pair_cells
from anchorkit.kernels.cpu.centres import centre_windows, mark_windows, match_smallest
from anchorkit.kernels.cpu.claims import best_anchors, claim_anchors
from anchorkit.kernels.cpu.distances import decode_distances, distance_loss, distance_loss_backward
from anchorkit.kernels.cpu.focal import focal_loss, focal_loss_backward
from anchorkit.kernels.cpu.gather import gather_rows, gather_rows_backward
from anchorkit.kernels.cpu.matching import best_boxes, ignore_crowds, match_iou
from anchorkit.kernels.cpu.quality import quality_loss, quality_loss_backward
from anchorkit.kernels.cpu.screening import screen_boxes
from anchorkit.kernels.cpu.selection import select_per_class, select_top, subsample
from anchorkit.kernels.cpu.simota import match_simota
from anchorkit.kernels.cpu.softmax import background_loss, softmax_loss, softmax_loss_backward
from anchorkit.kernels.cpu.suppression import nms
from anchorkit.kernels.cpu.tally import tally_positives

__all__ = [
    "background_loss",
    "best_anchors",
    "best_boxes",
    "box_loss",
    "box_loss_backward",
    "centre_windows",
    "claim_anchors",
    "decode_distances",
    "distance_loss",
    "distance_loss_backward",
    "focal_loss",
    "focal_loss_backward",
    "gather_rows",
    "gather_rows_backward",
    "ignore_crowds",
    "mark_windows",
    "match_aligned",
    "match_iou",
    "match_simota",
    "match_smallest",
    "nearest_anchors",
    "nms",
    "pair_cells",
    "quality_loss",
    "quality_loss_backward",
    "screen_boxes",
    "select_per_class",
    "select_top",
    "softmax_loss",
    "softmax_loss_backward",
    "subsample",
    "tally_positives",
]
