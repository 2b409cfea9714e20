"""Compile for an H100 whatever the operators launch, with no GPU, and print what happened as JSON.

Run it without TRITON_INTERPRET. The operators get meta tensors, which hold no values, so one that reads a
value on the CPU fails here. `--all` adds the settings and layouts that only select another branch of a
kernel.
"""

import json
import sys

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from anchorkit.geometry.generators import SizeRatioAnchors
from anchorkit.geometry.layout import anchor_grid
from anchorkit.kernels import dispatch, guard, operators  # noqa: F401 (`operators` fills the registry)
from anchorkit.kernels.types import Targets
from anchorkit.kernels.yolo import CellCoding, LinkedPairs, YoloRule, YoloXRule

GENERATOR = SizeRatioAnchors(sizes=((32,), (64,), (128,)), ratios=(0.5, 1, 2), strides=(8, 16, 32))
META = torch.device("meta")


class Driver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


class Host(TorchDispatchMode):
    """Notes the operations that involve the CPU, and those that launch work. Reads get made-up counts."""

    def __init__(self):
        super().__init__()
        self.operations, self.launches = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.ops.aten._local_scalar_dense.default:
            result = 3000
        elif function is torch.ops.aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            result = torch.full(args[0].shape, 3000, dtype=args[0].dtype)
        else:
            result = function(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)]
        if isinstance(result, int) or any(tensor.device != META for tensor in tensors):
            self.operations.append(str(function))
        elif not function.is_view and "empty" not in str(function):
            self.launches.append(str(function))
        return result


def calls(batch, count, size, shift, everything):
    """Yield each operator's name and arguments. Every tensor starts `shift` elements into its storage."""

    def new(*shape, dtype=torch.float32):
        return torch.empty(torch.Size(shape).numel() + shift, dtype=dtype, device=META)[shift:].view(shape)

    def integers(*shape):
        return new(*shape, dtype=torch.int64)

    def planes(columns, dtype=torch.bfloat16):
        return [
            new(batch, 3, columns, len(level) // 3, dtype=dtype).permute(0, 3, 1, 2)
            for level in anchors.levels
        ]

    def rows(columns, dtype=torch.float16):
        return [new(batch, len(level) // 3, 3, columns, dtype=dtype) for level in anchors.levels]

    def with_backward(name, *arguments, outputs=1):
        yield name, *arguments
        yield f"{name}_backward", *[new(batch) if shift else new(1).expand(batch)] * outputs, *arguments

    anchors = anchor_grid(GENERATOR, size, None, META, False)
    grid, matched = anchors.tables, new(batch, len(anchors), dtype=torch.int32)
    boxes, labels, offsets = new(count, 4), integers(count), integers(batch + 1)
    targets = Targets(boxes, labels, integers(count), new(count, dtype=torch.int8), offsets, None, False)
    coder = [1.0, 1.0, 1.0, 1.0], 4.0
    picked = integers(count), integers(count)
    windows, ranges = new(count, len(grid.layout), 4, dtype=torch.int32), new(3, 2)
    marked, weights = new(*matched.shape, dtype=torch.bool), new(*matched.shape)
    scene = new(*matched.shape, 4), grid, targets, windows
    picks = min(count, 128)
    pairs = LinkedPairs(*picked, integers(count), matched, new(count, dtype=torch.int32))
    cells, squared = CellCoding([1.2, 1.1, 1.05], False), CellCoding([2.0] * 3, True)

    yield "screen_boxes", boxes, labels, None, offsets, new(batch, 2), 80
    yield "screen_rows", boxes, new(count), new(count), batch, *size, 80, True
    yield "match_iou", grid, targets, 0.4, 0.5, "ties", 0.0
    yield "claim_anchors", matched, grid, targets, False, 0.0
    yield "ignore_crowds", matched, grid, targets
    yield "best_anchors", grid, targets
    yield "best_boxes", new(batch, count, 4), targets
    yield "nearest_anchors", grid, targets, 9, 0.0, True
    yield "pair_cells", grid, targets, *size, "ratio", 4.0, True
    yield from with_backward("focal_loss", planes(80), matched, targets, 0.25, 2.0, new(batch))
    yield from with_backward("softmax_loss", rows(91), matched, targets)
    yield "background_loss", planes(91)
    yield "box_loss", planes(4), matched, grid, targets, *coder, "smooth-l1", 0.0
    yield "box_loss_backward", new(batch), planes(4), matched, grid, targets, *coder, "ciou", 0.0
    yield "link_pairs", *pairs[:3], targets, len(anchors)
    yield "ignore_predicted", planes(4), planes(80), matched, grid, targets, cells, 0.7, 0.25
    yolov5 = (
        rows(85),
        True,
        matched,
        pairs,
        grid,
        targets,
        squared,
        "ciou",
        YoloRule(True, False, "last", 0.0),
    )
    yield "yolo_loss", *yolov5
    yield "yolo_loss_backward", new(4, 3), *yolov5
    yield "loss_scales", matched, new(), 0.1, False, 1.0, 1.0
    both = (
        [*planes(80), *planes(4)],
        new(2, batch),
        matched,
        grid,
        targets,
        0.25,
        2.0,
        *coder,
        "smooth-l1",
        0.0,
    )
    yield "focal_box_loss", *both
    yield "focal_box_loss_backward", new(), new(), *both
    yield "gather_rows", rows(85), *picked, 4
    yield "gather_rows_backward", new(count, 85), new(*matched.shape), rows(85), *picked, 4
    yield "centre_windows", grid, targets, True, 16.0, 16.0, torch.inf, False
    yield "mark_windows", grid, targets, windows
    yield "match_smallest", grid, targets, windows, ranges, False, True
    yield "decode_distances", planes(64), marked, grid
    yield "match_aligned", planes(80), *scene, picks, 0.5, 6.0, True, False
    yield "match_simota", planes(80), weights, *scene, picks, 3.0
    yield "quality_loss", planes(80), matched, weights, targets, new()
    yield "quality_loss_backward", new(), planes(80), matched, weights, targets, new()
    yield from with_backward(
        "distance_loss", planes(64), matched, weights, grid, targets, "ciou", *size, outputs=2
    )
    yield from with_backward("centerness_loss", planes(1), matched, grid, targets)
    yolov8 = [*planes(80), *planes(64)], [1.0] * 3, new(), matched, weights, grid, targets, "ciou", *size
    yield "yolov8_loss", *yolov8
    yield "yolov8_loss_backward", new(), new(), new(), *yolov8
    yolox = planes(85), True, matched, weights, grid, targets
    yield "yolox_loss", *yolox, YoloXRule(False, "iou", True)
    yield "yolox_loss_backward", new(5), *yolox, YoloXRule(False, "iou", True)
    outlines = new(count, 5)
    oriented = targets._replace(oriented_boxes=new(count, 5))
    turned = planes(65), matched, weights, grid, oriented, True, 0.01, *size
    yield "outline_boxes", outlines, 16.0, 16.0, 2.0, 0.05
    yield "scan_outlines", grid, oriented, windows, outlines
    yield "decode_oriented", planes(65), marked, grid, True
    yield (
        "match_oriented",
        planes(80),
        new(*matched.shape, 5),
        grid,
        oriented,
        windows,
        outlines,
        picks,
        0.5,
        6.0,
        False,
    )
    yield "oriented_loss", *turned
    yield "oriented_loss_backward", new(3, batch), *turned
    yield "tally_positives", matched, None, targets, 80
    yield "subsample", matched, new(*matched.shape), integers(batch, 2)
    yield "select_top", planes(80), -3.0, 1000
    yield "select_per_class", planes(21), 0.01, 400
    for limit in (300, 1000):
        yield "nms", new(count + 3000, 4), integers(count + 3000), offsets, 0.5, 0.0, limit
    yield "oriented_nms", new(count + 3000, 5), integers(count + 3000), offsets, 0.5, 300
    yield "oriented_iou", new(batch, count, 5), new(batch, count, 5), False
    if not everything:
        return

    bounded = targets._replace(bounds=new(batch, 4))
    yield "screen_boxes", boxes, labels, new(count, dtype=torch.bool), offsets, new(batch, 2), 80
    yield "screen_rows", boxes, new(count), new(count), batch, *size, 80, False
    for promotion in ("none", "claim-ties", "claim-first"):
        yield "match_iou", grid, bounded, 0.4, 0.5, promotion, 0.0
    yield "claim_anchors", matched, grid, bounded, False, 0.0
    yield "nearest_anchors", grid, bounded, 9, 1.0, False
    yield "pair_cells", grid, targets, *size, "iou", 0.2, False
    yield from with_backward("focal_loss", rows(80), matched, targets, 0.25, 1.5, new(batch))
    yield from with_backward("focal_loss", planes(1, torch.float32), matched, targets, -1.0, 0.0, new(batch))
    yield from with_backward(
        "focal_loss", [new(batch, len(anchors), 1, 3)], matched, targets, 0.25, 2.0, new(batch)
    )
    yield from with_backward("softmax_loss", planes(21), matched, targets)
    yield "background_loss", rows(21)
    for kind in ("smooth-l1", "iou", "giou", "diou", "ciou"):
        yield from with_backward("box_loss", rows(4), matched, grid, targets, *coder, kind, 0.1)
    yield "gather_rows_backward", new(count, 4), new(batch, 0), planes(4), *picked, -1
    yield "ignore_predicted", rows(4), rows(80), matched, grid, targets, squared, 0.7, -1.0
    yield "loss_scales", matched, None, 0.0, True, 1.0, 1.0
    for kind, rule in [
        ("darknet", YoloRule(False, True, "matched", 0.1, 1e4)),
        ("giou", YoloRule(True, False, "best", 0.0, gamma=1.5)),
    ]:
        apart = [*planes(80), *planes(4), *planes(1)], False, matched, pairs, grid, targets, cells, kind, rule
        yield "yolo_loss", *apart
        yield "yolo_loss_backward", new(4, 3), *apart
    yield "centre_windows", grid, bounded, False, 0.0, 0.0, 1.5, True
    yield "match_smallest", grid, targets, windows, ranges, True, False
    yield "match_aligned", rows(80), *scene, picks, 1.0, 6.0, False, True
    yield "match_simota", rows(80), None, *scene, picks, 3.0
    yield "quality_loss", rows(80), matched, weights, targets, new()
    yield "quality_loss_backward", new(), rows(80), matched, weights, targets, new()
    for deltas in (rows(64), rows(4), planes(4)):
        yield "decode_distances", deltas, marked, grid
        yield from with_backward(
            "distance_loss", deltas, matched, None, grid, targets, "giou", *size, outputs=2
        )
    yield "yolox_loss", rows(85), *yolox[1:], YoloXRule(True, "giou", False)
    yield "select_top", rows(80, torch.float32), -3.0, 1000
    yield "select_top", planes(1), -torch.inf, 1000
    yield "nms", new(count + 3000, 4), integers(count + 3000), offsets, 0.5, 0.6, 1000
    yield "oriented_nms", new(count + 3000, 5), integers(count + 3000), offsets, 0.5, 1000
    yield "oriented_iou", new(batch, count, 5), new(batch, count, 5), True


def main():
    triton.runtime.driver.set_active(Driver())
    launch, launched = JITFunction.run, []
    JITFunction.run = lambda self, *args, grid, warmup, **kwargs: launched.append(
        launch(self, *args, grid=grid, warmup=True, **kwargs)
    )

    report = {"ptx": {}, "ttgir": {}, "runs": []}
    # Triton would specialise on 1 and on multiples of 16. The last has over 2³¹ logits an image.
    for batch, count, size, shift in [
        (2, 7, (200, 328), 0),
        (1, 1, (512, 512), 1),
        (16, 1600, (25_000, 25_000), 3),
    ]:
        run = []
        for name, *arguments in calls(batch, count, size, shift, "--all" in sys.argv):
            launched.clear()
            with Host() as host:
                guard.load_kernel("triton", dispatch.REFERENCES[name])(*arguments)
            kernels = [f"{kernel.src.fn.__module__}.{kernel.name}:{kernel.hash}" for kernel in launched]
            for key, kernel in zip(kernels, launched, strict=True):
                report["ptx"][key], report["ttgir"][key] = kernel.asm["ptx"], kernel.asm["ttgir"]
            run.append(
                {"operator": name, "kernels": kernels, "host": host.operations, "torch": host.launches}
            )
        report["runs"].append(run)
    json.dump(report, sys.stdout)


if __name__ == "__main__":
    main()
