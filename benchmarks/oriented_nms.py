"""NMS and IoU of oriented boxes, beside Ultralytics' NMS and torchvision's rotated `box_iou`.

    python benchmarks/oriented_nms.py [--device cuda] [--boxes 10000]

Ultralytics' NMS needs 2.5 GB at 10,000 boxes. It goes by ProbIoU and lets a suppressed box suppress others,
so it keeps other boxes than greedy NMS does. Neither is given a limit or classes, which would help only ours.
"""

import argparse
import math
import os

import torch
import torchvision
from measure import hardware, median_ms, now, with_peak_mb

import anchorkit as ak

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")

IMAGE_SIDE = 1024
THRESHOLD = 0.7  # Ultralytics' default


def scattered(count, lengths=(10, 100), widths=(10, 100)):
    """Return boxes with uniformly random centres, sides and angles."""
    low = torch.tensor([0, 0, lengths[0], widths[0], -math.pi / 4])
    high = torch.tensor([IMAGE_SIDE, IMAGE_SIDE, lengths[1], widths[1], 3 * math.pi / 4])
    return low + (high - low) * torch.rand(count, 5)


def clustered(count):
    """Return 20 jittered copies of each object, as a detector gives them."""
    objects = scattered(math.ceil(count / 20), (20, 80), (8, 30)).repeat(20, 1)[:count]
    return objects + torch.randn(count, 5) * torch.tensor([1.5, 1.5, 2, 1, 0.05])


SCENES = {
    "20 to an object": clustered,
    "Scattered, sides 10 to 100": scattered,
    "Long and thin, 200 × 5": lambda count: scattered(count, (100, 300), (2, 8)),
}


def measured(call, device):
    """Return the result, the milliseconds and the peak megabytes of a call whose kernels are loaded."""

    def timed(_):
        start = now(device)
        return call(), now(device) - start

    (result, seconds), megabytes = with_peak_mb(timed, None, device)
    if seconds > 2:  # Once is enough for so slow a call.
        return result, 1000 * seconds, megabytes
    return result, median_ms(lambda _: call(), lambda: None, device, 0.5), megabytes


def nms_row(name, boxes, device):
    from ultralytics.utils.metrics import batch_probiou
    from ultralytics.utils.nms import TorchNMS

    scores = torch.rand(len(boxes)).to(device)
    kept, ours, our_memory = measured(lambda: ak.nms(boxes, scores, THRESHOLD), device)
    their_kept, theirs, their_memory = measured(
        lambda: TorchNMS.fast_nms(boxes, scores, THRESHOLD, iou_func=batch_probiou), device
    )
    print(
        f"| {name} | {ours:.1f} | {theirs:,.0f} | {theirs / ours:.0f}× | {our_memory:.1f} "
        f"| {their_memory:,.0f} | {len(kept):,} | {len(their_kept):,} |"
    )


def iou_row(name, boxes, device):
    # torchvision's angles are in degrees, counter-clockwise.
    converted = torch.cat([boxes[:, :4], -boxes[:, 4:].rad2deg()], dim=1)
    table, ours, _ = measured(lambda: ak.box_iou(boxes[::2], boxes[1::2]), device)
    their_table, theirs, _ = measured(
        lambda: torchvision.ops.box_iou(converted[::2], converted[1::2], fmt="cxcywhr"), device
    )
    print(
        f"| {name} | {(table > 0).float().mean():.1%} | {ours:.1f} | {theirs:,.0f} | {theirs / ours:.0f}× "
        f"| {(table - their_table).abs().max():.0e} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--boxes", type=int, default=10_000)
    arguments = parser.parse_args()
    device = arguments.device
    torch.manual_seed(0)
    few = scattered(10).to(device)
    ak.nms(few, few[:, 0], THRESHOLD)
    ak.box_iou(few, few)

    print(f"{hardware(device)}\n\nNMS of {arguments.boxes:,} boxes at an IoU of {THRESHOLD}\n")
    print("| Boxes | anchorkit, ms | Ultralytics, ms | Speed-up | Our MB | Their MB | We keep | They keep |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for name, scene in SCENES.items():
        nms_row(name, scene(arguments.boxes).to(device), device)

    print("\nExact IoU of 1,000 × 1,000 boxes\n")
    print("| Boxes | Pairs that overlap | anchorkit, ms | torchvision, ms | Speed-up | Largest difference |")
    print("|---|--:|--:|--:|--:|--:|")
    iou_row("Scattered, sides 10 to 100", scattered(2000).to(device), device)
    iou_row("Large, sides 500 to 1,500", scattered(2000, (500, 1500), (500, 1500)).to(device), device)


if __name__ == "__main__":
    main()
