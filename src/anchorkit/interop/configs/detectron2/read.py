"""Reads detectron2's YAML as a recipe. Each default here is detectron2's own for an absent key."""

import difflib
import functools
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml

from anchorkit.assign.iou import IoUAssigner
from anchorkit.assign.samplers import BalancedSampler
from anchorkit.assign.targets import Border
from anchorkit.detect.postprocess import Postprocess
from anchorkit.detect.suppression import NMS
from anchorkit.errors import AnchorkitError
from anchorkit.files import YamlLoader, load_yaml
from anchorkit.geometry.coders import DeltaCoder
from anchorkit.geometry.generators import PerLevel, SizeRatioAnchors
from anchorkit.geometry.resize import ShortSide, Side
from anchorkit.interop.configs.arithmetic import Arithmetic
from anchorkit.interop.configs.bases import Bases
from anchorkit.interop.configs.section import Section
from anchorkit.losses.regression import IoULoss, SmoothL1Loss
from anchorkit.part import Count, Fraction, NonNegative, Positive, Threshold
from anchorkit.recipes.box_head import BoxHead
from anchorkit.recipes.presets import preset
from anchorkit.recipes.recipe import Recipe

_Weights = tuple[Positive, Positive, Positive, Positive]
_Sides = Annotated[list[Side], msgspec.Meta(min_length=1)]

_FEATURE = re.compile(r"(res|p)([1-9])", re.IGNORECASE)
_SECTIONS = "META_ARCHITECTURE", "ANCHOR_GENERATOR", "PROPOSAL_GENERATOR", "RETINANET", "RPN", "ROI_HEADS"
_SHARED_KEYS = "IN_FEATURES IOU_THRESHOLDS IOU_LABELS BBOX_REG_WEIGHTS BBOX_REG_LOSS_TYPE"
_RETINANET_KEYS = f"""{_SHARED_KEYS} NUM_CLASSES NUM_CONVS NORM PRIOR_PROB FOCAL_LOSS_ALPHA FOCAL_LOSS_GAMMA
    SMOOTH_L1_LOSS_BETA SCORE_THRESH_TEST TOPK_CANDIDATES_TEST NMS_THRESH_TEST""".split()
_RPN_KEYS = f"""{_SHARED_KEYS} HEAD_NAME CONV_DIMS BOUNDARY_THRESH BATCH_SIZE_PER_IMAGE POSITIVE_FRACTION
    LOSS_WEIGHT BBOX_REG_LOSS_WEIGHT SMOOTH_L1_BETA NMS_THRESH PRE_NMS_TOPK_TRAIN PRE_NMS_TOPK_TEST
    POST_NMS_TOPK_TRAIN POST_NMS_TOPK_TEST""".split()


class Detectron2Loader(YamlLoader):
    """Reads the arithmetic under the `eval` tag of the stock RetinaNet, and builds no other object."""

    def __init__(self, stream: str) -> None:
        super().__init__(stream)
        self._arithmetic = Arithmetic()

    def construct_arithmetic(self, node: yaml.Node) -> Any:
        try:
            match node:
                case yaml.SequenceNode(value=[yaml.ScalarNode(value=text)]):
                    return self._arithmetic.read(text)
            raise AnchorkitError("it must hold one expression, in quotes and square brackets.")
        except AnchorkitError as error:
            problem = f"under the eval tag, {str(error).removesuffix('.')}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_tuple(self, node: Any) -> Any:
        return self.construct_sequence(node, deep=True)

    def construct_yaml_int(self, node: Any) -> Any:
        # In hexadecimal, a number can be longer than Python will print in a message.
        return int(str(super().construct_yaml_int(node)))


Detectron2Loader.add_constructor("tag:yaml.org,2002:int", Detectron2Loader.construct_yaml_int)
Detectron2Loader.add_constructor(
    "tag:yaml.org,2002:python/object/apply:eval", Detectron2Loader.construct_arithmetic
)
Detectron2Loader.add_constructor("tag:yaml.org,2002:python/tuple", Detectron2Loader.construct_tuple)


def with_bases(document: Any, path: Path, bases: Bases | None = None) -> dict[str, Any]:
    """Return the parsed file merged over its `_BASE_` files, with keys in upper case."""
    if not isinstance(document, dict):
        raise AnchorkitError(f"{path}: must hold 'KEY: value' lines, as a detectron2 config does.")
    bases = bases or Bases("_BASE_", path)
    # Cached, because an alias may repeat one long text many times.
    own = _decoded(document, path, functools.cache(functools.partial(_literal, Arithmetic())))
    merged: dict[str, Any] = {}
    for base in bases.of(path, own.pop("_BASE_", None)):
        _merge(with_bases(load_yaml(base, Detectron2Loader), base, bases), merged)
    _merge(own, merged)
    return merged


def _decoded(value: Any, path: Path, literal: Callable[[str], Any]) -> Any:
    """Return a value with its keys in upper case, and with tuples written as text parsed."""
    if not isinstance(value, dict):
        return literal(value) if isinstance(value, str) else value
    folded = {str(key)[:100].upper(): _decoded(item, path, literal) for key, item in value.items()}
    if len(folded) < len(value):
        raise AnchorkitError(f"{path}: has two keys that differ only in letter case. Remove one.")
    return folded


def _literal(arithmetic: Arithmetic, text: str) -> Any:
    """Read text such as "(640, 800)". Other text stays as it is, and is refused only if we need it."""
    if text.startswith(("(", "[")):
        with suppress(AnchorkitError):
            return arithmetic.read(text)
    return text


def _merge(child: dict[str, Any], merged: dict[str, Any]) -> None:
    for key, value in child.items():
        if isinstance(value, dict) and isinstance(merged.get(key), dict):
            _merge(value, merged[key])
        elif value is not None:  # A heading with nothing under it must not erase its base.
            merged[key] = value


def read_detectron2(config: Section) -> Recipe:
    """Return the recipe of a RetinaNet, an R-CNN or an RPN."""
    model = config["MODEL"]
    _check_headings(config, model)
    architectures = "RetinaNet", "GeneralizedRCNN", "PanopticFPN", "ProposalNetwork"
    architecture = model.choice("META_ARCHITECTURE", architectures, "GeneralizedRCNN")
    cap = config["TEST"].get("DETECTIONS_PER_IMAGE", Count, 100)
    if architecture == "RetinaNet":
        return _retinanet(config, cap)
    rpn = _rpn(config)
    if architecture == "ProposalNetwork":
        return rpn
    return rpn.replace(box_head=_box_head(model["ROI_HEADS"], model["ROI_BOX_HEAD"], cap))


def _check_headings(config: Section, model: Section) -> None:
    """Refuse a heading that is misplaced or misspelt. Others pass, since projects add their own."""
    if misplaced := config.values.keys() & _SECTIONS:
        raise AnchorkitError(f"{min(misplaced)} is at the top level. Indent it under MODEL.")
    for section, known in ((config, ("MODEL", "INPUT", "_BASE_")), (model, _SECTIONS)):
        for key in section.values.keys() - known:
            if meant := difflib.get_close_matches(str(key)[:40], known, n=1, cutoff=0.85):
                raise AnchorkitError(f"unknown key {f'{section.prefix}{key}'!r}. Did you mean {meant[0]!r}?")


def _retinanet(config: Section, cap: int) -> Recipe:
    head = config["MODEL"]["RETINANET"]
    head.allow_only(_RETINANET_KEYS)
    alpha = head.get("FOCAL_LOSS_ALPHA", float, 0.25)
    return preset(
        "retinanet",
        **_first_stage(config, head, ["p3", "p4", "p5", "p6", "p7"], [0.4, 0.5]),
        num_classes=head.get("NUM_CLASSES", Count, 80),
        box_loss=_box_loss(head, head.get("SMOOTH_L1_LOSS_BETA", NonNegative, 0.1)),
        alpha=None if alpha < 0 else alpha,
        gamma=head.get("FOCAL_LOSS_GAMMA", NonNegative, 2),
        score_threshold=head.get("SCORE_THRESH_TEST", Fraction, 0.05),
        top_k=head.get("TOPK_CANDIDATES_TEST", Count, 1000),
        iou_threshold=head.get("NMS_THRESH_TEST", Fraction, 0.5),
        max_detections=cap,
    )


def _rpn(config: Section) -> Recipe:
    model = config["MODEL"]
    rpn, proposals = model["RPN"], model["PROPOSAL_GENERATOR"]
    proposals.choice("NAME", ["RPN"], "RPN")
    rpn.allow_only(_RPN_KEYS)
    margin = rpn.get("BOUNDARY_THRESH", float, -1)
    weight = rpn.get("LOSS_WEIGHT", NonNegative, 1)
    return preset(
        "faster-rcnn",
        **_first_stage(config, rpn, ["res4"], [0.3, 0.7]),
        num_classes=model["ROI_HEADS"].get("NUM_CLASSES", Count, 80),
        border=Border(margin) if margin >= 0 else None,
        box_loss=_box_loss(rpn, rpn.get("SMOOTH_L1_BETA", NonNegative, 0)),
        sampler=_sampler(rpn, 256, 0.5),
        class_weight=weight,
        box_weight=weight * rpn.get("BBOX_REG_LOSS_WEIGHT", NonNegative, 1),
        top_k=rpn.get("PRE_NMS_TOPK_TEST", Count, 6000),
        max_detections=rpn.get("POST_NMS_TOPK_TEST", Count, 1000),
        training_top_k=rpn.get("PRE_NMS_TOPK_TRAIN", Count, 12000),
        training_max_proposals=rpn.get("POST_NMS_TOPK_TRAIN", Count, 2000),
        min_side=proposals.get("MIN_SIZE", NonNegative, 0),
        iou_threshold=rpn.get("NMS_THRESH", Fraction, 0.7),
    )


def _first_stage(config: Section, head: Section, features: list[str], ious: list[float]) -> dict[str, Any]:
    """Return the resize rule, generator, assigner and coder of a RetinaNet or an RPN."""
    features = head.get("IN_FEATURES", list[str], features)
    if not features or not all(map(_FEATURE.fullmatch, features)):
        raise head.refusal(
            "IN_FEATURES", "Strides are known only for p2, p3, ... and res2 to res5. Use those."
        )
    dilation = config["MODEL"]["RESNETS"].get("RES5_DILATION", Count, 1)
    strides = tuple(2 ** int(name[-1]) // (dilation if name.lower() == "res5" else 1) for name in features)
    if list(strides) != sorted(set(strides)):
        raise head.refusal("IN_FEATURES", "List each level once, finest first.")

    anchors = config["MODEL"]["ANCHOR_GENERATOR"]
    anchors.allow_only(["NAME", "SIZES", "ASPECT_RATIOS", "ANGLES", "OFFSET"])
    anchors.choice("NAME", ["DefaultAnchorGenerator"], "DefaultAnchorGenerator")
    sizes = anchors.get("SIZES", PerLevel, (32, 64, 128, 256, 512))
    ratios = anchors.get("ASPECT_RATIOS", PerLevel, (0.5, 1, 2))
    for key, lists in (("SIZES", sizes), ("ASPECT_RATIOS", ratios)):
        if isinstance(lists[0], tuple) and len(lists) not in (1, len(features)):
            raise AnchorkitError(
                f"{anchors.prefix}{key} has {len(lists)} lists but {head.prefix}IN_FEATURES has "
                f"{len(features)} levels ({', '.join(features)}). Give one list, or one for each level."
            )
    if len(set(ratios)) == 1 and isinstance(ratios[0], tuple):
        ratios = ratios[0]
    return {
        "resize": _resize(config["INPUT"], pad_multiple=32 if features[0][0] in "pP" else 1),
        "generator": SizeRatioAnchors(sizes, ratios, strides, anchors.get("OFFSET", Fraction, 0)),
        "assigner": IoUAssigner(*_thresholds(head, ious, [0, -1, 1])),
        "coder": DeltaCoder(head.get("BBOX_REG_WEIGHTS", _Weights, (1, 1, 1, 1))),
    }


def _resize(inputs: Section, pad_multiple: int) -> ShortSide:
    trained = inputs.get("MIN_SIZE_TRAIN", _Sides | Side, 800)
    trained = trained if isinstance(trained, list) else [trained]
    side = inputs.get("MIN_SIZE_TEST", int, 800)
    if not min(trained) <= side <= max(trained):
        side = max(trained)
        inputs.note("MIN_SIZE_TEST", f"Anchors are assigned in training, so the recipe takes its {side}.")
    return ShortSide(side, inputs.get("MAX_SIZE_TRAIN", Side, 1333), pad_multiple=pad_multiple)


def _thresholds(head: Section, ious: list[float], labels: list[int]) -> tuple[float, float]:
    """Return the IoU below which an anchor is background, and the one from which it is positive."""
    ious = head.get("IOU_THRESHOLDS", list[Threshold], ious)
    labels = head.get("IOU_LABELS", list[int], labels)
    if labels not in ([0, 1], [0, -1, 1]):
        raise head.refusal("IOU_LABELS", "anchorkit cannot express that. Use [0, -1, 1] or [0, 1].")
    if len(ious) != len(labels) - 1:
        raise head.refusal("IOU_THRESHOLDS", f"IOU_LABELS is {labels}, so give {len(labels) - 1}.")
    return ious[0], ious[-1]


def _box_head(heads: Section, box: Section, cap: int) -> BoxHead:
    if heads.get("NAME", str, "Res5ROIHeads").lower() not in ("res5roiheads", "standardroiheads"):
        heads.note("NAME", "The RPN is read in full, but the recipe's box head is one plain stage.")
    heads.expect("PROPOSAL_APPEND_GT", True)
    box.expect("BBOX_REG_LOSS_WEIGHT", 1)
    background, positive = _thresholds(heads, [0.5], [0, 1])
    return BoxHead(
        positive_iou=positive,
        background_iou=(0, background),
        sampler=_sampler(heads, 512, 0.25),
        coder=DeltaCoder(box.get("BBOX_REG_WEIGHTS", _Weights, (10, 10, 5, 5))),
        box_loss=_box_loss(box, box.get("SMOOTH_L1_BETA", NonNegative, 0)),
        score_threshold=heads.get("SCORE_THRESH_TEST", Fraction, 0.05),
        postprocess=Postprocess(max_detections=cap),
        nms=NMS(heads.get("NMS_THRESH_TEST", Fraction, 0.5)),
    )


def _sampler(head: Section, budget: int, fraction: float) -> BalancedSampler:
    return BalancedSampler(
        head.get("BATCH_SIZE_PER_IMAGE", Count, budget), head.get("POSITIVE_FRACTION", Fraction, fraction)
    )


def _box_loss(head: Section, beta: float) -> SmoothL1Loss | IoULoss:
    kind: Any = head.choice("BBOX_REG_LOSS_TYPE", ("smooth_l1", "giou", "diou", "ciou"), "smooth_l1")
    return SmoothL1Loss(beta) if kind == "smooth_l1" else IoULoss(kind)
