"""Seeded boxes and head outputs."""

import copy

import torch

import anchorkit as ak

POINT_PRESETS = ["fcos", "yolox", "yolov8", "yolo26"]
UPRIGHT_PRESETS = [name for name in ak.presets() if not name.endswith("-obb")]
BOX_PRESETS = [name for name in UPRIGHT_PRESETS if name not in POINT_PRESETS]
# Each preset's loss terms, besides "cls" and "box".
OTHER_TERMS = {"fcos": {"ctr"}, "yolov8": {"dfl"}, "yolo26": {"l1"}} | {
    f"yolo{v}": {"obj"} for v in ("v3", "v4", "v5", "x")
}
# PyTorch 2.6 cannot trace `dataclasses.replace` or a named tuple's properties, so the graph breaks.
ONE_GRAPH = torch.__version__ >= "2.11"


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def awkward_boxes(count, image_size, seed):
    """Boxes of every size, some on whole pixels, some on the stride, some repeated, some past the border."""
    random = seeded(seed)
    extent = torch.tensor(image_size[::-1], dtype=torch.float32)
    centres = (torch.rand(count, 2, generator=random) * 1.2 - 0.1) * extent
    sides = 1.5 * (extent / 1.5) ** (
        torch.rand(count, 1, generator=random) * 0.8 + torch.rand(count, 2, generator=random) * 0.3
    )
    boxes = torch.cat([centres - sides / 2, centres + sides / 2], dim=1)
    kind = torch.randint(6, (count,), generator=random)
    for chosen, step in ((kind == 0, 1), (kind == 1, 4), (kind == 2, 8)):
        boxes[chosen] = (
            torch.cat([(boxes[chosen, :2] / step).floor(), (boxes[chosen, 2:] / step).ceil()], 1) * step
        )
    touching = (kind == 3) & (boxes[:, 2:] > 1).all(dim=1)
    boxes[touching, :2] = boxes[touching, :2].clamp(min=0)
    copies = torch.rand(count, generator=random) < 0.1
    boxes[copies] = boxes[torch.randint(max(count, 1), (count,), generator=random)][copies]
    return boxes


def awkward_targets(counts, image_size, seed, num_classes=3):
    return [
        {
            "boxes": awkward_boxes(count, image_size, 100 * seed + image),
            "labels": torch.randint(num_classes, (count,), generator=seeded(seed)),
        }
        for image, count in enumerate(counts)
    ]


def one_image(*boxes, labels=None, **more):
    corners = torch.tensor(boxes, dtype=torch.float32).reshape(-1, 4)
    return [{"boxes": corners, "labels": torch.tensor(labels or [0] * len(boxes), dtype=torch.int64), **more}]


def small_preset(name, **keywords):
    """A preset with three classes, and the smallest handy input that leaves it room for anchors."""
    return ak.preset(name, num_classes=3, **keywords), (224, 256) if "original" in name else (96, 128)


def head_outputs(recipe, anchors, batch_size, seed=0, dtype=torch.float32):
    """Return flat leaf tensors, by the names that `Predictions` takes."""
    shapes = {"logits": (recipe.num_logits,), "deltas": (recipe.head.box_channels,)} | (
        {"objectness": ()} if recipe.has_objectness else {}
    )
    random = seeded(seed)
    return {
        name: torch.randn(batch_size, len(anchors), *shape, generator=random)
        .to(anchors.device, dtype)
        .requires_grad_()
        for name, shape in shapes.items()
    }


def for_each_head(recipe, predictions):
    """Give a recipe with two heads the same outputs for both."""
    predictions.one_to_one = copy.copy(predictions) if recipe.one_to_one else None
    return predictions


def as_maps(flat, anchors):
    """Turn (B, A, K) into the (B, n · K, H, W) maps that a convolution would have written."""
    return [
        flat[:, level.start : level.stop]
        .reshape(len(flat), *level.grid_size, -1)
        .permute(0, 3, 1, 2)
        .contiguous()
        for level in anchors.levels
    ]
