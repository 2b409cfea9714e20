"""Time each family's steps beside its peer, the dense formula under torch.compile and the bandwidth floor.

    python benchmarks/kernels.py [--device cuda] [--yolov5 PATH] [--only retinanet] [--all] [--plot FILE.png]

The CPU runs batch 2 in float32, and a GPU batch 8 in bfloat16; SSD takes batch 32 and YOLO 16 on both. Every
call gets new boxes, and results are compared before anything is timed. The sides take turns. "Copies" is our
time over that of copying the logits. Without --all, it runs the rows that docs/benchmarks.md gives.
"""

import argparse
import functools
import statistics
import sys
import time

import matplotlib.pyplot as plt
import measure
import torch
from families import DENSE_BYTES_A_PAIR, FAMILIES, PEER_BYTES_A_PAIR
from yolov5_peer import load_peer

HEADER = (
    "Family",
    "Step",
    "Boxes",
    "Ours, ms",
    "Peer, ms",
    "Speed-up",
    "Dense compiled, ms",
    "Floor, ms",
    "Copies",
    "Ours, MB",
    "Peer, MB",
)

STEP = "assign + loss + backward"
PUBLISHED = {  # the boxes per image of each family's steps
    "retinanet": {"assign": (1000,), STEP: (7,), "detect": (0,)},
    "rpn": {STEP: (20,), "detect": (0,)},
    "ssd": {STEP: (7,), "detect": (0,)},
    "yolov5": {STEP: (7, 1000), "detect": (0,)},
    "nms": {"100,000 candidates of one class": (0,)},
}
PATIENCE = 8  # seconds, after which a slow row starts no further round


def in_turns(calls, new_input, device, seconds):
    """Return each call's median milliseconds, by name. In a round, each gets 0.3 s or at least one call."""
    times, rounds, start = {name: [] for name in calls}, 0, time.perf_counter()
    while time.perf_counter() - start < (seconds if rounds >= 3 else max(seconds, PATIENCE)):
        for name, call in calls.items():
            times[name].append(measure.median_ms(call, new_input, device, 0.3, least=1))
        rounds += 1
    return {name: statistics.median(own) for name, own in times.items()}


def copier(tensors):
    """Return a call that copies the tensors into buffers that exist."""
    sources = [tensor.detach() for tensor in tensors]
    buffers = [source.clone() for source in sources]
    return lambda _: list(map(torch.Tensor.copy_, buffers, sources))


def run_row(step, count, device, with_dense, seconds):
    """Return the milliseconds and the peak megabytes of each side that fits in memory."""
    room = 0.6 * measure.total_memory(device) / max(count * step.anchors, 1)
    sides = {"ours": step.ours}
    if step.peer and room > PEER_BYTES_A_PAIR:
        sides["peer"] = step.peer
    if with_dense and step.dense and room > DENSE_BYTES_A_PAIR:
        sides["dense"] = step.dense

    same_input = step.new_input(count)
    step.ours(same_input)  # loads the compiled kernels
    results, peaks = {}, {}
    for side, call in sides.items():
        results[side], peaks[side] = measure.with_peak_mb(call, same_input, device)
        torch.testing.assert_close(
            results["ours"], results[side], rtol=step.tolerance, atol=0, check_dtype=False
        )
    if step.logits:
        sides["copy"] = copier(step.logits)
    return in_turns(sides, functools.partial(step.new_input, count), device, seconds), peaks


def number(value):
    return (
        "–"
        if value is None
        else f"{value:,.0f}"
        if value >= 100
        else f"{value:.2g}"
        if value < 1
        else f"{value:.1f}"
    )


def plot(rows, title, path):
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for side, label in (
        ("peer", "torchvision"),
        ("dense", "dense formula, torch.compile"),
        ("ours", "anchorkit"),
    ):
        points = [(count, times[side]) for count, times in rows if side in times]
        axes.loglog(*zip(*points, strict=True), "o-", label=label)
    axes.set(
        xlabel="boxes per image", ylabel="ms a batch", title=f"RetinaNet's assignment at 800 × 1344\n{title}"
    )
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--only", nargs="+", choices=FAMILIES)
    parser.add_argument("--all", action="store_true", help="every family, step and count of boxes")
    parser.add_argument("--seconds", type=float, default=3, help="the least time for a row")
    parser.add_argument("--yolov5", help="where yolov5 7.0.14 is installed, if not in this environment")
    parser.add_argument(
        "--no-dense", action="store_true", help="skip torch.compile, which needs a C++ compiler"
    )
    parser.add_argument("--plot", help="draw RetinaNet's assignment times into this file")
    options = parser.parse_args()
    device = options.device
    batch_size, dtype = (8, torch.bfloat16) if device.type == "cuda" else (2, torch.float32)
    try:
        peer = load_peer(options.yolov5)
    except ModuleNotFoundError as error:
        print(error, file=sys.stderr)
        peer = None

    torch.manual_seed(0)
    torch._dynamo.config.recompile_limit = 64
    read, write = measure.bandwidth(device)
    print(f"{measure.hardware(device)}; reads {read / 1e6:.0f} GB/s, writes {write / 1e6:.0f} GB/s\n")
    print("|", " | ".join(HEADER), "|\n|---|---|" + "--:|" * (len(HEADER) - 2))
    plotted = []
    for family in options.only or (FAMILIES if options.all else PUBLISHED):
        everything = options.all or family not in PUBLISHED
        for step in FAMILIES[family](device, batch_size, dtype, peer):
            is_plotted = bool(options.plot) and (family, step.name) == ("retinanet", "assign")
            shown = step.box_counts if everything or is_plotted else PUBLISHED[family].get(step.name, ())
            wants_dense = everything or is_plotted or (family, step.name) == ("retinanet", STEP)
            for count in (count for count in step.box_counts if count in shown):
                times, peaks = run_row(
                    step, count, device, wants_dense and not options.no_dense, options.seconds
                )
                speed_up = f"{number(times['peer'] / times['ours'])}×" if "peer" in times else "–"
                floor = step.bytes_read / read + step.bytes_written / write
                cells = [
                    family,
                    step.name,
                    f"{count:,}" if count else "",
                    number(times["ours"]),
                    number(times.get("peer")),
                    speed_up,
                ]
                copies = times["ours"] / times["copy"] if step.logits else None
                cells += map(number, (times.get("dense"), floor, copies, peaks["ours"], peaks.get("peer")))
                print("|", " | ".join(cells), "|", flush=True)
                if is_plotted:
                    plotted.append((count, times))
    if options.plot:
        plot(plotted, measure.hardware(device), options.plot)


if __name__ == "__main__":
    main()
