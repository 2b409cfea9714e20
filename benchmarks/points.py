"""Time the families with anchor points beside their peers: the loss alone, and a whole YOLO11n step.

    python benchmarks/points.py [--device cuda] [--only yolov8 yolox fcos step account] [--all] [--cap GB]

It needs Ultralytics and YOLOX, which `make test` installs. Inputs are 8 × 640 × 640 with 80 classes. Both
sides take turns on the same new boxes, and their losses are compared before anything is timed. "Copies" is
our time over that of copying the head's outputs. Without --all, the losses run the rows that
docs/benchmarks.md gives.
"""

import argparse
import copy
import resource
import statistics
import warnings

import measure
import torch
from families import random_targets
from kernels import copier, in_turns, number
from point_peers import PEERS, predictions_of, ultralytics_batch

import anchorkit as ak

BATCH, SIZE, CLASSES = 8, (640, 640), 80
BOX_COUNTS = 7, 150, 1000
PUBLISHED = {"yolov8": BOX_COUNTS, "yolo26": (7, 1000), "yolox": (7, 150), "fcos": (7, 1000)}


def head_outputs(recipe, anchors, dtype):
    """Return leaves laid out as each peer's head gives them, for a network that is partly trained."""
    head, outputs = recipe.head, {}
    for prefix in ("", "second_")[: 1 + head.one_to_one]:
        deltas = 0.8 * torch.randn(BATCH, len(anchors), head.box_channels) + torch.tensor(
            recipe.coder.initial_deltas
        )
        outputs[f"{prefix}logits"] = torch.randn(BATCH, len(anchors), CLASSES) - 5
        outputs[f"{prefix}deltas"] = deltas.relu() if head.confidence == "centerness" else deltas
    if head.confidence:
        outputs["objectness"] = torch.randn(BATCH, len(anchors)) - 2
    else:
        outputs = {name: output.mT.contiguous().mT for name, output in outputs.items()}
    return {name: output.to(anchors.device, dtype).requires_grad_() for name, output in outputs.items()}


def sides_of(name, device, dtype):
    """Return our assign + loss + backward and the peer's, and the head's outputs."""
    recipe, peer = ak.preset(name), PEERS[name](CLASSES, SIZE, device=device)
    anchors = recipe.anchors(SIZE, device=device)
    outputs = head_outputs(recipe, anchors, dtype)
    if name == "yolox":
        leaves = [level.detach().requires_grad_() for level in peer.maps(outputs)]
        predictions, peer_loss = (
            ak.Predictions.from_maps(leaves, num_classes=CLASSES),
            lambda t: peer.loss_of_maps(leaves, t),
        )
    else:
        leaves = list(outputs.values())
        predictions, peer_loss = predictions_of(outputs), lambda t: peer.loss(outputs, t)

    def trained(loss):
        def call(targets):
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                total = sum(loss(targets).values())
            torch.autograd.grad(total, leaves)
            return total.detach().float()

        return call

    ours = trained(lambda targets: recipe.loss(predictions, anchors, targets))
    return ours, trained(peer_loss), leaves


def compare(label, ours, peer, new_input, device, tolerance, seconds, leaves=()):
    same = new_input()
    ours(same)  # loads the compiled kernels
    (found, our_peak), (expected, peer_peak) = (
        measure.with_peak_mb(call, same, device) for call in (ours, peer)
    )
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=0)
    calls = {"ours": ours, "peer": peer} | ({"copy": copier(leaves)} if leaves else {})
    times = in_turns(calls, new_input, device, seconds)
    our_ms, peer_ms, copies = times["ours"], times["peer"], times["ours"] / times["copy"] if leaves else None
    gradient_bytes = sum(leaf.nbytes for leaf in leaves)
    peaks = (max(peak - gradient_bytes / 1e6, 0) for peak in (our_peak, peer_peak))
    cells = (
        *label,
        number(our_ms),
        number(peer_ms),
        f"{peer_ms / our_ms:.3g}×",
        *map(number, (*peaks, copies)),
    )
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def losses(name, device, dtype, seconds, everything):
    ours, peer, leaves = sides_of(name, device, dtype)
    # YOLOX builds boxes × candidates × classes tensors, which at 1,000 boxes take more than 10 GB.
    for count in BOX_COUNTS if everything and name != "yolox" else PUBLISHED[name]:
        tolerance = 1e-4 if dtype == torch.float32 else 0.05
        new_input = lambda count=count: random_targets(count, BATCH, SIZE, device)  # noqa: E731
        compare((name, count), ours, peer, new_input, device, tolerance, seconds, leaves)


def whole_steps(device, dtype):
    """Return a patched YOLO11n's forward, loss and backward, the stock one's, and a maker of batches."""
    from ultralytics import YOLO
    from ultralytics.cfg import get_cfg

    stock = YOLO("yolo11n.yaml").model.to(device).train()
    stock.args = get_cfg()
    patched, images = copy.deepcopy(stock), torch.rand(BATCH, 3, *SIZE, device=device)
    ak.patch(patched)

    def step(model):
        def call(batch):
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                loss = model(batch)[0].sum()
            loss.backward()
            model.zero_grad()
            return loss.detach()

        return call

    def new_batch(count):
        return ultralytics_batch(random_targets(count, BATCH, SIZE, device), SIZE) | {"img": images}

    return step(patched), step(stock), new_batch


def under_a_cap(gigabytes, device, dtype):
    """Run both steps on a crowd, with this much memory beyond what the process holds after a sparse step."""
    patched, stock, new_batch = whole_steps(device, dtype)
    patched(new_batch(7))
    if device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(gigabytes * 1e9 / measure.total_memory(device), device)
    else:
        limit = measure.data_bytes() + int(gigabytes * 1e9)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    for name, step in (("patched", patched), ("stock", stock)):
        try:
            print(f"{name}, 3,000 boxes per image, {gigabytes} GB: loss {step(new_batch(3000)):.1f}")
        except RuntimeError as error:
            print(f"{name}, 3,000 boxes per image, {gigabytes} GB: {str(error).splitlines()[0][:120]}")


def accounts(device, dtype):
    """Print what the live account adds to a step, as a share of assign + loss + backward."""
    for name in ("yolov8", "yolov5", "retinanet"):
        recipe = ak.preset(name)
        anchors, head = recipe.anchors(SIZE, device=device), recipe.head
        shapes = [(head.logits,), (head.box_channels,), *[()] * recipe.has_objectness]
        leaves = [
            torch.randn(BATCH, len(anchors), *s, device=device, dtype=dtype, requires_grad=True)
            for s in shapes
        ]
        predictions, account = ak.Predictions(*leaves), ak.Account()
        for count in BOX_COUNTS:
            spent, total = [], []
            for _ in range(40):
                targets = random_targets(count, BATCH, SIZE, device)
                marks = [measure.now(device)]
                step = recipe.step(predictions, anchors, targets)
                marks.append(measure.now(device))
                account.add(step.assignment, step.targets, CLASSES)
                marks.append(measure.now(device))
                torch.autograd.grad(sum(recipe.criterion.compute(step).values()), leaves)
                spent.append(marks[2] - marks[1])
                total.append(measure.now(device) - marks[0] - spent[-1])
            added, loss = (1000 * statistics.median(times) for times in (spent, total))
            print(f"account, {name}, {count} boxes: {added:.3f} ms, {added / loss:.1%} of {loss:.1f} ms")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument(
        "--only", nargs="+", choices=[*PEERS, "step", "account"], default=[*PEERS, "step", "account"]
    )
    parser.add_argument("--all", action="store_true", help="every count of boxes")
    parser.add_argument("--seconds", type=float, default=5, help="the least time for a row")
    parser.add_argument("--cap", type=float, help="instead, try a crowded step within this many GB")
    options = parser.parse_args()
    device = options.device
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    warnings.filterwarnings("ignore", category=FutureWarning)
    torch.manual_seed(0)
    if options.cap:
        return under_a_cap(options.cap, device, dtype)

    print(f"{measure.hardware(device)}. A loss's memory is beyond its gradients.\n")
    print(
        "| Step | Boxes | Ours, ms | Peer, ms | Speed-up | Ours, MB | Peer, MB | Copies "
        "|\n|---|--:|--:|--:|--:|--:|--:|--:|"
    )
    for name in PEERS:
        if name in options.only:
            losses(name, device, dtype, options.seconds, options.all)
    if "step" in options.only:
        patched, stock, new_batch = whole_steps(device, dtype)
        for count in BOX_COUNTS:
            new_input = lambda count=count: new_batch(count)  # noqa: E731
            compare(
                ("YOLO11n step", count),
                patched,
                stock,
                new_input,
                device,
                1e-3 if dtype == torch.float32 else 0.05,
                5 * options.seconds,
            )
    return accounts(device, dtype) if "account" in options.only else None


if __name__ == "__main__":
    main()
