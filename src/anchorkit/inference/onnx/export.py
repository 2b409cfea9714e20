"""Exporting a model: tracing it, naming its inputs and outputs, and writing its metadata."""

import copy
import dataclasses
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import onnx
import torch
from onnx import helper

from anchorkit.detect.selectors import SelectorTraits
from anchorkit.errors import AnchorkitError
from anchorkit.files import StrPath
from anchorkit.geometry.generators import GeneratorTraits
from anchorkit.geometry.grid import Size
from anchorkit.inference.detect import DetectOptions
from anchorkit.inference.onnx import operators
from anchorkit.inference.onnx.batch_norm import batch_norm
from anchorkit.inference.onnx.metadata import (
    FORMAT_VERSION,
    UPRIGHT_FORMAT_VERSION,
    Filtering,
    Metadata,
    Resizing,
    resizing_for,
)
from anchorkit.inference.onnx.traced import GraphLayout, Traced
from anchorkit.models.detector import Detector
from anchorkit.outputs import check_outputs, write_output
from anchorkit.part import declared
from anchorkit.recipes.recipe import Recipe

if TYPE_CHECKING:
    from anchorkit.inference.model import Run

# A free size is traced at this. A trace would fix any side of a feature map that is 1 or equals the other.
_EXAMPLE_SIZE = 288, 416
_WIDE_AND_TALL = (100, 200), (200, 100)


def export_onnx(run: "Run", path: StrPath, options: DetectOptions, *, free_batch: bool, nms: bool) -> None:
    """Write the graph that `Model.export_onnx` describes. `options.image_size` fixes its input's size."""
    _check(run.recipe, options, nms)
    check_outputs([path], [run.source] if run.source else [])
    detector = copy.deepcopy(run.detector).cpu().eval()
    detector.recipe = recipe = dataclasses.replace(options, image_size=None).applied_to(detector.recipe)
    size = recipe.anchors(options.image_size).image_size

    model = None
    resizing = resizing_for(recipe.resize, detector.pixels, None)
    tiles_any_size = declared(GeneratorTraits, recipe.generator).offset is not None
    if options.image_size is None and resizing.free_multiple and tiles_any_size:
        try:
            model = _graph(detector, resizing, size, free_batch=free_batch, nms=nms)
        except AnchorkitError as error:
            warnings.warn(
                f"The input is fixed at {size[0]} × {size[1]}, so images are padded more than in `predict` "
                f"and detections can differ. A free size failed: {error}",
                stacklevel=4,
            )
    if model is None:
        resizing = resizing_for(recipe.resize, detector.pixels, size)
        model = _graph(detector, resizing, size, free_batch=free_batch, nms=nms)

    metadata = Metadata(
        anchorkit_onnx=FORMAT_VERSION if recipe.oriented else UPRIGHT_FORMAT_VERSION,
        class_names=run.class_names,
        category_ids=run.category_ids,
        resize=resizing,
        detection=_filtering(recipe, nms),
    )
    helper.set_model_props(model, metadata.to_entries())
    write_output(path, model.SerializeToString())


def _check(recipe: Recipe, options: DetectOptions, nms: bool) -> None:
    selector = declared(SelectorTraits, recipe.selector)
    if selector.quota is None or selector.score_table is None:
        raise AnchorkitError("To export to ONNX, a selector must state its score_table and its quota.")
    if nms:
        return
    if recipe.box_head:
        raise AnchorkitError("A two-stage model needs NMS between its stages, so it cannot be left out.")
    if dataclasses.replace(options, image_size=None) != DetectOptions():
        raise AnchorkitError(
            "A graph without NMS gives every box, so it takes no thresholds and no cap. Leave those out."
        )


def _filtering(recipe: Recipe, in_graph: bool) -> Filtering:
    last = recipe.box_head or recipe
    selector: Any = recipe.selector
    return Filtering(
        in_graph=in_graph,
        score_threshold=(recipe.box_head or selector).score_threshold,
        nms_threshold=last.nms.iou_threshold if last.nms else None,
        max_detections=last.postprocess.max_detections,
        multi_label=selector.quota.within != "anchor",
    )


def _graph(
    detector: Detector, resizing: Resizing, size: Size, *, free_batch: bool, nms: bool
) -> onnx.ModelProto:
    """Return the finished graph. `size` is that of its input, or the recipe's own if that is free."""
    recipe, multiple = detector.recipe, resizing.free_multiple
    layout = GraphLayout(
        free_size=multiple is not None,
        free_batch=free_batch,
        nms=nms,
        takes_sizes=nms and _clips_to_image(recipe, resizing),
        # A trimmed letterbox is never larger than the whole one.
        most_anchors=len(recipe.anchors(size)) if resizing.trim_to else None,
    )
    if multiple:
        height, width = (-(-side // multiple) * multiple for side in _EXAMPLE_SIZE)
        size = height, max(width, height + multiple)
    model = _traced(detector, size, layout)

    batch = "batch" if free_batch else 1
    _name_axes(model.graph.input[0], [batch, 3, *(("height", "width") if multiple else size)])
    rows = [batch, "detections"] if free_batch else ["detections"]
    columns = 5 if recipe.oriented else 4
    shapes: list[list[Any]] = [[*rows, columns], rows, rows, [batch]]
    if not nms:
        anchors = "anchors" if multiple else model.graph.output[0].type.tensor_type.shape.dim[1].dim_value
        shapes = [[batch, anchors or "anchors", columns], [batch, anchors or "anchors", recipe.num_classes]]
    for output, shape in zip(model.graph.output, shapes, strict=False):
        _name_axes(output, shape)
    if layout.takes_sizes:
        _make_sizes_optional(model.graph)
    del model.graph.value_info[:]  # These name the trace's own symbols.
    for node in model.graph.node:
        del node.metadata_props[:]  # These are stack traces, with the paths of this machine.
    return model


def _clips_to_image(recipe: Recipe, resizing: Resizing) -> bool:
    """Tell whether the recipe clips boxes to an image that may be smaller than the padded input."""
    placements = [resizing.place(size) for size in _WIDE_AND_TALL]
    is_padded = any((placement.resized != placement.padded).any() for placement in placements)
    always = resizing.free_multiple is not None and not resizing.trim_to
    return always or (is_padded and (recipe.box_head is not None or recipe.postprocess.clip != "never"))


def _traced(detector: Detector, size: Size, layout: GraphLayout) -> onnx.ModelProto:
    images = torch.zeros(2 if layout.free_batch else 1, 3, *size)
    with torch.no_grad():
        grid = detector.first_stage(images)[2]
    free: Any = torch.export.Dim.DYNAMIC
    batch_axis = {0: free} if layout.free_batch else {}
    inputs = {"image": images}
    axes = [batch_axis | ({2: free, 3: free} if layout.free_size else {})]
    if layout.takes_sizes:
        inputs["sizes"] = torch.ones(len(images), 2)
        axes.append(batch_axis)

    table: dict[Any, Any] = {
        torch.ops.anchorkit_onnx.nms.default: operators.nms,
        torch.ops.anchorkit_onnx.oriented_nms.default: operators.oriented_nms,
        torch.ops.anchorkit_onnx.pool_some.default: operators.pool_some,
    }
    if torch.__version__ < "2.11":  # The exporter of 2.6 fails on onnxscript's own batch norm.
        table[torch.ops.aten._native_batch_norm_legit_no_training.default] = batch_norm
    traced = Traced(detector, grid, layout).eval()
    with _quietly():
        try:
            exported = torch.export.export(traced, tuple(inputs.values()), dynamic_shapes=axes, strict=False)
            program = torch.onnx.export(
                exported,
                input_names=list(inputs),
                output_names=layout.output_names,
                opset_version=operators.OPSET,
                custom_translation_table=table,
                dynamo=True,
                verbose=False,
            )
        except (RuntimeError, ValueError) as error:
            cause = str(error.__cause__ or error).partition("\n")[0][:160]
            raise AnchorkitError(f"PyTorch cannot export this network ({cause}).") from error
    assert program is not None
    return operators.inlined(program.model_proto) if detector.recipe.oriented else program.model_proto


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the exporter, whose warnings are about its own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _name_axes(value: onnx.ValueInfoProto, axes: list[Any]) -> None:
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
