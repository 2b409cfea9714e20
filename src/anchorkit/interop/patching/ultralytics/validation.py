"""Ignore regions in Ultralytics' validator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from ultralytics.utils import LOGGER, RANK

from anchorkit.errors import AnchorkitError
from anchorkit.geometry import rotated
from anchorkit.geometry.boxes import area, convert_boxes
from anchorkit.geometry.iou import intersection
from anchorkit.interop.patching.ultralytics.candidates import StepOptions, class_numbers

_SHARE_INSIDE = 0.5  # of a detection's area, as COCO's crowd regions have it at an IoU of 0.5


def ignoring_regions(validator: Any, ignore: Sequence[str | int] | None) -> Any:
    """Make a detection validator treat the boxes of some classes as ignore regions, and return it.

    The regions are not ground truth, and detections of their classes are dropped. So is a detection that
    matches no object and lies at least half inside one region.

    Args:
        validator: it is changed in place.
        ignore: the classes, or None for those that the dataset names.
    """
    if validator.args.task not in ("detect", "obb"):
        return validator
    get_dataloader = validator.get_dataloader
    update_metrics = validator.update_metrics

    def classes() -> Sequence[str | int] | None:
        # A validator that runs on its own reads the dataset only when it is called.
        return dataset_regions(validator.data) if ignore is None else ignore

    def get_dataloader_with_regions(*arguments: Any, **keywords: Any) -> Any:
        if regions := classes():
            load_regions(validator.args, regions, _class_names(validator))
        return get_dataloader(*arguments, **keywords)

    def update_counted_metrics(preds: list[dict[str, Tensor]], batch: dict[str, Any]) -> None:
        if regions := classes():
            preds, batch = _counted(validator, regions, preds, batch)
        update_metrics(preds, batch)

    validator.get_dataloader = get_dataloader_with_regions
    validator.update_metrics = update_counted_metrics
    return validator


def dataset_regions(data: dict[str, Any]) -> tuple[str, ...] | None:
    """Return the classes under a dataset YAML's `ignore` key, which `anchorkit convert` writes."""
    listed = data.get("ignore")
    if isinstance(listed, list) and listed and all(isinstance(name, str) for name in listed):
        return tuple(listed)
    return None


def load_regions(arguments: Any, ignore: Sequence[str | int], names: Sequence[str]) -> tuple[int, ...]:
    """Make sure that a loader with these arguments keeps the ignore regions, and return their classes."""
    if arguments.single_cls:
        raise AnchorkitError(
            "single_cls=True gives every box one class, so ignore= cannot tell the regions from the objects. "
            "Merge the other classes in the labels instead."
        )
    ignored = class_numbers(ignore, names)
    if RANK <= 0:
        listed = ", ".join(repr(names[number]) for number in ignored)
        LOGGER.info(f"anchorkit treats the boxes of {listed} as ignore regions. ignore=[] stops this.")
    if arguments.classes is not None:  # The loader drops the boxes of all other classes.
        wanted = arguments.classes if isinstance(arguments.classes, list | tuple) else [arguments.classes]
        arguments.classes = sorted({*wanted, *ignored})
    return ignored


def _class_names(validator: Any) -> list[str]:
    return [str(name) for name in validator.data["names"].values()]


def _counted(
    validator: Any,
    ignore: Sequence[str | int],
    preds: list[dict[str, Tensor]],
    batch: dict[str, Any],
) -> tuple[list[dict[str, Tensor]], dict[str, Any]]:
    """Return the detections and the batch without what the ignore regions excuse."""
    if not all(isinstance(detections, dict) for detections in preds):
        raise AnchorkitError("ignore= needs a newer Ultralytics. Run: pip install --upgrade ultralytics")
    options = StepOptions(class_numbers(ignore, _class_names(validator)))
    is_region = options.is_region(batch["cls"].flatten())
    objects = batch | {key: batch[key][~is_region] for key in ("batch_idx", "cls", "bboxes")}
    height, width = batch["img"].shape[2:]
    boxes = batch["bboxes"].clone()
    boxes[:, :4] *= boxes.new_tensor([width, height] * 2)

    counted = []
    for image, detections in enumerate(preds):
        detections = _rows(detections, ~options.is_region(detections["cls"]))
        regions = boxes[is_region & (batch["batch_idx"] == image)]
        if len(regions) and len(detections["cls"]):
            matches = validator._process_batch(detections, validator._prepare_batch(image, objects))["tp"]
            detected = detections["bboxes"].float()
            is_match = torch.from_numpy(matches.any(axis=1)).to(detected.device)
            detections = _rows(detections, is_match | ~_lie_inside(detected, regions))
        counted.append(detections)
    return counted, objects


def _lie_inside(detected: Tensor, regions: Tensor) -> Tensor:
    """Return (k,) bool, given (k, 4) xyxy detections and (r, 4) cxcywh regions, or oriented ones of both."""
    if regions.shape[1] == 5:
        covered = rotated.intersection(detected[:, None], regions).amax(dim=1)
        areas = detected[:, 2] * detected[:, 3]
    else:
        covered = intersection(detected[:, None], convert_boxes(regions, "cxcywh", "xyxy")).amax(dim=1)
        areas = area(detected)
    return (covered > 0) & (covered >= _SHARE_INSIDE * areas)


def _rows(detections: dict[str, Tensor], kept: Tensor) -> dict[str, Tensor]:
    return {key: column[kept] for key, column in detections.items()}
