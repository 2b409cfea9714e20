"""A one-stage detector as one ONNX graph.

The kernels cannot be exported, and a trace cannot follow sizes that depend on the image. So this is
`Recipe.detect` over a fixed count of candidates and masks, and NMS is joined on from `onnx_nms`.
"""

import copy
import json
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from anchorkit.detect.suppression import NMS
from anchorkit.errors import AnchorkitError
from anchorkit.files import StrPath, check_output, write_atomically
from anchorkit.geometry.boxes import extend
from anchorkit.geometry.grid import AnchorGrid, Size
from anchorkit.predictions import Predictions
from anchorkit.training import onnx_nms
from anchorkit.training.detector import Detector
from anchorkit.training.onnx_batch_norm import batch_norm

_MAX_CANDIDATES = 30_000  # for recipes that set no cap of their own


def export_onnx(
    detector: Detector, path: StrPath, input_size: Size | int | None, class_names: Sequence[str]
) -> None:
    """Write the model that `Run.export_onnx` describes."""
    if detector.recipe.box_head is not None:
        raise AnchorkitError("Only one-stage detectors export to ONNX: RetinaNet, SSD, FCOS and YOLO.")
    if not hasattr(detector.recipe.selector, "quota"):
        raise AnchorkitError("To export to ONNX, a selector must state its score_table and its quota.")
    check_output(path)
    anchors = detector.recipe.anchors(input_size)
    with warnings.catch_warnings(action="ignore"):  # The exporter's are about its own insides.
        program = torch.onnx.export(
            _Exportable(copy.deepcopy(detector).cpu(), anchors).eval(),
            (torch.zeros(1, 3, *anchors.image_size),),
            input_names=["image"],
            output_names=["boxes", "scores", "labels"],
            opset_version=onnx_nms.OPSET,
            custom_translation_table=_translations(),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    model.metadata_props.add(key="class_names", value=json.dumps(class_names))
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this machine
    write_atomically(path, model.SerializeToString())


# A placeholder: the trace needs only its result's shape, and the exporter puts `onnx_nms` in its place.
torch.library.define(
    "anchorkit_onnx::nms",
    "(Tensor boxes, Tensor members, Tensor cap, Tensor threshold, Tensor? exponent) -> Tensor",
)


@torch.library.register_fake("anchorkit_onnx::nms")
def _traced_nms(boxes: Tensor, *_: Any) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _translations() -> dict[Any, Any]:
    table: dict[Any, Any] = {torch.ops.anchorkit_onnx.nms.default: _translated_nms}
    if torch.__version__ < "2.11":  # The exporter of 2.6 fails on onnxscript's own batch norm.
        table[torch.ops.aten._native_batch_norm_legit_no_training.default] = batch_norm
    return table


def _translated_nms(boxes: Any, members: Any, cap: Any, threshold: Any, exponent: Any = None) -> Any:
    if exponent is None:
        return onnx_nms.iou_nms(boxes, members, cap, threshold)
    return onnx_nms.diou_nms(boxes, members, cap, threshold, exponent)


class _Exportable(nn.Module):
    def __init__(self, detector: Detector, anchors: AnchorGrid) -> None:
        super().__init__()
        self.detector, self.grid, self.anchors = detector, anchors, anchors.take()

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        detector, size = self.detector, self.grid.image_size
        recipe, rules, nms = detector.recipe, detector.recipe.postprocess, detector.recipe.nms
        predictions = detector._run_network(image)[1]
        predictions = predictions.one_to_one or predictions
        indices, labels, scores = _select(recipe.selector, predictions, self.grid)
        boxes = recipe.coder.decode(predictions.deltas[0], self.anchors)[indices]

        far = boxes.new_tensor(size[::-1] * 2) - int(recipe.plus_one)
        clipped = extend(extend(boxes, -recipe.plus_one).clamp(min=0).minimum(far), recipe.plus_one)
        final = boxes if rules.clip == "never" else clipped
        shorter = (final[:, 2:] - final[:, :2]).amin(dim=1)
        large = shorter >= rules.min_side if rules.min_side else shorter > 0
        usable = (boxes * 0).sum(dim=1) == 0  # finite
        if recipe.selector.score_threshold is not None:
            usable = usable & (scores > recipe.selector.score_threshold)
        if rules.min_side is not None and rules.clip != "after-nms":
            usable = usable & large

        order = _top(scores.masked_fill(~usable, -torch.inf), rules.max_candidates or _MAX_CANDIDATES)[1]
        if nms is None:
            kept = order[: rules.max_detections]
            kept = kept[usable[kept].nonzero()[:, 0]]
        else:
            suppressed = (clipped if rules.clip == "before-nms" else boxes)[order]
            kept = order[self._nms(nms, suppressed, indices[order], labels[order], usable[order])]
        if rules.min_side is not None and rules.clip == "after-nms":
            kept = kept[large[kept].nonzero()[:, 0]]
        return extend(final, -recipe.plus_one)[kept], scores[kept], labels[kept]

    def _nms(self, nms: NMS, boxes: Tensor, indices: Tensor, labels: Tensor, usable: Tensor) -> Tensor:
        """Return the places of the boxes that are kept, among K candidates, best first."""
        recipe, rules = self.detector.recipe, self.detector.recipe.postprocess
        groups, count = {
            "class": (labels, recipe.num_classes),
            "level": (self.anchors.levels[indices], len(self.grid.levels)),
            "image": (labels * 0, 1),
        }[rules.suppress_within]
        return torch.ops.anchorkit_onnx.nms(
            boxes / boxes.new_tensor(self.grid.image_size[::-1] * 2 if nms.distance_exponent else [1]),
            (groups == torch.arange(count)[:, None]) & usable,
            torch.tensor([rules.max_detections or len(boxes)]),
            torch.tensor([float(nms.iou_threshold)]),
            torch.tensor([float(nms.distance_exponent)]) if nms.distance_exponent else None,
        )


def _select(selector: Any, predictions: Predictions, grid: AnchorGrid) -> tuple[Tensor, Tensor, Tensor]:
    """Return the anchors, labels and scores that fill the selector's quota, before its threshold."""
    table, (within, count) = selector.score_table(predictions)[0], selector.quota
    classes = table.shape[1]
    if within == "anchor":
        best, labels = table.max(dim=1)
        scores, indices = _top(best, count)
        return indices, labels[indices], scores
    if within == "class":
        scores, indices = _top(table.T, count)
        return (
            indices.flatten(),
            torch.arange(classes)[:, None].expand_as(indices).flatten(),
            scores.flatten(),
        )
    if within == "image":
        scores, pairs = _top(table.flatten(), count or 2 * _MAX_CANDIDATES)
    else:
        tops = [_top(table[level.start : level.stop].flatten(), count) for level in grid.levels]
        scores = torch.cat([values for values, _ in tops])
        pairs = torch.cat(
            [top + level.start * classes for (_, top), level in zip(tops, grid.levels, strict=True)]
        )
    return pairs // classes, pairs % classes, scores


def _top(values: Tensor, count: int | None) -> tuple[Tensor, Tensor]:
    return values.topk(min(count or values.shape[-1], values.shape[-1]))
