"""Reads mmdetection's configs as recipes. Where one has no train_cfg or test_cfg, the stock model's apply."""

import re
from dataclasses import replace
from typing import Any

from anchorkit.assign.atss import ATSSAssigner
from anchorkit.assign.dynamic import TaskAlignedAssigner
from anchorkit.assign.grid import GridAssigner
from anchorkit.assign.iou import IoUAssigner
from anchorkit.assign.samplers import BalancedSampler, HardNegativeMiner
from anchorkit.assign.targets import Border
from anchorkit.assign.yolo import ShapeAssigner
from anchorkit.detect.postprocess import Postprocess
from anchorkit.detect.selectors import ObjectnessGate, TopPerLevel
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.coders import DeltaCoder
from anchorkit.geometry.resize import ShortSide, Stretch
from anchorkit.interop.configs.mmdet import parts
from anchorkit.interop.configs.mmdet.anchors import read_generator
from anchorkit.interop.configs.mmdet.mmyolo import read_mmyolo
from anchorkit.interop.configs.mmdet.points import read_fcos, read_yolox
from anchorkit.interop.configs.mmdet.resize import read_resize
from anchorkit.interop.configs.section import Section
from anchorkit.losses.anchor_loss import AnchorLoss
from anchorkit.losses.classification import FocalLoss, SoftmaxLoss
from anchorkit.losses.regression import BoxLoss, SmoothL1Loss
from anchorkit.losses.yolo import DarknetLoss
from anchorkit.part import Count, Fraction, NonNegative, Positive, Threshold
from anchorkit.recipes.box_head import BoxHead
from anchorkit.recipes.presets import preset
from anchorkit.recipes.recipe import Recipe, TrainingProposals

_REWEIGHED = "The recipe has its anchors and assignment, but does not weigh the samples again."
_NARROWED = "It picks its positives among the assigner's, by their losses, so an audit counts candidates."
# Heads that assign by their train_cfg, and where the recipe departs from each.
_ANCHOR_HEADS = {
    **dict.fromkeys(
        ("RetinaHead", "RetinaSepBNHead", "AnchorHead", "SSDHead", "GFLHead", "LDHead", "VFNetHead")
    ),
    **dict.fromkeys(("PISARetinaHead", "PISASSDHead"), _REWEIGHED),
    **dict.fromkeys(("PAAHead", "LADHead"), _NARROWED),
    "ATSSHead": "The recipe has its anchors and assignment, but no centerness in the loss or the scores.",
    "ATSSVLFusionHead": "In training, its sides are one pixel off the recipe's, which can tip a match.",
    "TOODHead": "It picks its best anchors before it drops those outside the box, so it may keep fewer.",
    "YOLACTHead": "The recipe has its boxes and classes alone.",
}
_OWN_CODER_HEADS = "GFLHead", "LDHead", "VFNetHead", "ATSSVLFusionHead", "TOODHead"
_ATSS_HEADS = "ATSSHead", "GFLHead", "LDHead", "VFNetHead", "ATSSVLFusionHead"
_MINING_HEADS = "SSDHead", "PISASSDHead", "YOLACTHead"
_MASK_HEADS = "CondInstBboxHead", "BoxInstBboxHead"
_FCOS_HEADS = "FCOSHead", "NASFCOSHead", *_MASK_HEADS
_DENSE_HEADS = (*_ANCHOR_HEADS, *_FCOS_HEADS, "YOLOV3Head", "YOLOXHead")
# These can inherit a plain generator and a MaxIoUAssigner from their base config, and do not go by them.
_HEADS_WITH_OWN_RULES = (
    *("FreeAnchorRetinaHead", "FSAFHead", "YOLOFHead", "DDODHead", "GARetinaHead", "SABLRetinaHead"),
    *("GARPNHead", "CascadeRPNHead", "EmbeddingRPNHead"),
)
_VFNET_ANCHORS = {"type": "AnchorGenerator", "ratios": [1], "scales": [8], "strides": [8, 16, 32, 64, 128]}
_SCOPE = re.compile(r"^(mmdet|mmyolo|mmcv)\.")
_TRAINING_KEYS = (
    *("assigner", "sampler", "allowed_border", "pos_weight", "debug", "smoothl1_beta", "neg_pos_ratio"),
    *("isr", "carl", "initial_epoch", "initial_assigner", "alpha", "beta"),
)
_MAX_IOU_KEYS = (
    *("type", "pos_iou_thr", "neg_iou_thr", "min_pos_iou", "gt_max_assign_all", "match_low_quality"),
    *("ignore_iof_thr", "ignore_wrt_candidates", "gpu_assign_thr", "iou_calculator"),
)


def read_mmdet(config: Section) -> Recipe:
    """Return the recipe of a config's `model`."""
    config = Section(_unscoped(config.values), notes=config.notes)
    return _read(config, parts.detector(config)).replace(framework="mmdet")


def _read(config: Section, model: Section) -> Recipe:
    if "rpn_head" in model:
        head = model["rpn_head"]
        if _is_unknown_anchor_head(head, parts.stage(config, "train_cfg")["rpn"]):
            return _unknown_head(config, head, is_rpn=True)
        if head.choice("type", ("RPNHead", "FCOSHead"), "RPNHead") == "RPNHead":
            return _two_stage(config, head)
        head.note("type", "The recipe is that first stage alone.")
        return read_fcos(config, head)
    if "bbox_head" not in model:
        raise AnchorkitError(
            "has no model with a bbox_head or an rpn_head, so it has no anchors. Give a detector's config."
        )
    head = model["bbox_head"]
    if "head_module" in head:
        return read_mmyolo(config, head)
    if _is_unknown_anchor_head(head, parts.stage(config, "train_cfg")):
        return _unknown_head(config, head, is_rpn=False)
    kind = head.choice("type", _DENSE_HEADS, _implied_head(head))
    if kind in _MASK_HEADS:
        head.note("type", "The recipe has no masks, so it samples about a box's centre and not its mask's.")
    if kind == "VFNetHead" and not head.get("use_atss", bool, True):
        anchors = head.get("anchor_generator", dict, _VFNET_ANCHORS)
        head = replace(head, values={**head.values, "strides": anchors.get("strides")})
        kind = "FCOSHead"
    if kind in _FCOS_HEADS:
        return read_fcos(config, head)
    if kind == "YOLOXHead":
        return read_yolox(config, head)
    return _yolo(config, head) if kind == "YOLOV3Head" else _one_stage(config, head, kind)


def _unscoped(value: Any) -> Any:
    """Drop the package from the names of types, as in 'mmdet.FocalLoss'."""
    if isinstance(value, dict):
        return {key: _unscoped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_unscoped, value))
    return _SCOPE.sub("", value) if isinstance(value, str) else value


def _implied_head(head: Section) -> str:
    """Return the kind of head for a config that names none. Our exports do not, to keep the user's."""
    if "featmap_strides" in head:
        return "YOLOV3Head"
    return "SSDHead" if head["anchor_generator"].values.get("type") == "SSDAnchorGenerator" else "RetinaHead"


def _is_unknown_anchor_head(head: Section, train: Section) -> bool:
    """Return whether a head that we do not know has an AnchorGenerator and a MaxIoUAssigner."""
    known = {name.lower() for name in (*_DENSE_HEADS, "RPNHead", *_HEADS_WITH_OWN_RULES)}
    return (
        head.get("type", str, "RPNHead").lower() not in known
        and head["anchor_generator"].values.get("type") in ("AnchorGenerator", "SSDAnchorGenerator")
        and train["assigner"].values.get("type") == "MaxIoUAssigner"
    )


def _unknown_head(config: Section, head: Section, *, is_rpn: bool) -> Recipe:
    """Return the head's anchors, assigner and input size, in a stock recipe that stands in for the rest."""
    model = parts.detector(config)
    train = parts.stage(config, "train_cfg")
    if is_rpn:
        train = train["rpn"]
        num_classes, _ = _box_head(model["roi_head"], parts.stage(config, "train_cfg"), Section({}))
    else:
        num_classes = head.get("num_classes", Count, 80)
    stock = "Faster R-CNN" if is_rpn else "RetinaNet"
    head.note(
        "type",
        "anchorkit does not know that head. The recipe has its anchors and its MaxIoUAssigner, which hold if "
        f"the head uses them as they are. The losses and the inference are {stock}'s.",
    )
    return preset(
        "faster-rcnn" if is_rpn else "retinanet",
        num_classes=num_classes,
        resize=read_resize(config, ShortSide()),
        generator=read_generator(head["anchor_generator"]),
        assigner=_assigner(train["assigner"], IoUAssigner()),
        border=_allowed_border(train),
    )


def _one_stage(config: Section, head: Section, kind: str) -> Recipe:
    train, test = parts.stage(config, "train_cfg"), parts.stage(config, "test_cfg")
    by_default = kind == "VFNetHead" and "anchor_generator" not in head
    generator = read_generator(Section(_VFNET_ANCHORS) if by_default else head["anchor_generator"])
    if kind in _MINING_HEADS:
        side = head["anchor_generator"].get("input_size", Count, max(generator.strides))
        resize = read_resize(config, Stretch((side, side)))
        stock: Any = IoUAssigner(0.5, 0.5, "claim-first")
        box_loss: BoxLoss = SmoothL1Loss(train.get("smoothl1_beta", NonNegative, 1))
        miner = HardNegativeMiner(train.get("neg_pos_ratio", Positive, 3))
        criterion = AnchorLoss(SoftmaxLoss(), miner, box_weight=parts.weight(head, "loss_bbox", 1))
    else:
        resize = read_resize(config, ShortSide())
        stock = ATSSAssigner() if kind in _ATSS_HEADS else IoUAssigner(0.4, 0.5, "claim-ties")
        box_loss = _box_loss(head)
        criterion = _criterion(head, train, FocalLoss(), None)
    if departure := _ANCHOR_HEADS[kind]:
        head.note("type", departure)
    if kind in _OWN_CODER_HEADS:
        head.note("type", "The recipe has its anchors and assignment, with RetinaNet's coder and scores.")
    rule = train["assigner"]
    if kind == "ATSSVLFusionHead":  # Its IoU adds that pixel back, and one to the box.
        rule = replace(
            rule, values={key: value for key, value in rule.values.items() if key != "iou_calculator"}
        )
    assigner = _task_aligned(train) if kind == "TOODHead" else _assigner(rule, stock)
    softmax = isinstance(criterion.classification, SoftmaxLoss)
    return Recipe(
        num_classes=head.get("num_classes", Count, 80),
        resize=resize,
        generator=generator,
        assigner=assigner,
        border=_border(train),
        coder=DeltaCoder((10, 10, 5, 5)) if kind in _OWN_CODER_HEADS else _coder(head),
        box_loss=box_loss,
        criterion=criterion,
        selector=TopPerLevel(
            test.get("score_thr", Fraction, 0.05),
            parts.cap(test, "nms_pre", 1000),
            "softmax" if softmax else "sigmoid",
        ),
        postprocess=parts.postprocess(head, test, "class", 100),
        nms=parts.nms(test, 0.5),
    )


def _two_stage(config: Section, head: Section) -> Recipe:
    model = parts.detector(config)
    train = parts.stage(config, "train_cfg")
    test = parts.stage(config, "test_cfg")
    proposals = train["rpn_proposal"]
    criterion = _criterion(head, train["rpn"], FocalLoss(None, 0), BalancedSampler(256, 0.5))
    softmax = isinstance(criterion.classification, SoftmaxLoss)
    nms = parts.nms(test["rpn"], 0.7)
    proposals["nms"].expect("iou_threshold", nms.iou_threshold)
    num_classes, box_head = _box_head(model["roi_head"], train, test["rcnn"])
    return Recipe(
        num_classes=num_classes,
        resize=read_resize(config, ShortSide()),
        generator=read_generator(head["anchor_generator"]),
        assigner=_assigner(train["rpn"]["assigner"], IoUAssigner(0.3, 0.7, "claim-ties", 0.3)),
        border=_border(train["rpn"]),
        coder=_coder(head),
        box_loss=_box_loss(head),
        criterion=criterion,
        selector=TopPerLevel(
            None, parts.cap(test["rpn"], "nms_pre", 1000), "softmax" if softmax else "sigmoid"
        ),
        postprocess=parts.postprocess(head, test["rpn"], "level", 1000),
        nms=nms,
        training_proposals=TrainingProposals(
            parts.cap(proposals, "nms_pre", 2000), None, proposals.get("max_per_img", Count, 1000)
        ),
        box_head=box_head,
    )


def _box_head(roi: Section, train: Section, test: Section) -> tuple[int, BoxHead]:
    """Return the class count and the second stage. It has no anchors, so what we lack of it only warns."""
    if isinstance(roi.values.get("bbox_head"), list | tuple):
        roi.note("type", "The RPN is read in full, but the box head is only the first of its stages.")
        roi, train = _first_of(roi, "bbox_head"), _first_of(train, "rcnn")
    elif roi.get("type", str, "StandardRoIHead") != "StandardRoIHead":
        roi.note("type", "The RPN is read in full, but the box head is a plain one.")
    head, rule = roi["bbox_head"], train["rcnn"]["assigner"]
    if "bbox_head" not in roi:
        return 80, BoxHead()
    num_classes = head.get("num_classes", Count, 80)
    try:
        assigner = _assigner(rule, IoUAssigner(0.5, 0.5, "none"))
        if not isinstance(assigner, IoUAssigner):
            raise rule.refusal("type", "A box head matches by IoU.")
        if assigner.promotion != "none" and assigner.min_promoted_iou <= assigner.positive_iou:
            rule.note("match_low_quality", "The recipe's box head promotes no region.")
        train["rcnn"]["sampler"].expect("add_gt_as_proposals", True)
        for key, value in (("type", "CrossEntropyLoss"), ("use_sigmoid", False), ("loss_weight", 1)):
            head["loss_cls"].expect(key, value)
        head["loss_bbox"].expect("loss_weight", 1)
        return num_classes, BoxHead(
            positive_iou=assigner.positive_iou,
            background_iou=(0, assigner.background_iou),
            sampler=_sampler(train["rcnn"], BalancedSampler(512, 0.25)) or BalancedSampler(512, 0.25),
            coder=_coder(head, (0.1, 0.1, 0.2, 0.2)),
            box_loss=_box_loss(head, 1),
            score_threshold=test.get("score_thr", Fraction, 0.05),
            postprocess=Postprocess(max_detections=parts.cap(test, "max_per_img", 100)),
            nms=parts.nms(test, 0.5),
        )
    except AnchorkitError as error:
        roi.notes.append(f"The RPN is read in full, but the box head is the standard one, because {error}")
        return num_classes, BoxHead()


def _first_of(section: Section, key: str) -> Section:
    """Return the section with only the first of a cascade's stages under `key`."""
    stages = section.values.get(key)
    first = stages[0] if isinstance(stages, list | tuple) and stages else stages
    return Section({**section.values, key: first}, section.prefix, section.notes)


def _yolo(config: Section, head: Section) -> Recipe:
    rule = parts.stage(config, "train_cfg")["assigner"]
    test = parts.stage(config, "test_cfg")
    head["anchor_generator"].choice("type", ["YOLOAnchorGenerator"])
    if not rule.values:
        config.notes.append("The config has no train_cfg, so the recipe has darknet's assignment.")
    config.notes.append("The recipe has darknet's box loss, which weighs the sides half as much as this one.")
    return preset(
        "yolov3",
        num_classes=head.get("num_classes", Count, 80),
        resize=read_resize(config, ShortSide(608, 608)),
        generator=read_generator(head["anchor_generator"]),
        assigner=_grid_assigner(rule) if rule.values else ShapeAssigner(),
        criterion=DarknetLoss(
            box_weight=head["loss_xy"].get("loss_weight", NonNegative, 1),
            objectness_weight=head["loss_conf"].get("loss_weight", NonNegative, 1),
            class_weight=head["loss_cls"].get("loss_weight", NonNegative, 1),
            favour_small_boxes=False,
        ),
        selector=ObjectnessGate(test.get("score_thr", Fraction, 0.05), multi_label=True),
        max_detections=parts.cap(test, "max_per_img", 100),
        nms=parts.nms(test, 0.45),
    )


def _grid_assigner(rule: Section) -> GridAssigner:
    rule.choice("type", ["GridAssigner"], "GridAssigner")
    rule.allow_only(
        ("type", "pos_iou_thr", "neg_iou_thr", "min_pos_iou", "gt_max_assign_all", "iou_calculator")
    )
    rule.require("gt_max_assign_all", True)
    rule.require("iou_calculator", {"type": "BboxOverlaps2D"})
    return GridAssigner(
        rule.get("neg_iou_thr", Fraction),
        rule.get("pos_iou_thr", Fraction),
        rule.get("min_pos_iou", Fraction, 0),
    )


def _task_aligned(train: Section) -> TaskAlignedAssigner:
    train["assigner"].choice("type", ["TaskAlignedAssigner"], "TaskAlignedAssigner")
    parts.note_warm_up(train)
    powers = train.get("alpha", NonNegative, 1), train.get("beta", Positive, 6)
    return TaskAlignedAssigner(train["assigner"].get("topk", Count, 13), *powers, "iou", min_side=0)


def _border(train: Section) -> Border | None:
    train.allow_only(_TRAINING_KEYS)
    train.expect("pos_weight", -1)
    return _allowed_border(train)


def _allowed_border(train: Section) -> Border | None:
    margin = train.get("allowed_border", float, -1)
    return Border(margin, before_matching=True) if margin >= 0 else None


def _assigner(rule: Section, stock: IoUAssigner | ATSSAssigner) -> IoUAssigner | ATSSAssigner:
    if not rule.values:
        return stock
    kind = rule.choice("type", ("MaxIoUAssigner", "ATSSAssigner"), "MaxIoUAssigner")
    rule.require("iou_calculator", {"type": "BboxOverlaps2D"})
    if rule.get("ignore_iof_thr", float, -1) > 0:
        rule.require("ignore_iof_thr", -1)
    if kind == "ATSSAssigner":
        rule.allow_only(("type", "topk", "iou_calculator", "ignore_iof_thr"))
        return ATSSAssigner(rule.get("topk", Count))
    rule.allow_only(_MAX_IOU_KEYS)
    if isinstance(rule.values.get("neg_iou_thr"), list | tuple):
        _, background = rule.get("neg_iou_thr", tuple[Fraction, Threshold])
        rule.require("neg_iou_thr", [0, background])
    else:
        background = rule.get("neg_iou_thr", Threshold)
    positive = rule.get("pos_iou_thr", Threshold)
    if not rule.get("match_low_quality", bool, True):
        return IoUAssigner(background, positive, "none")
    promotion: Any = "claim-ties" if rule.get("gt_max_assign_all", bool, True) else "claim-first"
    return IoUAssigner(background, positive, promotion, rule.get("min_pos_iou", Fraction, 0))


def _coder(head: Section, stds: tuple[float, ...] = (1, 1, 1, 1)) -> DeltaCoder:
    coder = head["bbox_coder"]
    coder.choice("type", ["DeltaXYWHBBoxCoder"], "DeltaXYWHBBoxCoder")
    coder.expect("target_means", [0, 0, 0, 0])
    coder.expect("add_ctr_clamp", False)
    x, y, width, height = coder.get("target_stds", tuple[Positive, Positive, Positive, Positive], stds)
    return DeltaCoder((1 / x, 1 / y, 1 / width, 1 / height))


def _box_loss(head: Section, default_beta: float = 1 / 9) -> parts.StockLoss:
    loss = head["loss_bbox"]
    kind = loss.get("type", str, None)
    if kind not in (None, "SmoothL1Loss", "L1Loss"):
        return parts.iou_loss(loss, SmoothL1Loss(0))
    head.expect("reg_decoded_bbox", False)
    return SmoothL1Loss(0 if kind == "L1Loss" else loss.get("beta", NonNegative, 1 if kind else default_beta))


def _criterion(
    head: Section, train: Section, stock: FocalLoss, sampler: BalancedSampler | None
) -> AnchorLoss:
    loss = head["loss_cls"]
    kind = loss.get("type", str, None)
    classification: FocalLoss | SoftmaxLoss = stock
    if kind == "FocalLoss":
        classification = FocalLoss(loss.get("alpha", Fraction, 0.25), loss.get("gamma", NonNegative, 2))
    elif kind == "CrossEntropyLoss":
        classification = FocalLoss(None, 0) if loss.get("use_sigmoid", bool, False) else SoftmaxLoss()
        loss.expect("class_weight", None)
    elif kind is not None:
        loss.note("type", f"The recipe uses {stock} instead.")
    sampler = _sampler(train, sampler)
    return AnchorLoss(
        classification,
        sampler,
        normalizer="sampled" if sampler else "batch-positives",
        class_weight=loss.get("loss_weight", NonNegative, 1),
        box_weight=head["loss_bbox"].get("loss_weight", NonNegative, 1),
    )


def _sampler(train: Section, stock: BalancedSampler | None) -> BalancedSampler | None:
    sampler = train["sampler"]
    if not sampler.values:
        return stock
    if sampler.get("type", str, "RandomSampler") == "PseudoSampler":
        return None
    sampler.expect("type", "RandomSampler")
    sampler.expect("neg_pos_ub", -1)
    return BalancedSampler(sampler.get("num", Count), sampler.get("pos_fraction", Fraction))
