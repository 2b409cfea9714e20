"""Runs every operator and every preset on one device, and compares each with the reference."""

import importlib.metadata
import math
import platform
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from anchorkit import __version__
from anchorkit.kernels import dispatch
from anchorkit.kernels.cases import REALISTIC, Scale, Scene
from anchorkit.kernels.guard import load_kernel, reraise_interrupt, summary
from anchorkit.kernels.verify import ReferenceKernel, difference, map_tensors
from anchorkit.predictions import Predictions
from anchorkit.progress import Progress
from anchorkit.recipes.presets import preset, presets
from anchorkit.recipes.recipe import Recipe

FORMAT_VERSION = 1

_PRESET_SCALE = Scale((320, 320), (20, 7), 20, 0)
_TIMING_SECONDS = 0.1
_MAX_RUNS = 20
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Verdict:
    """One comparison. Times are each side's best, and None where that side did not run."""

    name: str
    problem: str | None = None
    milliseconds: float | None = None
    reference_milliseconds: float | None = None

    @property
    def speed_up(self) -> float | None:
        if self.milliseconds and self.reference_milliseconds:
            return self.reference_milliseconds / self.milliseconds
        return None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"ok": self.problem is None, "speed_up": self.speed_up}


@dataclass(frozen=True)
class Checkup:
    """The results of `check`. If the backend is the reference, `note` says why."""

    device: str
    hardware: str
    backend: str
    note: str | None
    versions: dict[str, str | None]
    operators: list[Verdict]
    presets: list[Verdict]

    @property
    def failed(self) -> list[str]:
        return [verdict.name for verdict in (*self.operators, *self.presets) if verdict.problem]

    def to_dict(self) -> dict[str, Any]:
        verdicts = {
            "operators": [verdict.to_dict() for verdict in self.operators],
            "presets": [verdict.to_dict() for verdict in self.presets],
        }
        return {"anchorkit_check": FORMAT_VERSION, "ok": not self.failed} | asdict(self) | verdicts


class _Timed(NamedTuple):
    result: Any
    milliseconds: float


def check(device: torch.device, dtype: torch.dtype, progress: Progress) -> Checkup:
    """Compare the backend that `device` gets with the reference. Nothing falls back, so every fault shows.

    Args:
        dtype: the type of the head's outputs that the operators are given. The presets use float32.
    """
    backend, scene = dispatch.backend_for(device), Scene(REALISTIC, dtype)
    stages: dict[str, dict[str, Callable[[], Verdict]]] = {
        "operators": {
            name: partial(_operator, plain, scene, backend, device)
            for name, plain in dispatch.REFERENCES.items()
        },
        "presets": {name: partial(_preset, name, backend, device) for name in presets()},
    }
    verdicts: dict[str, list[Verdict]] = {stage: [] for stage in stages}
    for stage, comparisons in stages.items():
        for done, (name, compare) in enumerate(comparisons.items()):
            progress(f"Checking the {stage}", done, len(comparisons))
            try:
                verdicts[stage].append(compare())
            except Exception as error:
                reraise_interrupt(error)
                verdicts[stage].append(Verdict(name, summary(error)))
    note = (dispatch.why_no_kernels(device) or "it was asked for") if backend == "reference" else None
    return Checkup(str(device), _hardware(device), backend, note, _versions(), **verdicts)


def _operator(plain: ReferenceKernel, scene: Scene, backend: str, device: torch.device) -> Verdict:
    case = plain.case(scene)
    moved = map_tensors(case, lambda tensor: tensor.to(device))
    reference = _timed(partial(plain, *moved), device)
    expected = reference.result if device == _CPU else plain(*case)
    if backend == "reference":
        return Verdict(plain.name, difference(reference.result, expected), None, reference.milliseconds)
    fast = _timed(partial(load_kernel(backend, plain), *moved), device)
    return Verdict(plain.name, difference(fast.result, expected), fast.milliseconds, reference.milliseconds)


def _preset(name: str, backend: str, device: torch.device) -> Verdict:
    recipe = preset(name, num_classes=_PRESET_SCALE.classes).eval()
    step = _step(recipe, device)
    with dispatch.backend("reference"):
        reference = _timed(step, device)
        if backend == "reference":
            problem = _step_difference(reference.result, _step(recipe, _CPU)())
            return Verdict(name, problem, None, reference.milliseconds)
    with dispatch.backend(cast(dispatch.Backend, backend)):
        fast = _timed(step, device)
    return Verdict(
        name, _step_difference(fast.result, reference.result), fast.milliseconds, reference.milliseconds
    )


def _step(recipe: Recipe, device: torch.device) -> Callable[[], dict[str, Any]]:
    """Return a function that gives the recipe's loss, gradients and detections on one seeded batch."""
    scene = Scene(_PRESET_SCALE)
    anchors = recipe.anchors(scene.scale.image_size, device=device)
    packed = scene.oriented_targets.oriented_boxes if recipe.oriented else scene.targets.boxes
    assert packed is not None
    boxes, labels = (
        column.to(device).split(scene.scale.box_counts) for column in (packed, scene.targets.labels)
    )
    targets = [{"boxes": corners, "labels": classes} for corners, classes in zip(boxes, labels, strict=True)]

    head = recipe.head
    shape = scene.images, len(anchors)
    outputs = [scene.normal(*shape, head.logits) - 3, 0.3 * scene.normal(*shape, head.box_channels) + 0.7]
    if head.confidence:
        outputs.append(2 * scene.normal(*shape))
    first = [output.to(device).requires_grad_() for output in outputs]
    second = [output.flip(0).to(device).requires_grad_() for output in outputs if head.one_to_one]

    def step() -> dict[str, Any]:
        predictions = Predictions(*first, one_to_one=Predictions(*second) if second else None)
        losses = recipe.loss(predictions, anchors, targets, generator=torch.Generator().manual_seed(0))
        terms: list[Tensor] = list(losses.values())
        return {
            "loss": terms,
            "gradients": torch.autograd.grad(torch.stack(terms).sum(), first + second),
            "detections": [list(image.values()) for image in recipe.detect(predictions, anchors)],
        }

    return step


def _step_difference(found: dict[str, Any], expected: dict[str, Any]) -> str | None:
    problems = {part: difference(found[part], expected[part]) for part in expected}
    return next((f"{part}: {problem}" for part, problem in problems.items() if problem), None)


def _timed(function: Callable[[], Any], device: torch.device) -> _Timed:
    """Run `function` for a tenth of a second. The first run, which may compile or import, is not timed."""
    function()
    times: list[float] = []
    while math.fsum(times) < _TIMING_SECONDS and len(times) < _MAX_RUNS:
        _wait_for(device)
        start = time.perf_counter()
        result = function()
        _wait_for(device)
        times.append(time.perf_counter() - start)
    return _Timed(result, 1000 * min(times))


def _wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        return f"{torch.cuda.get_device_name(device)}, compute capability {major}.{minor}"
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{platform.machine()}, {capability}, threads: {torch.get_num_threads()}"


def _versions() -> dict[str, str | None]:
    return {
        "anchorkit": __version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "triton": dispatch.triton_version(),
        **{name: importlib.metadata.version(name) for name in ("torchvision", "numba", "numpy")},
    }
