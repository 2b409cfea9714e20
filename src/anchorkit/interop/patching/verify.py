"""Compares a patch's loss with the framework's own on a small test batch, before the model is patched."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anchorkit.errors import AnchorkitError
from anchorkit.interop.patching.swap import unpatched_class
from anchorkit.kernels.dispatch import backend

SIZE = 128, 256  # not square, and powers of two, so that fractions of it are exact
_TOLERANCE = 2e-4

# Each image's boxes. They include tiny boxes, overlapping ones, duplicates, and one too long for 16 bins.
_BOXES: tuple[list[tuple[float, float, float, float]], ...] = (
    [(93, 45, 99, 51), (149, 60.5, 154, 90), (30, 70, 41.5, 82), (201, 21, 204, 24), (2, 98, 254, 126)],
    [(60, 30, 130, 100), (64, 34, 128, 94), (60, 30, 130, 100), (90, 50, 150, 110), (80, 60, 104, 84)],
    [],
)


class SampleTargets(NamedTuple):
    """The ground truth of the test batch."""

    images: Tensor  # (N,) int64: the image of each box
    labels: Tensor  # (N,) int64
    boxes: Tensor  # (N, 4) float32 xyxy pixels
    batch_size: int


def scene(num_classes: int) -> SampleTargets:
    """Return the ground truth of the test batch, for a model with this many classes."""
    images = torch.tensor([image for image, boxes in enumerate(_BOXES) for _ in boxes])
    boxes = torch.tensor([box for boxes in _BOXES for box in boxes], dtype=torch.float32)
    return SampleTargets(images, torch.arange(len(boxes)) % num_classes, boxes, len(_BOXES))


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Run in float32 on the reference backend, which needs no compiling, and leave the random state alone."""
    with (
        torch.random.fork_rng([]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
        backend("reference"),
    ):
        torch.default_generator.manual_seed(0)
        yield


@contextlib.contextmanager
def stock_copy(module: nn.Module) -> Iterator[Any]:
    """Yield an unpatched float32 copy on the CPU, in training mode. The user's random state is left alone.

    The reference backend runs, since it needs no compiling. Each kernel is compared with it at first use.
    """
    with torch.random.fork_rng([]), torch.inference_mode(False), torch.enable_grad(), backend("reference"):
        torch.default_generator.manual_seed(0)
        copied = copy.deepcopy(module)
        copied.__class__ = unpatched_class(module)
        with torch.autocast("cpu", enabled=False):
            yield copied.cpu().float().train()


def theirs(call: Callable[[], Any]) -> Any:
    """Call the framework's own code, and turn any exception of it into a reason to refuse the model."""
    try:
        return call()
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise AnchorkitError(f"Its own loss does not run on a small scene ({cause}).") from error


def require_same(ours: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    """Raise an error that names the first quantity that differs, by more than 2e-4 of its largest value."""
    for name, wanted in expected.items():
        found, wanted = ours[name].detach().double(), wanted.detach().double()
        if found.shape != wanted.shape:
            raise AnchorkitError(
                f"Its {name} has shape {tuple(wanted.shape)}, and ours {tuple(found.shape)}."
            )
        gaps = (found - wanted).abs().flatten()
        if not gaps.max() <= _TOLERANCE * wanted.abs().max():
            worst = int(gaps.nan_to_num(torch.inf).argmax())
            raise AnchorkitError(
                f"On a small scene its {name} is {wanted.flatten()[worst]:.6g} where anchorkit's is "
                f"{found.flatten()[worst]:.6g}, so it does not compute what anchorkit does."
            )


def gradient(loss: Tensor, outputs: Sequence[Tensor]) -> Tensor:
    """Return the gradients on all the outputs, as one flat tensor."""
    gradients = torch.autograd.grad(loss.sum(), outputs, retain_graph=True, materialize_grads=True)
    return torch.cat([part.flatten() for part in gradients])
