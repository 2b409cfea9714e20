"""Whole torchvision models, patched beside stock. Prints a Markdown table.

    python benchmarks/models.py [--device cuda]

The weights are random, scaled so that some thousands of candidates pass the score threshold, as in a trained
model. Each row first checks, in float32, that both models give the same losses or detections. It then times
them in turns, and gives medians. A training step is the forward pass, the backward pass and SGD.
"""

import argparse
import copy
import platform
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torchvision
from torch import Tensor, nn
from torchvision.models import detection

import anchorkit as ak

CLASSES = 80
SSD_BACKGROUND_LOGIT = 7.5
LEAST_ROUNDS = 3


class Family(NamedTuple):
    make: Callable[..., nn.Module]
    spreads: dict[str, float]  # the standard deviation that each last layer's outputs are scaled to
    box_counts: tuple[int | None, ...]  # a row for each; None is inference


FAMILIES = {
    "RetinaNet-R50": Family(
        detection.retinanet_resnet50_fpn,
        {"head.classification_head.cls_logits": 0.55, "head.regression_head.bbox_reg": 0.2},
        (7, 1000, None),
    ),
    "Faster-R-CNN-R50": Family(
        detection.fasterrcnn_resnet50_fpn,
        {"rpn.head.cls_logits": 1, "rpn.head.bbox_pred": 0.2}
        | {"roi_heads.box_predictor.cls_score": 1, "roi_heads.box_predictor.bbox_pred": 1},
        (7, None),
    ),
    "SSD300": Family(
        detection.ssd300_vgg16,
        {
            f"head.{branch}_head.module_list.{i}": 1
            for branch in ("classification", "regression")
            for i in range(6)
        },
        (7, None),
    ),
}


def random_batch(count: int, size: tuple[int, int], boxes: int, device: torch.device) -> tuple[list, list]:
    """Return images and their targets, whose sides are log-uniform from 2% to 40% of the image's."""
    extent, images, targets = torch.tensor(size[::-1]), [], []
    for _ in range(count):
        sides = 0.02 * 20 ** torch.rand(boxes, 2) * extent
        near = torch.rand(boxes, 2) * (extent - sides)
        target = {"boxes": torch.cat([near, near + sides], 1), "labels": torch.randint(1, CLASSES, (boxes,))}
        images.append(torch.rand(3, *size).to(device))
        targets.append({key: column.to(device) for key, column in target.items()})
    return images, targets


@torch.no_grad()
def calibrate(model: nn.Module, spreads: dict[str, float], images: list[Tensor]) -> None:
    """In one pass, set the BatchNorm statistics and scale the last layers."""
    model.eval()
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.train().momentum = 1.0
    for name, spread in spreads.items():
        scale_once(model.get_submodule(name), spread)
    model(images)
    if isinstance(model, detection.ssd.SSD):
        for layer in model.head.classification_head.module_list:
            layer.bias[::CLASSES] = SSD_BACKGROUND_LOGIT


def scale_once(layer: nn.Module, spread: float) -> None:
    def scale(layer: Any, inputs: tuple[Tensor]) -> None:
        handle.remove()
        outputs = layer(*inputs).transpose(1, -1) - layer.bias
        layer.weight *= spread / outputs.std()

    handle = layer.register_forward_pre_hook(scale)


@torch.no_grad()
def check_losses(models: list[nn.Module], images: list[Tensor], targets: list) -> None:
    losses = []
    for model in models:
        samplers = [module.fg_bg_sampler for module in model.modules() if hasattr(module, "fg_bg_sampler")]
        budgets = [sampler.batch_size_per_image for sampler in samplers]
        for sampler in samplers:
            sampler.batch_size_per_image = 10**8  # takes every anchor, so that chance plays no part
        losses.append(model(images, targets))
        for sampler, budget in zip(samplers, budgets, strict=True):
            sampler.batch_size_per_image = budget
    torch.testing.assert_close(*losses, rtol=1e-3, atol=0)


@torch.no_grad()
def check_detections(models: list[nn.Module], images: list[Tensor]) -> None:
    """Scores that tie, and IoUs within rounding of the threshold, may change 2% of the detections."""
    for pair in zip(*(model(images) for model in models), strict=True):
        theirs, ours = (
            torch.cat([found["boxes"], 1000 * found["scores"][:, None], found["labels"][:, None]], dim=1)
            for found in pair
        )
        assert len(theirs), "There are no detections to compare."
        shared = int((torch.cdist(theirs, ours, p=torch.inf) < 0.05).any(dim=1).sum())
        assert shared >= 0.98 * max(len(theirs), len(ours)), (
            f"Only {shared} of {len(theirs)} detections agree."
        )


def workload(model: nn.Module, images: list[Tensor], targets: list, dtype: torch.dtype) -> Callable[[], None]:
    """Return one training step or one inference, whichever the model's mode is for."""
    optimiser = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)  # the two models must stay alike
    autocast = torch.autocast(images[0].device.type, dtype, enabled=dtype != torch.float32)

    def train() -> None:
        with autocast:
            losses = model(images, targets)
        sum(losses.values()).backward()
        optimiser.step()
        optimiser.zero_grad()

    def infer() -> None:
        with torch.inference_mode(), autocast:
            model(images)

    return train if model.training else infer


def measure(run: Callable[[], None], device: torch.device) -> tuple[float, float]:
    """Return one call's milliseconds and, on a GPU, the most megabytes that it added."""
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated() if on_gpu else 0
    start = time.perf_counter()
    run()
    if on_gpu:
        torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start), (
        torch.cuda.max_memory_allocated() - held
    ) / 1e6 if on_gpu else 0


def compare(base: nn.Module, images: list[Tensor], targets: list, options: argparse.Namespace) -> list[str]:
    """Return the table's cells for one row."""
    models = [copy.deepcopy(base), copy.deepcopy(base)]
    ak.patch(models[1])
    if base.training:
        check_losses(models, images, targets)
    else:
        check_detections(models, images)

    runs = [workload(model, images, targets, getattr(torch, options.dtype)) for model in models]
    for run in runs * (3 if options.device.type == "cuda" else base.training):  # the check warmed the rest
        run()
    samples: list[list[tuple[float, float]]] = [[], []]
    deadline = time.perf_counter() + options.seconds
    while len(samples[0]) < LEAST_ROUNDS or time.perf_counter() < deadline:
        for index in (0, 1) if len(samples[0]) % 2 else (1, 0):
            samples[index].append(measure(runs[index], options.device))
    stock, patched = (statistics.median(ms for ms, _ in side) for side in samples)
    cells = [f"{stock:,.1f}", f"{patched:,.1f}", f"{stock / patched:.2f}×", str(len(samples[0]))]
    return cells + [f"{side[-1][1]:,.0f}" for side in samples if options.device.type == "cuda"]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--models", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--size", type=int, nargs=2, metavar=("H", "W"), help="CPU: 384 640. GPU: 800 1344")
    parser.add_argument("--batch", type=int, help="CPU: 1. GPU: 8, and 32 for SSD300")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], help="CPU: float32. GPU: bfloat16 autocast"
    )
    parser.add_argument("--seconds", type=float, default=5, help="the least that a row is timed for")
    options = parser.parse_args()
    on_gpu = options.device.type == "cuda"
    options.size = tuple(options.size or ((800, 1344) if on_gpu else (384, 640)))
    options.dtype = options.dtype or ("bfloat16" if on_gpu else "float32")
    return options


def main() -> None:
    options = parse()
    device, on_gpu = options.device, options.device.type == "cuda"
    if on_gpu and device.index is not None:
        torch.cuda.set_device(device)
    machine = (
        torch.cuda.get_device_name() if on_gpu else f"{platform.machine()}, {torch.get_num_threads()} threads"
    )
    print(f"{machine}; torch {torch.__version__}, torchvision {torchvision.__version__}; {options.dtype}\n")
    columns = ["Model", "Step", "Input", "Stock, ms", "Patched, ms", "Speed-up", "Rounds"]
    columns += ["Stock, MB", "Patched, MB"] if on_gpu else []
    print(f"| {' | '.join(columns)} |\n|{'---|' * 3}{'---:|' * (len(columns) - 3)}")

    for name in options.models:
        torch.manual_seed(0)
        family, is_ssd = FAMILIES[name], name == "SSD300"
        size = (300, 300) if is_ssd else options.size
        count = options.batch or ((32 if is_ssd else 8) if on_gpu else 1)
        resize = {} if is_ssd else {"min_size": min(size), "max_size": max(size)}
        model = family.make(weights_backbone=None, num_classes=CLASSES, **resize).to(device)
        calibrate(model, family.spreads, random_batch(count, size, 0, device)[0])
        for boxes in family.box_counts:
            batch = random_batch(count, size, boxes or 0, device)
            cells = compare(model.train(boxes is not None), *batch, options)
            step = "inference" if boxes is None else f"training, {boxes:,} boxes per image"
            print(f"| {name} | {step} | {count} × {size[0]} × {size[1]} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
