"""The operators in Triton. `kernels.reference` says what each computes, and docs/gpu.md says how."""

from anchorkit.kernels.gpu.aligned import match_aligned
from anchorkit.kernels.gpu.cells import pair_cells
from anchorkit.kernels.gpu.centres import centre_windows, mark_windows
from anchorkit.kernels.gpu.claims import claim_anchors
from anchorkit.kernels.gpu.crowds import ignore_crowds
from anchorkit.kernels.gpu.distances import decode_distances, distance_loss, distance_loss_backward
from anchorkit.kernels.gpu.focal import focal_loss, focal_loss_backward
from anchorkit.kernels.gpu.ignoring import ignore_predicted
from anchorkit.kernels.gpu.links import link_pairs
from anchorkit.kernels.gpu.matching import best_anchors, match_iou
from anchorkit.kernels.gpu.nearest import nearest_anchors
from anchorkit.kernels.gpu.quality import quality_loss, quality_loss_backward
from anchorkit.kernels.gpu.queries import best_boxes
from anchorkit.kernels.gpu.regression import box_loss, box_loss_backward
from anchorkit.kernels.gpu.rows import gather_rows, gather_rows_backward
from anchorkit.kernels.gpu.sampling import subsample
from anchorkit.kernels.gpu.scaled import focal_box_loss, focal_box_loss_backward, loss_scales
from anchorkit.kernels.gpu.screening import screen_boxes
from anchorkit.kernels.gpu.simota import match_simota
from anchorkit.kernels.gpu.smallest import match_smallest
from anchorkit.kernels.gpu.softmax import background_loss, softmax_loss, softmax_loss_backward
from anchorkit.kernels.gpu.suppression import nms
from anchorkit.kernels.gpu.tally import tally_positives
from anchorkit.kernels.gpu.top import select_per_class, select_top
from anchorkit.kernels.gpu.yolo import yolo_loss, yolo_loss_backward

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
