"""Reads mmyolo's heads: YOLOv5's and YOLOv7's with anchor boxes, and the task-aligned ones with points."""

from typing import Any

from anchorkit.assign.dynamic import AnchorCount, TaskAlignedAssigner
from anchorkit.assign.yolo import SideRatioAssigner
from anchorkit.detect.selectors import ObjectnessGate, TopPerImage
from anchorkit.geometry.generators import Strides
from anchorkit.geometry.resize import Letterbox
from anchorkit.interop.configs.mmdet import parts
from anchorkit.interop.configs.mmdet.anchors import read_generator
from anchorkit.interop.configs.mmdet.points import read_points, read_yolox
from anchorkit.interop.configs.mmdet.resize import read_resize
from anchorkit.interop.configs.section import Section
from anchorkit.interop.configs.yolov5.read import OTA_NOTE
from anchorkit.losses.points import YoloV8Loss
from anchorkit.losses.regression import IoULoss
from anchorkit.losses.yolo import YoloV5Loss
from anchorkit.part import Count, Fraction, NonNegative, Positive
from anchorkit.recipes.presets import preset
from anchorkit.recipes.recipe import Recipe

_SHAPES = "YOLOv5Head", "YOLOv5InsHead", "YOLOv7Head"
_ALIGNED = "YOLOv8Head", "YOLOv6Head", "PPYOLOEHead"
_YOLOX = "YOLOXHead", "YOLOXPoseHead"
_STRIDES = 8, 16, 32


def read_mmyolo(config: Section, head: Section) -> Recipe:
    """Return the recipe of a config whose head has a `head_module`."""
    kind = head.choice("type", (*_SHAPES, *_ALIGNED, *_YOLOX))
    if kind in ("YOLOv5InsHead", "YOLOXPoseHead"):
        head.note("type", "The recipe has its boxes and classes alone.")
    if kind in _YOLOX:
        return read_yolox(config, head)
    test = parts.stage(config, "test_cfg")
    scores = test.get("score_thr", Fraction, 0.001), test.get("multi_label", bool, True)
    shared: dict[str, Any] = {
        "num_classes": head["head_module"].get("num_classes", Count, 80),
        "resize": read_resize(config, Letterbox((640, 640))),
        "box_loss": _box_loss(head["loss_bbox"]),
        "max_detections": parts.cap(test, "max_per_img", 300),
        "nms": parts.nms(test, 0.65),
    }
    most = parts.cap(test, "nms_pre", 30_000)
    if kind in _SHAPES:
        own = _with_shapes(head, kind)
        return preset("yolov5", **shared, **own, selector=ObjectnessGate(*scores), max_candidates=most)
    own = _with_points(head, kind, parts.stage(config, "train_cfg"))
    return preset("yolov8", **shared, **own, selector=TopPerImage(scores[0], most, scores[1]))


def _with_shapes(head: Section, kind: str) -> dict[str, Any]:
    generator = preset("yolov5").generator
    if "prior_generator" in head:
        head["prior_generator"].choice("type", ["YOLOAnchorGenerator"])
        generator = read_generator(head["prior_generator"])
    strides = head["head_module"].get("featmap_strides", Strides, _STRIDES)
    if strides != generator.strides:
        raise head["head_module"].refusal(
            "featmap_strides", f"The anchors have {list(generator.strides)}. Make them equal, finest first."
        )
    head.require("near_neighbor_thr", 0.5)
    head.expect("ignore_iof_thr", -1)
    if kind == "YOLOv7Head":
        head.notes.append(OTA_NOTE)
    gains = parts.weight(head, "loss_bbox", 0.05), parts.weight(head, "loss_obj", 1)
    levels = head.get("obj_level_weights", tuple[NonNegative, ...], (4, 1, 0.4))
    return {
        "generator": generator,
        "assigner": SideRatioAssigner(head.get("prior_match_thr", Positive, 4)),
        "criterion": YoloV5Loss(*gains, parts.weight(head, "loss_cls", 0.5), levels),
    }


def _with_points(head: Section, kind: str, train: Section) -> dict[str, Any]:
    module = head["head_module"]
    rule = train["assigner"]
    is_v8 = kind == "YOLOv8Head"
    generator = read_points(
        module, "featmap_strides", _STRIDES, head["prior_generator"].get("offset", Fraction, 0.5)
    )
    head["prior_generator"].require("strides", list(generator.strides))
    rule.choice("type", ["BatchTaskAlignedAssigner"], "BatchTaskAlignedAssigner")
    parts.note_warm_up(train)
    if not is_v8:
        head.note("type", "The recipe has YOLOv8's losses, with BCE in place of the varifocal loss.")
    # YOLOv8 counts the bins, and the others name the last.
    bins = module.get("reg_max", int, 0 if kind == "YOLOv6Head" else 16) + (not is_v8)
    return {
        "generator": generator,
        "assigner": TaskAlignedAssigner(
            rule.get("topk", AnchorCount, 13),
            rule.get("alpha", NonNegative, 1),
            rule.get("beta", Positive, 6),
            "ciou" if rule.get("use_ciou", bool, False) else "iou",
            min_side=0,
        ),
        "bins": bins,
        "criterion": YoloV8Loss(
            parts.weight(head, "loss_bbox", 7.5 if is_v8 else 2.5),
            parts.weight(head, "loss_cls", 0.5 if is_v8 else 1),
            4 * parts.weight(head, "loss_dfl", 0.375 if bins > 1 else 0),  # It sums the sides.
        ),
    }


def _box_loss(loss: Section) -> IoULoss:
    kind: Any = loss.get("iou_mode", str, "ciou")
    if kind in ("ciou", "giou"):
        return IoULoss(kind)
    loss.note("iou_mode", "The recipe uses GIoU instead.")
    return IoULoss("giou")
