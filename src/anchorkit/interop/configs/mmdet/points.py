"""Reads mmdetection's heads with anchor points: FCOS and YOLOX."""

from anchorkit.assign.dynamic import AnchorCount, SimOTAAssigner
from anchorkit.assign.fcos import FCOSAssigner
from anchorkit.detect.selectors import CenternessGate, ObjectnessGate
from anchorkit.geometry.generators import Strides
from anchorkit.geometry.points import AnchorPoints
from anchorkit.geometry.resize import ShortSide
from anchorkit.interop.configs.mmdet import parts
from anchorkit.interop.configs.mmdet.resize import read_resize
from anchorkit.interop.configs.section import Section
from anchorkit.losses.classification import FocalLoss
from anchorkit.losses.points import FCOSLoss, YoloXLoss
from anchorkit.losses.regression import IoULoss, SquaredIoULoss
from anchorkit.part import Count, Fraction, NonNegative, Positive
from anchorkit.recipes.presets import preset
from anchorkit.recipes.recipe import Recipe

_RANGES = (-1, 64), (64, 128), (128, 256), (256, 512), (512, 1e8)


def read_points(owner: Section, key: str, default: tuple[int, ...], offset: float = 0.5) -> AnchorPoints:
    """Return anchor points on the strides that `owner` lists under `key`."""
    strides = owner.get(key, Strides, default)
    if list(strides) != sorted(set(strides)):
        raise owner.refusal(key, "List the levels finest first.")
    return AnchorPoints(strides, offset)


def read_fcos(config: Section, head: Section) -> Recipe:
    """Return the recipe of an FCOS head, which assigns by its own settings and never reads train_cfg."""
    generator = read_points(head, "strides", (4, 8, 16, 32, 64))
    ranges = head.get("regress_ranges", tuple[tuple[float, Positive], ...], _RANGES)
    if len(ranges) != len(generator.strides):
        raise head.refusal("regress_ranges", f"Give one for each of the strides {list(generator.strides)}.")
    samples = head.get("center_sampling", bool, False)
    radius = head.get("center_sample_radius", Positive, 1.5) if samples else None

    loss = head["loss_cls"]
    test = parts.stage(config, "test_cfg")
    loss.expect("type", "FocalLoss")
    config.notes.append(
        "mmdetection weighs FCOS's box loss by centerness, and takes no square root of its scores. The "
        "recipe has torchvision's losses and scores."
    )
    return preset(
        "fcos",
        num_classes=head.get("num_classes", Count, 80),
        resize=read_resize(config, ShortSide()),
        generator=generator,
        assigner=FCOSAssigner(radius, ranges, closed_ranges=True, round_areas=False),
        box_loss=parts.iou_loss(head["loss_bbox"], IoULoss("giou")),
        criterion=FCOSLoss(
            FocalLoss(loss.get("alpha", Fraction, 0.25), loss.get("gamma", NonNegative, 2)),
            *(parts.weight(head, key, 1) for key in ("loss_cls", "loss_bbox", "loss_centerness")),
        ),
        selector=CenternessGate(test.get("score_thr", Fraction, 0.05), parts.cap(test, "nms_pre", 1000)),
        postprocess=parts.postprocess(head, test, "class", 100),
        nms=parts.nms(test, 0.5),
    )


def read_yolox(config: Section, head: Section) -> Recipe:
    """Return the recipe of a YOLOX head. mmyolo's keeps its levels and classes in a `head_module`."""
    module, key = (head["head_module"], "featmap_strides") if "head_module" in head else (head, "strides")
    rule = parts.stage(config, "train_cfg")["assigner"]
    test = parts.stage(config, "test_cfg")
    rule.choice("type", ("SimOTAAssigner", "PoseSimOTAAssigner"), "SimOTAAssigner")
    rule.require("iou_calculator", {"type": "BboxOverlaps2D"})
    radius = rule.get("center_radius", Positive, 2.5)
    config.notes.append(
        f"mmdetection's SimOTA prefers the cells that are both within {radius:g} strides of a box's centre "
        "and inside it. The recipe's takes all within that radius: the same boxes are covered, but small "
        "ones have more candidates."
    )
    return preset(
        "yolox",
        num_classes=module.get("num_classes", Count, 80),
        resize=read_resize(config, preset("yolox").resize),
        generator=read_points(module, key, (8, 16, 32)),
        assigner=SimOTAAssigner(
            radius,
            rule.get("candidate_topk", AnchorCount, 10),
            rule.get("iou_weight", NonNegative, 3) / rule.get("cls_weight", Positive, 1),
        ),
        box_loss=parts.iou_loss(head["loss_bbox"], SquaredIoULoss()),
        criterion=YoloXLoss(
            parts.weight(head, "loss_bbox", 5),
            parts.weight(head, "loss_obj", 1),
            parts.weight(head, "loss_cls", 1),
        ),
        selector=ObjectnessGate(test.get("score_thr", Fraction, 0.01), test.get("multi_label", bool, False)),
        max_detections=parts.cap(test, "max_per_img", -1),
        nms=parts.nms(test, 0.65),
    )
