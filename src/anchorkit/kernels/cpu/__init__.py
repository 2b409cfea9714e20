"""The operators in Numba. `kernels.reference` says what each computes.

A kernel whose first arguments are `start` and `stop` does that range of a `KernelJob`'s units. A name `by_x`
is the loss's derivative with respect to x.
"""

from anchorkit.kernels.cpu.aligned import match_aligned
from anchorkit.kernels.cpu.cells import pair_cells
from anchorkit.kernels.cpu.centres import centre_windows, mark_windows
from anchorkit.kernels.cpu.claims import claim_anchors
from anchorkit.kernels.cpu.crowds import ignore_crowds
from anchorkit.kernels.cpu.distances import decode_distances, distance_loss, distance_loss_backward
from anchorkit.kernels.cpu.focal import focal_loss, focal_loss_backward
from anchorkit.kernels.cpu.ignoring import ignore_predicted
from anchorkit.kernels.cpu.links import link_pairs
from anchorkit.kernels.cpu.matching import best_anchors, match_iou
from anchorkit.kernels.cpu.nearest import nearest_anchors
from anchorkit.kernels.cpu.quality import quality_loss, quality_loss_backward
from anchorkit.kernels.cpu.queries import best_boxes
from anchorkit.kernels.cpu.regression import box_loss, box_loss_backward
from anchorkit.kernels.cpu.rows import gather_rows, gather_rows_backward
from anchorkit.kernels.cpu.sampling import subsample
from anchorkit.kernels.cpu.scaled import focal_box_loss, focal_box_loss_backward, loss_scales
from anchorkit.kernels.cpu.screening import screen_boxes
from anchorkit.kernels.cpu.simota import match_simota
from anchorkit.kernels.cpu.smallest import match_smallest
from anchorkit.kernels.cpu.softmax import background_loss, softmax_loss, softmax_loss_backward
from anchorkit.kernels.cpu.suppression import nms
from anchorkit.kernels.cpu.tally import tally_positives
from anchorkit.kernels.cpu.top import select_per_class, select_top
from anchorkit.kernels.cpu.yolo import yolo_loss, yolo_loss_backward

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
    "focal_box_loss",
    "focal_box_loss_backward",
    "focal_loss",
    "focal_loss_backward",
    "gather_rows",
    "gather_rows_backward",
    "ignore_crowds",
    "ignore_predicted",
    "link_pairs",
    "loss_scales",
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
    "yolo_loss",
    "yolo_loss_backward",
]
