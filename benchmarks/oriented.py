"""Time assign + loss + backward on oriented boxes, beside Ultralytics' criterion.

    python benchmarks/oriented.py [--device cuda] [--only yolo26-obb] [--boxes 10 150] [--largest 512]

It needs Ultralytics, which `make test` installs. Inputs are 4 × 1024 × 1024 with 15 classes, as for DOTA.
Both sides take the head's outputs as Ultralytics lays them out, and their losses are compared before anything
is timed.
"""

import argparse
import math

import measure
import torch
from oriented_peer import MODELS, UltralyticsObb
from points import compare

import anchorkit as ak

BATCH, SIZE, CLASSES = 4, (1024, 1024), 15
BOX_COUNTS = 10, 150, 1000


def random_targets(count, largest, device):
    """Boxes anywhere, at any angle: sizes log-uniform from 8 pixels to `largest`, and aspects up to 5:1."""
    size = 8 * (largest / 8) ** torch.rand(BATCH, count, 1)
    sides = size * 5 ** (torch.rand(BATCH, count, 1) * torch.tensor([0.5, -0.5]))
    centres = torch.rand(BATCH, count, 2) * torch.tensor(SIZE[::-1])
    angles = (torch.rand(BATCH, count, 1) - 0.25) * math.pi
    boxes, labels = torch.cat([centres, sides, angles], dim=2), torch.randint(CLASSES, (BATCH, count))
    return [{"boxes": b, "labels": c} for b, c in zip(boxes.to(device), labels.to(device), strict=True)]


def head_outputs(recipe, anchors, dtype):
    """Return one head's logits, distances and radians, as leaves, for a network that is partly trained."""
    start = torch.tensor(recipe.coder.initial_deltas[:-1])
    logits = torch.randn(BATCH, CLASSES, len(anchors)).mT - 5
    distances = 0.8 * torch.randn(BATCH, len(start), len(anchors)).mT + start
    radians = (torch.rand(BATCH, len(anchors)) - 0.25) * math.pi
    return [output.to(anchors.device, dtype).requires_grad_() for output in (logits, distances, radians)]


def sides_of(name, device, dtype):
    """Return our assign + loss + backward and Ultralytics', and the head's outputs."""
    recipe = ak.preset(name, num_classes=CLASSES, angle="radians")
    peer, anchors = UltralyticsObb(name, CLASSES, device), recipe.anchors(SIZE, device=device)
    first = head_outputs(recipe, anchors, dtype)
    second = head_outputs(recipe, anchors, dtype) if recipe.one_to_one else []

    def our_loss(targets):
        one_to_one = ak.Predictions(*second[:2], angles=second[2]) if second else None
        predictions = ak.Predictions(*first[:2], angles=first[2], one_to_one=one_to_one)
        return recipe.loss(predictions, anchors, targets)

    def peer_loss(targets):
        heads = peer.head_of(*first, SIZE)
        if second:
            heads = {"one2many": heads, "one2one": peer.head_of(*second, SIZE)}
        return peer.loss_of_heads(heads, targets, SIZE)

    def trained(loss):
        def call(targets):
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                total = sum(loss(targets).values())
            torch.autograd.grad(total, first + second)
            return total.detach().float()

        return call

    return trained(our_loss), trained(peer_loss), first + second


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=["yolov8-obb"])
    parser.add_argument("--boxes", nargs="+", type=int, default=BOX_COUNTS, help="for each image")
    parser.add_argument("--largest", type=float, default=256, help="the largest √area, in pixels")
    parser.add_argument("--seconds", type=float, default=4, help="the least time for a row")
    options = parser.parse_args()
    device = options.device
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    tolerance = 1e-4 if dtype == torch.float32 else 0.05
    torch.manual_seed(0)

    print(f"{measure.hardware(device)}. Memory is beyond the gradients.\n")
    print("| Step | Boxes | Ours, ms | Ultralytics, ms | Speed-up | Ours, MB | Ultralytics, MB | Copies |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for name in options.only:
        ours, peer, leaves = sides_of(name, device, dtype)
        for count in options.boxes:
            new_input = lambda count=count: random_targets(count, options.largest, device)  # noqa: E731
            compare((name, count), ours, peer, new_input, device, tolerance, options.seconds, leaves)


if __name__ == "__main__":
    main()
