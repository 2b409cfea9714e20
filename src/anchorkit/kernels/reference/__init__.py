"""The operators in plain PyTorch. They are dense and slow, and read like their formulas.

Ties go to the lowest index unless a docstring says otherwise. Losses are computed in float32, whatever the
head's dtype.
"""

from anchorkit.kernels.reference.aligned import match_aligned
from anchorkit.kernels.reference.cells import pair_cells
from anchorkit.kernels.reference.centres import centre_windows, mark_windows
from anchorkit.kernels.reference.claims import claim_anchors
from anchorkit.kernels.reference.crowds import ignore_crowds
from anchorkit.kernels.reference.distances import decode_distances, distance_loss
from anchorkit.kernels.reference.fcos import centerness_loss
from anchorkit.kernels.reference.focal import focal_loss
from anchorkit.kernels.reference.ignoring import ignore_predicted
from anchorkit.kernels.reference.links import link_pairs
from anchorkit.kernels.reference.matching import best_anchors, match_iou
from anchorkit.kernels.reference.nearest import nearest_anchors
from anchorkit.kernels.reference.oriented_aligned import match_oriented
from anchorkit.kernels.reference.oriented_distances import decode_oriented, oriented_loss
from anchorkit.kernels.reference.oriented_windows import outline_boxes, scan_outlines
from anchorkit.kernels.reference.quality import quality_loss
from anchorkit.kernels.reference.queries import best_boxes
from anchorkit.kernels.reference.regression import box_loss
from anchorkit.kernels.reference.rotated_iou import oriented_iou
from anchorkit.kernels.reference.rows import gather_rows
from anchorkit.kernels.reference.sampling import subsample
from anchorkit.kernels.reference.scaled import focal_box_loss, loss_scales
from anchorkit.kernels.reference.screening import screen_boxes
from anchorkit.kernels.reference.simota import match_simota
from anchorkit.kernels.reference.smallest import match_smallest
from anchorkit.kernels.reference.softmax import background_loss, softmax_loss
from anchorkit.kernels.reference.suppression import nms, oriented_nms
from anchorkit.kernels.reference.tally import tally_positives
from anchorkit.kernels.reference.target_rows import screen_rows
from anchorkit.kernels.reference.top import select_per_class, select_top
from anchorkit.kernels.reference.yolo import yolo_loss
from anchorkit.kernels.reference.yolov8 import yolov8_loss
from anchorkit.kernels.reference.yolox import yolox_loss

__all__ = [
    "background_loss",
    "best_anchors",
    "best_boxes",
    "box_loss",
    "centerness_loss",
    "centre_windows",
    "claim_anchors",
    "decode_distances",
    "decode_oriented",
    "distance_loss",
    "focal_box_loss",
    "focal_loss",
    "gather_rows",
    "ignore_crowds",
    "ignore_predicted",
    "link_pairs",
    "loss_scales",
    "mark_windows",
    "match_aligned",
    "match_iou",
    "match_oriented",
    "match_simota",
    "match_smallest",
    "nearest_anchors",
    "nms",
    "oriented_iou",
    "oriented_loss",
    "oriented_nms",
    "outline_boxes",
    "pair_cells",
    "quality_loss",
    "scan_outlines",
    "screen_boxes",
    "screen_rows",
    "select_per_class",
    "select_top",
    "softmax_loss",
    "subsample",
    "tally_positives",
    "yolo_loss",
    "yolov8_loss",
    "yolox_loss",
]
