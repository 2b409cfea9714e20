"""The steps that a trace cannot follow, as ONNX graphs.

Both forms of NMS take K candidates of each of B images, best first, and return (B, K) float32: 1 where kept.

    boxes: (B, K, 4) float32 xyxy.
    members: (B, G, K) bool: each group's usable candidates. Boxes suppress only within a group.
    cap: (1,) int64. At least an image's first `cap` survivors are marked.
    threshold, exponent: (1,) float32, as in `NMS`.

onnxscript compiles these functions' source, so they keep to the part of Python that it reads.
"""

# mypy: ignore-errors

from onnxscript import BOOL, FLOAT, INT64, script
from onnxscript import opset18 as op

OPSET = 18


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
