"""Reads the settings that the heads of mmdetection's and mmyolo's configs share."""

from typing import Any

from anchorkit.detect.postprocess import Postprocess
from anchorkit.detect.suppression import NMS
from anchorkit.interop.configs.section import Section
from anchorkit.losses.regression import IoULoss, SmoothL1Loss, SquaredIoULoss
from anchorkit.part import Fraction, NonNegative

StockLoss = SmoothL1Loss | IoULoss | SquaredIoULoss

_IOU_LOSSES: dict[str, Any] = {"GIoULoss": "giou", "DIoULoss": "diou", "CIoULoss": "ciou"}


def detector(config: Section) -> Section:
    """Return the model, or the detector within a tracker or a teacher and student."""
    model = config["model"]
    return model["detector"] if model["detector"].values else model


def stage(config: Section, key: str) -> Section:
    """Return train_cfg or test_cfg, which stood beside the model before version 2.9."""
    beside = key not in detector(config) and "type" not in config[key]
    return config[key] if beside and key in config else detector(config)[key]


def weight(head: Section, key: str, default: float) -> float:
    """Return a loss's weight. `default` is the head's, which holds only if the loss is not given at all."""
    return float(head[key].get("loss_weight", NonNegative, 1 if key in head else default))


def iou_loss(loss: Section, stock: StockLoss) -> StockLoss:
    """Return a loss on decoded boxes. `stock` stands in for any other, with a warning."""
    kind = loss.get("type", str, None)
    mode = "linear" if loss.values.get("linear") else loss.get("mode", str, "log")
    if kind in _IOU_LOSSES:
        return IoULoss(_IOU_LOSSES[kind])
    if kind == "IoULoss" and mode in ("linear", "square"):
        return IoULoss("iou") if mode == "linear" else SquaredIoULoss()
    if kind is not None:
        loss.note("type", f"The recipe uses {stock} instead.")
    return stock


def note_warm_up(train: Section) -> None:
    """Warn that the recipe leaves out the first epochs, in which some heads assign by ATSS."""
    if epochs := train.get("initial_epoch", int, 0):
        train.note(
            "initial_epoch", f"The recipe has the assignment that follows those {epochs} epochs of ATSS."
        )


def postprocess(head: Section, test: Section, within: Any, most: int) -> Postprocess:
    """Return the clipping, size filter and detection limit of a `test_cfg`.

    Args:
        within: the group inside which NMS compares boxes, unless the config makes it class-agnostic.
        most: the default limit on detections.
    """
    min_side = test.get("min_bbox_size", float, 0)
    return Postprocess(
        clip="before-nms" if head["bbox_coder"].get("clip_border", bool, True) else "never",
        min_side=min_side if min_side >= 0 else None,
        suppress_within="image" if test["nms"].get("class_agnostic", bool, False) else within,
        max_detections=cap(test, "max_per_img", test.get("max_num", int, most)),
    )


def nms(test: Section, threshold: float) -> NMS:
    """Return the NMS of a `test_cfg`. `threshold` is the default IoU threshold."""
    test["nms"].expect("type", "nms")
    # Earlier versions call the threshold iou_thr or nms_thr.
    early = test["nms"].get("iou_thr", Fraction, test.get("nms_thr", Fraction, threshold))
    return NMS(test["nms"].get("iou_threshold", Fraction, early))


def cap(section: Section, key: str, default: int) -> int | None:
    """Return a limit on a count, or None for mmdetection's -1."""
    count: int = section.get(key, int, default)
    return count if count > 0 else None
