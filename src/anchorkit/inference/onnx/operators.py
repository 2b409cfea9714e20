"""The steps that a trace cannot follow, as ONNX graphs.

Each form of NMS takes K candidates of each of B images, best first, and returns (B, K) float32: 1 where kept.

    boxes: (B, K, 4) float32 xyxy, or (B, K, 5) oriented boxes.
    members: (B, G, K) bool: each group's usable candidates. Boxes suppress only within a group.
    groups: (B, K) int64, in place of `members`: each candidate's group, or −1 if it is not usable.
    cap: (1,) int64. At least an image's first `cap` survivors are marked.
    threshold, exponent: (1,) float32, as in `NMS`.

onnxscript compiles these functions' source, so they keep to the part of Python that it reads.
"""

# mypy: ignore-errors

from onnx import ModelProto, helper, inliner
from onnxscript import BOOL, FLOAT, INT64, script
from onnxscript import opset18 as op

from anchorkit.geometry.rotated_formulas import ROUNDING_EPSILONS

OPSET = 18
_ROUNDING = ROUNDING_EPSILONS * 2.0**-23


@script()
def iou_nms(boxes: FLOAT[...], members: BOOL[...], cap: INT64[1], threshold: FLOAT[1]) -> FLOAT[...]:
    """Run ONNX's own NMS within each group."""
    # Ranks stand in for scores, so that ties go to the earlier candidate as they do in PyTorch.
    ranks = op.Cast(op.Range(op.Squeeze(op.Shape(boxes, start=1, end=2)), 0, -1), to=FLOAT.dtype)
    by_group = ranks * op.Cast(members, to=FLOAT.dtype)
    selected = op.NonMaxSuppression(boxes, by_group, cap, threshold, op.Constant(value_floats=[0.0]))
    places = op.Gather(selected, op.Constant(value_ints=[0, 2]), axis=1)
    ones = op.Expand(op.Constant(value_float=1.0), op.Shape(places, end=1))
    return op.ScatterND(op.ConstantOfShape(op.Shape(boxes, end=2)), places, ones)


@script()
def diou_nms(
    boxes: FLOAT[...], members: BOOL[...], cap: INT64[1], threshold: FLOAT[1], exponent: FLOAT[1]
) -> FLOAT[...]:
    """Run the greedy loop over all images at once, since ONNX's own operator has no DIoU."""
    near, far = op.Split(boxes, axis=2, num_outputs=2)
    areas = op.ReduceProd(far - near, [2], keepdims=0)
    centres = 0.5 * near + 0.5 * far
    groups = op.ArgMax(op.Cast(members, to=FLOAT.dtype), axis=1, keepdims=0)
    waiting = op.ReduceMax(op.Cast(members, to=FLOAT.dtype), [1], keepdims=0)
    places = op.Range(0, op.Squeeze(op.Shape(boxes, start=1, end=2)), 1)
    kept = waiting * 0.0
    rounds = op.Constant(value_int=0)
    more = op.ReduceMax(waiting, keepdims=0) > 0.0
    while more:
        best = op.ArgMax(waiting, axis=1)
        row = op.Unsqueeze(best, [1])
        best_near = op.GatherND(near, row, batch_dims=1)
        best_far = op.GatherND(far, row, batch_dims=1)
        shared = op.ReduceProd(op.Relu(op.Min(far, best_far) - op.Max(near, best_near)), [2], keepdims=0)
        iou = shared / (op.GatherElements(areas, best, axis=1) + areas - shared)
        gap = op.ReduceSumSquare(centres - op.GatherND(centres, row, batch_dims=1), [2], keepdims=0)
        diagonal = op.ReduceSumSquare(op.Max(far, best_far) - op.Min(near, best_near), [2], keepdims=0)
        alike = groups == op.GatherElements(groups, best, axis=1)
        close = op.And(iou - op.Pow(gap / diagonal, exponent) > threshold, alike)
        kept = op.Where(places == best, op.Max(waiting, kept), kept)
        waiting = op.Where(op.Or(close, places == best), op.Constant(value_float=0.0), waiting)
        rounds = rounds + 1
        more = op.And(op.ReduceMax(waiting, keepdims=0) > 0.0, rounds < op.Squeeze(cap))
    return kept


@script()
def _between(values: FLOAT[...], low: FLOAT[...], high: FLOAT[...]) -> FLOAT[...]:
    return op.Min(op.Max(values, low), high)


@script()
def _oriented_iou(box: FLOAT[1, 5], others: FLOAT[...]) -> FLOAT[...]:
    """Return the (n, 1) IoU of a box with (n, 5) others, by the integral of `rotated.intersection`."""
    x, y, width, height, angle = op.Split(box, axis=1, num_outputs=5)
    xs, ys, widths, heights, angles = op.Split(others, axis=1, num_outputs=5)
    along = widths * op.Constant(value_floats=[-0.5, 0.5, 0.5, -0.5])
    across = heights * op.Constant(value_floats=[-0.5, -0.5, 0.5, 0.5])
    cos = op.Cos(angles - angle)
    sin = op.Sin(angles - angle)
    start_x = (xs - x) * op.Cos(angle) + (ys - y) * op.Sin(angle) + (along * cos - across * sin)
    start_y = (ys - y) * op.Cos(angle) - (xs - x) * op.Sin(angle) + (along * sin + across * cos)
    following = op.Constant(value_ints=[1, 2, 3, 0])
    end_x = op.Gather(start_x, following, axis=1)
    end_y = op.Gather(start_y, following, axis=1)

    zero = op.Constant(value_float=0.0)
    one = op.Constant(value_float=1.0)
    entry_x = _between(start_x, -0.5 * width, 0.5 * width)
    exit_x = _between(end_x, -0.5 * width, 0.5 * width)
    run = op.Where(end_x == start_x, one, end_x - start_x)
    entry_y = start_y + (end_y - start_y) * _between((entry_x - start_x) / run, zero, one)
    exit_y = end_y - (end_y - start_y) * _between((end_x - exit_x) / run, zero, one)
    clamped_entry = _between(entry_y, -0.5 * height, 0.5 * height)
    clamped_exit = _between(exit_y, -0.5 * height, 0.5 * height)
    middle = 0.5 * (clamped_entry + clamped_exit)
    beyond_exit = (exit_y - clamped_exit) * (clamped_exit - middle)
    beyond_entry = (entry_y - clamped_entry) * (clamped_entry - middle)
    rise = op.Where(exit_y == entry_y, one, exit_y - entry_y)
    integral = op.ReduceSum((entry_x - exit_x) * (middle + (beyond_exit - beyond_entry) / rise), [1])

    area = width * height
    areas = widths * heights
    shared = op.Where(integral > _ROUNDING * area, op.Min(integral, area, areas), zero)
    return shared / (area + areas - shared)


@script()
def oriented_nms(boxes: FLOAT[...], groups: INT64[...], cap: INT64[1], threshold: FLOAT[1]) -> FLOAT[...]:
    """Run the greedy loop by the exact IoU, image after image. Only a group's nearby boxes are compared."""
    first = op.Constant(value_ints=[0])
    rows = op.Reshape(boxes, [-1, 5])
    row_groups = op.Reshape(groups, [-1])
    per_image = op.Shape(groups, start=1)
    xs, ys, widths, heights, _ = op.Split(op.Transpose(rows), axis=0, num_outputs=5)
    row_xs = op.Reshape(xs, [-1])
    row_ys = op.Reshape(ys, [-1])
    radii = op.Reshape(0.5 * op.Sqrt(widths * widths + heights * heights), [-1])

    waiting = op.Reshape(op.NonZero(row_groups >= 0), [-1])
    kept = op.ConstantOfShape(op.Shape(row_groups))
    last_image = op.Constant(value_ints=[-1])
    taken = op.Constant(value_ints=[0])
    more = op.Size(waiting) > 0
    while more:
        best = op.Gather(waiting, first)
        image = best / per_image
        taken = op.Where(image == last_image, taken, first) + 1
        last_image = op.Identity(image)
        kept = op.ScatterElements(kept, best, op.Constant(value_floats=[1.0]))

        same_image = waiting < (image + 1) * per_image
        alike = op.And(same_image, op.Gather(row_groups, waiting) == op.Gather(row_groups, best))
        gap_x = op.Gather(row_xs, waiting) - op.Gather(row_xs, best)
        gap_y = op.Gather(row_ys, waiting) - op.Gather(row_ys, best)
        reach = op.Gather(radii, waiting) + op.Gather(radii, best)
        near = op.Reshape(op.NonZero(op.And(alike, gap_x * gap_x + gap_y * gap_y <= reach * reach)), [-1])
        iou = _oriented_iou(op.Gather(rows, best), op.Gather(rows, op.Gather(waiting, near)))
        dropped = op.ScatterElements(waiting == best, near, op.Reshape(iou, [-1]) > threshold)
        dropped = op.Or(op.Or(dropped, waiting == best), op.And(same_image, taken >= cap))
        waiting = op.Compress(waiting, op.Not(dropped), axis=0)
        more = op.Size(waiting) > 0
    return op.Reshape(kept, op.Shape(groups))


def inlined(model: ModelProto) -> ModelProto:
    """Write out the functions that `oriented_nms` calls in its loop. PyTorch leaves them undefined."""
    functions = [function.to_function_proto() for function in (_between, _oriented_iou)]
    model.functions.extend(functions)
    if all(opset.domain != functions[0].domain for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid(functions[0].domain, 1))
    return inliner.inline_local_functions(model)


def nms(boxes, members, cap, threshold, exponent=None):
    """Translate the traced placeholder into plain NMS, or into DIoU-NMS if there is an exponent."""
    if exponent is None:
        return iou_nms(boxes, members, cap, threshold)
    return diou_nms(boxes, members, cap, threshold, exponent)


def pool_some(pooled, level, boxes, chosen, scale: float, side: int, samples: int, aligned: bool):
    """Write RoIAlign of the `chosen` (B, R) of (B, R, 4) boxes into `pooled` (B, R, channels, side, side)."""
    places = op.Transpose(op.NonZero(chosen), perm=[1, 0])
    some = op.RoiAlign(
        level,
        op.GatherND(boxes, places),
        op.Gather(places, op.Constant(value_int=0), axis=1),
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        output_height=side,
        output_width=side,
        sampling_ratio=max(samples, 0),
        spatial_scale=scale,
    )
    return op.ScatterND(pooled, places, some)
