"""The cases that tests/peers/record_configs.py puts to the real frameworks, and that the tests replay."""

import numpy as np
import torch

import anchorkit as ak

IMAGE_SIZE = 96, 160

# What a fit gives: each level has its own sizes and ratios.
FREE = {
    "sizes": [[9.5, 14.25, 22], [31, 40.5, 55], [70, 96.5, 120], [150, 200, 260.75], [330, 450, 600]],
    "ratios": [[1, 1.4, 3], [0.25, 1.2, 2], [0.1, 1, 30], [0.5, 0.9, 1.5], [0.4, 1, 2.5]],
}
_FINER = {"sizes": [[8], [16], [32], [64], [128], [256]], "strides": [4, 8, 16, 32, 64, 128]}
_ONE_LEVEL = {"sizes": [24, 100.5, 300], "strides": [16]}

_D2 = "COCO-Detection/{}_1x.yaml".format
_RETINA = "retinanet/retinanet_r18_fpn_1x_coco.py"
_YOLO = "yolo/yolov3_mobilenetv2_8xb24-320-300e_coco.py"
_RPN = "rpn/rpn_r50_fpn_1x_coco.py"

# For each framework and case: its stock config that the export is merged over, a preset, and keywords.
EXPORTS = {
    "detectron2": {
        "stock": (_D2("retinanet_R_50_FPN"), "retinanet", {}),
        "free": (_D2("retinanet_R_50_FPN"), "retinanet", FREE),
        "finer": (_D2("retinanet_R_50_FPN"), "retinanet", {**_FINER, "offset": 0.5}),
        "rpn": (_D2("faster_rcnn_R_50_FPN"), "faster-rcnn", {**FREE, "border": ak.Border(8)}),
        "c4": (_D2("rpn_R_50_C4"), "faster-rcnn", _ONE_LEVEL),
        "dc5": (_D2("faster_rcnn_R_50_DC5"), "faster-rcnn", _ONE_LEVEL),
    },
    "mmdet": {
        "stock": (_RETINA, "retinanet", {}),
        "centred": (
            _RETINA,
            "retinanet",
            {"sizes": [[20, 30], [50, 75], [60, 90], [200, 300], [400, 600]], "offset": 0.25},
        ),
        "free": (_RETINA, "retinanet", {**FREE, "offset": 0.5}),
        "free-on-corners": (_RETINA, "retinanet", FREE),
        "atss": (
            "atss/atss_r18_fpn_8xb8-amp-lsj-200e_coco.py",
            "retinanet",
            {"assigner": ak.ATSSAssigner(5)},
        ),
        "rpn": (_RPN, "faster-rcnn", {"border": ak.Border(0, before_matching=True)}),
        "finer": (_RETINA, "retinanet", {"strides": [4, 8, 16, 32, 64]}),
        "fewer": (_RETINA, "retinanet", {"sizes": [[32], [64]], "strides": [8, 16]}),
        "coarser-rpn": (_RPN, "faster-rcnn", {"strides": [8, 16, 32, 64, 128]}),
        "grid": (_YOLO, "yolov3", {"assigner": ak.GridAssigner(0.3, 0.6)}),
        "ssd": ("ssd/ssd300_coco.py", "ssd300", {}),
        "yolo": (_YOLO, "yolov4", {}),
    },
}


def _max_iou(low, high, **settings):
    return {"type": "MaxIoUAssigner", "neg_iou_thr": low, "pos_iou_thr": high, **settings}


# For each case: mmdetection's assigner, its allowed_border, and the keywords that should do the same.
ASSIGNERS = {
    "claim-ties": (_max_iou(0.4, 0.5), -1, {"promotion": "claim-ties"}),
    "claim-ties-above": (
        _max_iou(0.3, 0.7, min_pos_iou=0.3),
        -1,
        {"assigner": ak.IoUAssigner(0.3, 0.7, "claim-ties", 0.3)},
    ),
    "claim-first": (_max_iou(0.4, 0.5, gt_max_assign_all=False), -1, {"promotion": "claim-first"}),
    "claim-first-above": (
        _max_iou(0.4, 0.5, gt_max_assign_all=False, min_pos_iou=0.25),
        -1,
        {"promotion": "claim-first", "min_promoted_iou": 0.25},
    ),
    "none": (_max_iou(0.4, 0.5, match_low_quality=False), -1, {"promotion": "none"}),
    "border": (
        _max_iou(0.4, 0.5, min_pos_iou=0.01),
        0,
        {"promotion": "claim-ties", "min_promoted_iou": 0.01, "border": ak.Border(0, True)},
    ),
    "border-margin": (_max_iou(0.4, 0.5), 16, {"promotion": "claim-ties", "border": ak.Border(16, True)}),
    "atss": (
        {"type": "ATSSAssigner", "topk": 9},
        -1,
        {"assigner": ak.ATSSAssigner(9), "sizes": [[64], [128], [256], [512], [1024]], "ratios": [1]},
    ),
    "atss-nine-a-cell": ({"type": "ATSSAssigner", "topk": 18}, -1, {"assigner": ak.ATSSAssigner(18)}),
    "atss-border": (
        {"type": "ATSSAssigner", "topk": 4},
        32,
        {
            "assigner": ak.ATSSAssigner(4),
            "sizes": [[32], [48], [64], [96], [128]],
            "ratios": [1],
            "border": ak.Border(32, True),
        },
    ),
}
ASSIGNER_IMAGE_SIZE = 192, 256

_FCOS = {"type": "FCOSHead", "num_classes": 40, "in_channels": 32, "feat_channels": 32}
_SHAPES = [
    [(116, 90), (156, 198), (90, 116)],
    [(30, 61), (62, 45), (59, 119)],
    [(10, 13), (16, 30), (33, 23)],
]
_YOLOV3 = {
    "type": "YOLOV3Head",
    "num_classes": 40,
    "in_channels": [8] * 3,
    "out_channels": [8] * 3,
    "anchor_generator": {"type": "YOLOAnchorGenerator", "base_sizes": _SHAPES, "strides": [32, 16, 8]},
}
# Models whose heads assign by more than an assigner. Each box is given its index as its class.
HEADS = {
    "fcos": {"bbox_head": _FCOS},
    "fcos-sampled": {"bbox_head": _FCOS | {"strides": [8, 16, 32, 64, 128], "center_sampling": True}},
    "fcos-ranges": {
        "bbox_head": _FCOS
        | {"strides": [8, 16], "regress_ranges": ((8, 24), (24, 60))}
        | {"center_sampling": True, "center_sample_radius": 1.0}
    },
    **{
        f"grid-{low}": {
            "bbox_head": _YOLOV3,
            "train_cfg": {"assigner": _max_iou(low, high, min_pos_iou=least) | {"type": "GridAssigner"}},
        }
        for low, high, least in ((0.5, 0.5, 0), (0.25, 0.6, 0.3))
    },
}
YOLOX = {
    "bbox_head": {"type": "YOLOXHead", "num_classes": 40, "in_channels": 8},
    "train_cfg": {"assigner": {"type": "SimOTAAssigner", "center_radius": 2.5}},
}

# Training pipelines' resizing steps, beside a test pipeline of (1333, 800).
RESIZES = {
    "square": [{"type": "Resize", "scale": (800, 800), "keep_ratio": True}],
    "stretched": [{"type": "Resize", "scale": (1333, 800), "keep_ratio": False}],
    "stretched-by-default": [{"type": "Resize", "scale": (800, 800)}],
    "factor": [{"type": "Resize", "scale_factor": 0.75, "keep_ratio": True}],
    "fixed": [{"type": "FixShapeResize", "width": 640, "height": 384}],
    "fixed-with-ratio": [{"type": "FixShapeResize", "width": 640, "height": 384, "keep_ratio": True}],
    "shortest-edge": [{"type": "ResizeShortestEdge", "scale": 500, "max_size": 700}],
    "shortest-edge-alone": [{"type": "ResizeShortestEdge", "scale": (500, 900)}],
    "halved": [{"type": "RandomResize", "scale": (1333, 800), "ratio_range": (0.5, 0.5), "keep_ratio": True}],
    "padded": [
        {"type": "Resize", "scale": (500, 300), "keep_ratio": True},
        {"type": "Pad", "size_divisor": 128},
    ],
    "none": [{"type": "RandomFlip", "prob": 0.5}],
}
PHOTOS = (480, 640), (1000, 600), (333, 1000)

YOLOV5_STRIDES = (4, 8, 16, 32, 64), (4, 8, 16), (16, 32), (8, 32), (8, 16, 32, 64, 128), (64,), (8, 16, 32)


def yolov5_with_strides(strides):
    shapes = [[(stride, 2.5 * stride), (3 * stride, stride)] for stride in strides]
    return ak.preset("yolov5", shapes=shapes, strides=strides, level_weights=[1] * len(strides))


def as_ultralytics_builds(recipe):
    assigners = [recipe.assigner, *([recipe.one_to_one.assigner] if recipe.one_to_one else [])]
    return {
        "strides": list(recipe.generator.strides),
        "bins": recipe.coder.bins,
        "assigners": [[one.anchors_per_box, one.min_side] for one in assigners],
    }


def export_recipe(framework, case):
    _, name, keywords = EXPORTS[framework][case]
    return ak.preset(name, **keywords)


def export_image_size(recipe):
    return recipe.resize.input_size if isinstance(recipe.generator, ak.SSDPriors) else IMAGE_SIZE


def head_boxes():
    """Return `assigner_boxes`, inside the image, and with each image's first ten too small for most cells."""
    boxes = assigner_boxes()
    boxes[:, :10, 2:] = boxes[:, :10, :2].clamp(min=0) + torch.arange(1, 11)[:, None]
    return boxes.clamp(min=0).minimum(torch.tensor(ASSIGNER_IMAGE_SIZE[::-1] * 2))


def settings_of(text):
    """Return an export without its comments, which a recording does not depend on."""
    return "\n".join(filter(None, (line.partition("#")[0].rstrip() for line in text.splitlines())))


def assigner_boxes():
    """Return (4, 40, 4) boxes. The last two images' are snapped to the grid and repeated, to make ties."""
    random = np.random.default_rng(0)
    centres = random.uniform(8, np.array(ASSIGNER_IMAGE_SIZE[::-1]) - 8, (4, 40, 2))
    sides = np.exp(random.uniform(np.log(9), np.log(180), (4, 40, 1)) + random.normal(0, 0.3, (4, 40, 2)))
    boxes = np.concatenate([centres - sides / 2, centres + sides / 2], axis=-1)
    boxes[2:] = np.round(boxes[2:] / 4) * 4
    boxes[2:, -5:] = boxes[2:, :5]
    return torch.from_numpy(boxes).float()
