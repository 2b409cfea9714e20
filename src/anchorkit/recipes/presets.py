"""Defines the presets. Every difference between two frameworks is a named parameter of a part."""

import functools
from collections.abc import Callable
from typing import Any

from anchorkit.assign.dynamic import SimOTAAssigner, TaskAlignedAssigner
from anchorkit.assign.fcos import FCOSAssigner
from anchorkit.assign.iou import IoUAssigner
from anchorkit.assign.samplers import BalancedSampler, HardNegativeMiner
from anchorkit.assign.targets import Border
from anchorkit.assign.yolo import ShapeAssigner, SideRatioAssigner
from anchorkit.detect.postprocess import Postprocess
from anchorkit.detect.selectors import CenternessGate, ObjectnessGate, TopPerClass, TopPerImage, TopPerLevel
from anchorkit.detect.suppression import NMS
from anchorkit.errors import AnchorkitError, suggest
from anchorkit.geometry.coders import CellCoder, DeltaCoder
from anchorkit.geometry.generators import ShapeAnchors, SizeRatioAnchors, SSDPriors
from anchorkit.geometry.points import AnchorPoints, CornerCoder, DistanceCoder, OrientedCoder
from anchorkit.geometry.resize import CornerLetterbox, Letterbox, ShortSide, Stretch
from anchorkit.losses.anchor_loss import AnchorLoss
from anchorkit.losses.classification import FocalLoss, SoftmaxLoss
from anchorkit.losses.oriented import OrientedLoss, ProbIoULoss
from anchorkit.losses.points import FCOSLoss, YoloV8Loss, YoloXLoss
from anchorkit.losses.regression import DarknetBoxLoss, IoULoss, SmoothL1Loss, SquaredIoULoss
from anchorkit.losses.yolo import DarknetLoss, YoloV5Loss
from anchorkit.recipes.box_head import BoxHead
from anchorkit.recipes.one_to_one import OneToOne
from anchorkit.recipes.recipe import Recipe, TrainingProposals

_SIZES = (32, 64, 128, 256, 512)
_RATIOS = (0.5, 1.0, 2.0)
_OCTAVES = tuple(tuple(size * 2 ** (step / 3) for step in range(3)) for size in _SIZES)
_BOX_HEAD_WEIGHTS = _SSD_WEIGHTS = (10.0, 10.0, 5.0, 5.0)
_YOLO_STRIDES = (8, 16, 32)
_YOLOV3_SHAPES = (
    ((10, 13), (16, 30), (33, 23)),
    ((30, 61), (62, 45), (59, 119)),
    ((116, 90), (156, 198), (373, 326)),
)
_YOLOV4_SHAPES = (
    ((12, 16), (19, 36), (40, 28)),
    ((36, 75), (76, 55), (72, 146)),
    ((142, 110), (192, 243), (459, 401)),
)
_TORCHVISION: dict[str, Any] = {
    "framework": "torchvision",
    "round_sides": "down",
    "order": "ratio-first",
    "rounding": "corners",
    "infer_strides": True,
}


def _retinanet() -> Recipe:
    return Recipe(
        framework="detectron2",
        resize=ShortSide(800, 1333),
        generator=SizeRatioAnchors(_OCTAVES, _RATIOS, strides=(8, 16, 32, 64, 128)),
        assigner=IoUAssigner(0.4, 0.5),
        coder=DeltaCoder(),
        box_loss=SmoothL1Loss(beta=0),
        criterion=AnchorLoss(FocalLoss(alpha=0.25, gamma=2), normalizer="running-positives"),
        selector=TopPerLevel(score_threshold=0.05, top_k=1000),
        postprocess=Postprocess(clip="after-nms", min_side=0, max_detections=100),
        nms=NMS(0.5),
    )


def _retinanet_torchvision() -> Recipe:
    return _retinanet().replace(
        **_TORCHVISION,
        sizes=[[int(size) for size in octave] for octave in _OCTAVES],
        normalizer="image-positives",
        postprocess=Postprocess(max_detections=300),
    )


def _faster_rcnn() -> Recipe:
    return Recipe(
        framework="detectron2",
        resize=ShortSide(800, 1333),
        generator=SizeRatioAnchors(tuple((size,) for size in _SIZES), _RATIOS, strides=(4, 8, 16, 32, 64)),
        assigner=IoUAssigner(0.3, 0.7),
        coder=DeltaCoder(),
        box_loss=SmoothL1Loss(beta=0),
        criterion=AnchorLoss(FocalLoss(alpha=None, gamma=0), BalancedSampler(256, 0.5), normalizer="budget"),
        selector=TopPerLevel(score_threshold=None, top_k=1000, scores="logit"),
        postprocess=Postprocess(min_side=0, suppress_within="level", max_detections=1000),
        nms=NMS(0.7),
        training_proposals=TrainingProposals(training_top_k=2000, training_max_proposals=1000),
        box_head=BoxHead(),
    )


def _faster_rcnn_torchvision() -> Recipe:
    return _faster_rcnn().replace(
        **_TORCHVISION,
        beta=1 / 9,
        normalizer="sampled",
        scores="sigmoid",
        min_side=1e-3,
        training_max_proposals=2000,
        box_head=BoxHead(box_loss=SmoothL1Loss(beta=1 / 9), postprocess=Postprocess(min_side=1e-2)),
    )


def _faster_rcnn_original() -> Recipe:
    return Recipe(
        framework="caffe",
        resize=ShortSide(600, 1000, pad_multiple=1),
        generator=SizeRatioAnchors(
            (128, 256, 512), _RATIOS, (16,), offset=0.5, order="ratio-first", rounding="cell"
        ),
        assigner=IoUAssigner(0.3, 0.7),
        border=Border(before_matching=True),
        plus_one=True,
        coder=DeltaCoder(max_log_scale=None),
        box_loss=SmoothL1Loss(beta=1 / 9),
        criterion=AnchorLoss(SoftmaxLoss(), BalancedSampler(256, 0.5), normalizer="sampled"),
        selector=TopPerLevel(score_threshold=None, top_k=None, scores="softmax"),
        postprocess=Postprocess(min_side=16, max_candidates=6000, max_detections=300),
        nms=NMS(0.7),
        training_proposals=TrainingProposals(
            None, training_max_candidates=12000, training_max_proposals=2000
        ),
        box_head=BoxHead(
            sampler=BalancedSampler(128, 0.25),
            coder=DeltaCoder(_BOX_HEAD_WEIGHTS, max_log_scale=None),
            box_loss=SmoothL1Loss(beta=1),
            nms=NMS(0.3),
            plus_one=True,
        ),
    )


def _ssd300() -> Recipe:
    return Recipe(
        framework="caffe",
        resize=Stretch((300, 300)),
        generator=SSDPriors(
            sizes=(30, 60, 111, 162, 213, 264, 315),
            ratios=((2,), (2, 3), (2, 3), (2, 3), (2,), (2,)),
            strides=(8, 16, 32, 64, 100, 300),
        ),
        assigner=IoUAssigner(0.5, 0.5, promotion="bipartite", min_promoted_iou=1e-6),
        coder=DeltaCoder(_SSD_WEIGHTS, max_log_scale=None),
        box_loss=SmoothL1Loss(beta=1),
        criterion=AnchorLoss(SoftmaxLoss(), HardNegativeMiner(3), normalizer="batch-positives"),
        selector=TopPerClass(score_threshold=0.01, top_k=400),
        postprocess=Postprocess(clip="never", max_detections=200),
        nms=NMS(0.45),
    )


def _ssd512() -> Recipe:
    return _ssd300().replace(
        image_size=512,
        sizes=(35.84, 76.8, 153.6, 230.4, 307.2, 384, 460.8, 537.6),
        ratios=((2,), (2, 3), (2, 3), (2, 3), (2, 3), (2,), (2,)),
        strides=(8, 16, 32, 64, 128, 256, 512),
    )


def _ssd300_torchvision() -> Recipe:
    return _ssd300().replace(
        framework="torchvision",
        sizes=(21, 45, 99, 153, 207, 261, 315),
        reference_size=300,
        cap_sides=True,
        assigner=IoUAssigner(0.5, 0.5, promotion="claim-first"),
        coder=DeltaCoder(_SSD_WEIGHTS),
        clip="before-nms",
    )


def _yolov3() -> Recipe:
    return Recipe(
        framework="darknet",
        resize=Letterbox((608, 608)),
        generator=ShapeAnchors(_YOLOV3_SHAPES, _YOLO_STRIDES),
        assigner=ShapeAssigner(ignore_iou=0.7),
        coder=CellCoder(),
        box_loss=DarknetBoxLoss(),
        criterion=DarknetLoss(),
        selector=ObjectnessGate(score_threshold=0.5, multi_label=True),
        postprocess=Postprocess(clip="never", max_detections=None),
        nms=NMS(0.45),
    )


def _yolov4() -> Recipe:
    return _yolov3().replace(
        resize=Stretch((608, 608)),
        shapes=_YOLOV4_SHAPES,
        assigner=ShapeAssigner(
            extra_shape_iou=0.213, share_anchors=True, ignore_iou=0.7, ignore_class_score=0.25
        ),
        scale_xy=(1.2, 1.1, 1.05),
        box_loss=IoULoss("ciou"),
        criterion=DarknetLoss(box_weight=0.07, favour_small_boxes=False),
        score_threshold=0.25,
        distance_exponent=0.6,
    )


def _yolov5() -> Recipe:
    return Recipe(
        framework="yolov5",
        resize=Letterbox((640, 640)),
        generator=ShapeAnchors(_YOLOV3_SHAPES, _YOLO_STRIDES),
        assigner=SideRatioAssigner(max_side_ratio=4),
        coder=CellCoder(scale_xy=2, sides="squared"),
        box_loss=IoULoss("ciou"),
        criterion=YoloV5Loss(),
        selector=ObjectnessGate(score_threshold=0.25),
        postprocess=Postprocess(clip="never", max_candidates=30000, max_detections=300),
        nms=NMS(0.45),
    )


def _fcos() -> Recipe:
    return Recipe(
        framework="torchvision",
        resize=ShortSide(800, 1333, round_sides="down"),
        generator=AnchorPoints((8, 16, 32, 64, 128), offset=0, infer_strides=True),
        assigner=FCOSAssigner(centre_radius=1.5),
        coder=DistanceCoder(),
        box_loss=IoULoss("giou"),
        criterion=FCOSLoss(),
        selector=CenternessGate(score_threshold=0.2, top_k=1000),
        postprocess=Postprocess(max_detections=100),
        nms=NMS(0.6),
    )


def _yolox() -> Recipe:
    return Recipe(
        framework="yolox",
        resize=CornerLetterbox((640, 640)),
        generator=AnchorPoints(_YOLO_STRIDES),
        assigner=SimOTAAssigner(),
        coder=CornerCoder(),
        box_loss=SquaredIoULoss(),
        criterion=YoloXLoss(),
        selector=ObjectnessGate(score_threshold=0.25),
        postprocess=Postprocess(clip="never", max_detections=None),
        nms=NMS(0.45),
    )


def _yolov8() -> Recipe:
    return Recipe(
        framework="ultralytics",
        resize=Letterbox((640, 640)),
        generator=AnchorPoints(_YOLO_STRIDES),
        assigner=TaskAlignedAssigner(anchors_per_box=10, min_side=16),
        coder=DistanceCoder(bins=16),
        box_loss=IoULoss("ciou"),
        criterion=YoloV8Loss(),
        selector=TopPerImage(score_threshold=0.25, top_k=30_000),
        postprocess=Postprocess(clip="never", max_detections=300),
        nms=NMS(0.7),
    )


def _yolo26() -> Recipe:
    return _yolov8().replace(bins=1, one_to_one=OneToOne(), multi_label=True, top_k=300, nms=None)


def _yolov8_obb() -> Recipe:
    return _yolov8().replace(
        assigner=TaskAlignedAssigner(anchors_per_box=10, iou_kind="probiou", min_side=16, drop_below=2),
        coder=OrientedCoder(bins=16, angle="sigmoid"),
        box_loss=ProbIoULoss(),
        criterion=OrientedLoss(),
        nms=NMS(0.5),  # Ultralytics' 0.7 is a ProbIoU. As a true IoU, it would leave many duplicates.
    )


def _yolo26_obb() -> Recipe:
    second = TaskAlignedAssigner(anchors_per_box=7, iou_kind="probiou", keep_best=True, drop_below=2)
    return _yolov8_obb().replace(
        bins=1, angle="radians", one_to_one=OneToOne(second), multi_label=True, top_k=300, nms=None
    )


_PRESETS: dict[str, Callable[[], Recipe]] = {
    "retinanet": _retinanet,
    "retinanet-torchvision": _retinanet_torchvision,
    "faster-rcnn": _faster_rcnn,
    "faster-rcnn-torchvision": _faster_rcnn_torchvision,
    "faster-rcnn-original": _faster_rcnn_original,
    "ssd300": _ssd300,
    "ssd512": _ssd512,
    "ssd300-torchvision": _ssd300_torchvision,
    "yolov3": _yolov3,
    "yolov4": _yolov4,
    "yolov5": _yolov5,
    "fcos": _fcos,
    "yolox": _yolox,
    "yolov8": _yolov8,
    "yolo26": _yolo26,
    "yolov8-obb": _yolov8_obb,
    "yolo26-obb": _yolo26_obb,
}


def presets() -> list[str]:
    """Return the presets' names."""
    return list(_PRESETS)


def preset(name: str, /, **keywords: Any) -> Recipe:
    """Return a new recipe that does what the named detector does.

    A keyword replaces a part (`assigner=`, `coder=`, `box_loss=`, `nms=`, ...) or one setting of a part
    (`num_classes=`, `sizes=`, `guarantee=`, `score_threshold=`, ...). `image_size=` sets the input size.
    Printing a recipe shows every name.
    """
    if name not in _PRESETS:
        raise AnchorkitError(f"There is no preset {name!r}. {suggest(name, _PRESETS)}")
    return _PRESETS[name]().replace(**{"name": name, **keywords})


# For code that reads another framework's settings at every call, and needs a new recipe only when they have
# changed. Callers with equal settings share the recipe, so they use neither its mode nor its running
# normaliser.
cached_preset: Callable[..., Recipe] = functools.lru_cache(64)(preset)
