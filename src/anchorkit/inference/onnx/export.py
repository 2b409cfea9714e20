"""Writing the file: the trace, the names of its inputs, and what a user needs to know to feed it."""

import copy
import dataclasses
import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx
import torch
from onnx import helper

from anchorkit.errors import AnchorkitError
from anchorkit.files import StrPath, check_output, write_atomically
from anchorkit.geometry.grid import Size
from anchorkit.inference.onnx import operators
from anchorkit.inference.onnx.batch_norm import batch_norm
from anchorkit.inference.onnx.traced import Traced
from anchorkit.models.detector import Detector
from anchorkit.recipes.recipe import Recipe

# What a free size is traced at. No level's map has a side of 1, or two equal sides, which a trace would fix.
_EXAMPLE_SIZE = 288, 416


def export_onnx(
    detector: Detector,
    path: StrPath,
    input_size: Size | int | None,
    class_names: Sequence[str],
    *,
    free_batch: bool = False,
) -> None:
    """Write the model that `Run.export_onnx` describes."""
    recipe = detector.recipe
    if not hasattr(recipe.selector, "quota"):
        raise AnchorkitError("To export to ONNX, a selector must state its score_table and its quota.")
    check_output(path)
    copied, size = copy.deepcopy(detector).cpu().eval(), recipe.anchors(input_size).image_size
    multiple = _free_multiple(recipe) if input_size is None else None
    if multiple:
        height, width = (-(-side // multiple) * multiple for side in _EXAMPLE_SIZE)
        try:
            model = _traced(copied, (height, width), free_size=True, free_batch=free_batch)
        except AnchorkitError as error:
            warnings.warn(
                f"The input is fixed at {size[0]} × {size[1]}. With a free size: {error}", stacklevel=3
            )
            multiple = None
    if not multiple:
        model = _traced(copied, size, free_size=False, free_batch=free_batch)

    batch = "batch" if free_batch else 1
    _name_axes(model.graph.input[0], batch, 3, *(("height", "width") if multiple else size))
    axes: Any
    for output, axes in zip(
        model.graph.output, (["detections", 4], ["detections"], ["detections"], []), strict=False
    ):
        _name_axes(output, *[batch] * free_batch, *axes)
    if multiple:
        _make_sizes_optional(model.graph)
    resize = _resize_rule(detector, None if multiple else size, multiple)
    helper.set_model_props(model, {"class_names": json.dumps(class_names), "resize": json.dumps(resize)})
    del model.graph.value_info[:]  # They name the trace's own symbols.
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this machine
    write_atomically(path, model.SerializeToString())


def _free_multiple(recipe: Recipe) -> int | None:
    """Return what the sides are multiples of, if they follow each image's and the anchors tile them."""
    wide, tall = recipe.resize.place([(100, 200), (200, 100)]).padded.tolist()
    return (
        getattr(recipe.resize, "pad_multiple", 1)
        if wide != tall and hasattr(recipe.generator, "offset")
        else None
    )


def _traced(detector: Detector, size: Size, *, free_size: bool, free_batch: bool) -> onnx.ModelProto:
    images = torch.zeros(1 + free_batch, 3, *size)
    with torch.no_grad():
        grid = detector.first_stage(images)[2]
    free: Any = torch.export.Dim.DYNAMIC
    batch = {0: free} if free_batch else {}
    inputs, axes = {"image": images}, [batch | ({2: free, 3: free} if free_size else {})]
    if free_size:
        inputs["sizes"] = torch.ones(len(images), 2)
        axes.append(batch)

    table: dict[Any, Any] = {
        torch.ops.anchorkit_onnx.nms.default: operators.nms,
        torch.ops.anchorkit_onnx.pool_some.default: operators.pool_some,
    }
    if torch.__version__ < "2.11":  # The exporter of 2.6 fails on onnxscript's own batch norm.
        table[torch.ops.aten._native_batch_norm_legit_no_training.default] = batch_norm
    traced = Traced(detector, grid, free_size=free_size, free_batch=free_batch).eval()
    with _quietly():
        try:
            exported = torch.export.export(traced, tuple(inputs.values()), dynamic_shapes=axes, strict=False)
            program = torch.onnx.export(
                exported,
                input_names=list(inputs),
                output_names=["boxes", "scores", "labels", *["counts"] * free_batch],
                opset_version=operators.OPSET,
                custom_translation_table=table,
                dynamo=True,
                verbose=False,
            )
        except (RuntimeError, ValueError) as error:
            cause = str(error.__cause__ or error).partition("\n")[0][:160]
            raise AnchorkitError(f"PyTorch cannot export this network ({cause}).") from error
    assert program is not None
    return program.model_proto


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter's warnings are about its own insides."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _name_axes(value: onnx.ValueInfoProto, *axes: Any) -> None:
    value.type.CopyFrom(helper.make_tensor_type_proto(value.type.tensor_type.elem_type, axes))


def _make_sizes_optional(graph: onnx.GraphProto) -> None:
    """Turn the input "sizes" into "image_size", whose default clips boxes to the padded input."""
    graph.input[1].CopyFrom(
        helper.make_tensor_value_info("image_size", onnx.TensorProto.FLOAT, ["images", 2])
    )
    graph.initializer.append(helper.make_tensor("image_size", onnx.TensorProto.FLOAT, [1, 2], [1e9, 1e9]))
    for node in (
        helper.make_node("Expand", ["image_size", "sizes_shape"], ["sizes"]),
        helper.make_node("Concat", ["sizes_rows", "sizes_columns"], ["sizes_shape"], axis=0),
        helper.make_node("Constant", [], ["sizes_columns"], value_ints=[2]),
        helper.make_node("Shape", ["image"], ["sizes_rows"], end=1),
    ):
        graph.node.insert(0, node)


def _resize_rule(detector: Detector, fixed: Size | None, multiple: int | None) -> dict[str, Any]:
    """Return what docs/models.md calls the resize metadata."""
    resize: Any = detector.recipe.resize
    rule = {
        "antialias": detector.pixels.interpolation == "pillow",
        "fill": [round(part) for part in detector.pixels.fill],
    }
    if fixed is None:
        own = dataclasses.asdict(resize) if dataclasses.is_dataclass(resize) else {}  # type: ignore[arg-type]
        return rule | {"mode": "scale", **own, "pad_multiple": multiple}
    wide, tall = (resize.place([shape]) for shape in ((100, 200), (200, 100)))
    if (wide.resized == tall.resized).all():
        own_size = (wide.padded[0] == fixed).all()
        return rule | {
            "mode": "stretch",
            "size": wide.resized[0].tolist() if own_size else fixed,
            "padded": fixed,
        }
    return rule | {
        "mode": "letterbox",
        "padded": fixed,
        "centred": bool(wide.origin.any() or tall.origin.any()),
    }
