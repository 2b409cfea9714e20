"""An ONNX file that anchorkit exported, as a model that ONNX Runtime runs."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from anchorkit.detect.selectors import EVALUATION_THRESHOLD
from anchorkit.detect.suppression import nms
from anchorkit.errors import AnchorkitError
from anchorkit.files import read_bytes
from anchorkit.inference.detect import DetectOptions, as_source
from anchorkit.inference.model import Model
from anchorkit.inference.onnx.metadata import Filtering, Metadata, read_metadata
from anchorkit.limits import MAX_WEIGHTS_BYTES
from anchorkit.preprocess import NetworkInput, SourceImage, input_batch, prepare
from anchorkit.text import option

_MAX_CANDIDATES = 30_000
_FATAL_ONLY = 4  # ONNX Runtime's log level. Its errors are raised too.


@dataclass(frozen=True, eq=False, repr=False)
class OnnxModel(Model):
    """An exported model. One that was exported without NMS gets plain NMS within each class."""

    session: Any
    metadata: Metadata
    class_names: tuple[str, ...]
    category_ids: tuple[int, ...]
    source: Path | None

    @property
    def built_in(self) -> DetectOptions:
        fixed = self.metadata.detection
        if not fixed.in_graph:
            return DetectOptions()
        return DetectOptions(fixed.score_threshold, fixed.max_detections, nms_threshold=fixed.nms_threshold)

    def with_threshold(self, options: DetectOptions) -> DetectOptions:
        if self.metadata.detection.in_graph:
            return options
        return replace(options, score_threshold=_threshold(self.metadata.detection, options))

    def detect(
        self, images: Iterable[Image.Image | SourceImage], variants: Sequence[DetectOptions]
    ) -> Iterator[list[dict[str, Tensor]]]:
        for options in variants:
            self._check(options)
        resize, filtering = self.metadata.resize, self.metadata.detection
        for source in map(as_source, images):
            prepared = prepare(source, resize.place(source.size), resize.pixels)
            outputs = self._run(prepared)
            if filtering.in_graph:
                found = source.restore(outputs, prepared.placement)
                yield [options.filter(found) for options in variants]
            else:
                suppressed = (_suppressed(outputs, filtering, options) for options in variants)
                yield [source.restore(found, prepared.placement) for found in suppressed]

    def _check(self, options: DetectOptions) -> None:
        """Refuse settings that the graph cannot follow."""
        fixed = self.metadata.detection
        if options.image_size is not None:
            raise AnchorkitError(
                f"{self.source}: has its resize built in. Export the original model at that size."
            )
        if not fixed.in_graph:
            return
        if options.nms_threshold not in (None, fixed.nms_threshold):
            raise self._fixed("NMS threshold", "nms_threshold")
        threshold, floor = options.score_threshold, fixed.score_threshold
        if threshold is not None and floor is not None and threshold < floor:
            raise self._fixed(f"confidence threshold of {floor:g}", "score_threshold")
        cap, ceiling = options.max_detections, fixed.max_detections
        if cap and ceiling and cap > ceiling and not options.for_evaluation:
            warnings.warn(
                str(self._fixed(f"limit of {ceiling:,} detections", "max_detections")), stacklevel=5
            )

    def _fixed(self, setting: str, keyword: str) -> AnchorkitError:
        return AnchorkitError(
            f"{self.source}: has its {setting} built in. Export the model again with {option(keyword)}."
        )

    def _run(self, prepared: NetworkInput) -> dict[str, Tensor]:
        """Return the graph's outputs for one image, without a batch axis."""
        inputs = {"image": input_batch([prepared], self.metadata.resize.pixels).contiguous().numpy()}
        if any(optional.name == "image_size" for optional in self.session.get_overridable_initializers()):
            inputs["image_size"] = np.array([prepared.far_corner], np.float32)
        names = [output.name for output in self.session.get_outputs()]
        outputs = dict(zip(names, map(torch.from_numpy, self.session.run(names, inputs)), strict=True))
        if outputs["boxes"].ndim == 2:
            return outputs
        return {name: values[0] for name, values in outputs.items() if name != "counts"}

    def __repr__(self) -> str:
        return f"Model({str(self.source)!r}, {len(self.class_names)} classes)"


def load_onnx(path: Path, device: torch.device) -> OnnxModel:
    """Open an exported model, on the GPU if `device` is one and ONNX Runtime can use it."""
    if find_spec("onnxruntime") is None:
        raise AnchorkitError(f"{path}: needs ONNX Runtime. Install it with: pip install onnxruntime")
    import onnxruntime  # type: ignore[import-untyped]

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.log_severity_level = _FATAL_ONLY
    providers: list[Any] = ["CPUExecutionProvider"]
    if device.type == "cuda" and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index or 0}))
    content = read_bytes(path, MAX_WEIGHTS_BYTES)
    try:
        session = onnxruntime.InferenceSession(content, settings, providers=providers)
    except Exception as error:  # ONNX Runtime's errors have no base class of their own.
        cause = str(error).partition("\n")[0].rpartition(" : ")[2].rstrip(".")[:160]
        raise AnchorkitError(
            f"{path}: is damaged, or is not an ONNX model ({cause}). Export it again."
        ) from None
    metadata = read_metadata(session.get_modelmeta().custom_metadata_map, path)
    ids = metadata.category_ids or tuple(range(len(metadata.class_names)))
    return OnnxModel(session, metadata, metadata.class_names, ids, path)


def _threshold(filtering: Filtering, options: DetectOptions) -> float | None:
    if options.score_threshold is not None:
        return options.score_threshold
    return EVALUATION_THRESHOLD if options.for_evaluation else filtering.score_threshold


def _suppressed(
    outputs: dict[str, Tensor], filtering: Filtering, options: DetectOptions
) -> dict[str, Tensor]:
    """Turn (A, 4 or 5) "boxes" and (A, C) "scores" into detections. `options` outrank the file's."""
    threshold = _threshold(filtering, options)
    overlap = filtering.nms_threshold if options.nms_threshold is None else options.nms_threshold
    cap = options.max_detections or filtering.max_detections

    table = outputs["scores"]
    offered = table > (-torch.inf if threshold is None else threshold)
    if not (filtering.multi_label or options.for_evaluation):
        offered &= torch.arange(table.shape[1]) == table.argmax(dim=1, keepdim=True)
    best = table[offered].argsort(descending=True, stable=True)[:_MAX_CANDIDATES]
    anchors, labels = offered.nonzero()[best].unbind(dim=1)
    boxes, scores = outputs["boxes"][anchors], table[anchors, labels]
    kept = slice(cap) if overlap is None else nms(boxes, scores, overlap, groups=labels, limit=cap)
    return {"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]}
