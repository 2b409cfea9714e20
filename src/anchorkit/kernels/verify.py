"""Calls an operator's reference as its kernel is called, and compares their results."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anchorkit.kernels.cases import CASES, Scene

# This is ten times what the tests allow, so that a GPU's approximate exp and log are not taken for a bug.
_RELATIVE, _OF_LARGEST = 1e-4, 1e-5


@dataclass(frozen=True, eq=False)
class ReferenceKernel:
    """The reference of one kernel: of an operator, or of its backward pass."""

    reference: Callable[..., Any]
    gradients: int = 0  # for a backward pass, the output gradients that come before the operator's arguments

    @property
    def name(self) -> str:
        return self.reference.__name__ + ("_backward" if self.gradients else "")

    def __call__(self, *arguments: Any) -> Any:
        """Return what the kernel should, in its layout, whatever state PyTorch is in."""
        if self.gradients:
            return self._differentiate(arguments[: self.gradients], *arguments[self.gradients :])
        with torch.no_grad(), without_autocast(device_of(arguments)):
            outputs = self.reference(*arguments)
        return map_tensors(outputs, lambda output: output.clone(memory_format=torch.contiguous_format))

    def case(self, scene: Scene) -> tuple[Any, ...]:
        """Return arguments for the kernel, on the CPU."""
        return self.with_upstream(CASES[self.reference.__name__](scene), scene)

    def with_upstream(self, arguments: tuple[Any, ...], scene: Scene) -> tuple[Any, ...]:
        """Return the operator's arguments, after the output gradients if this is a backward pass."""
        if not self.gradients:
            return arguments
        outputs = tensors_in(ReferenceKernel(self.reference)(*arguments))
        return *(0.5 + scene.uniform(*output.shape) for output in outputs), *arguments

    def _differentiate(self, upstream: tuple[Tensor, ...], maps: list[Tensor], *rest: Any) -> list[Tensor]:
        with _recording(), without_autocast(maps[0].device):
            leaves = [_plain(view).requires_grad_() for view in maps]
            outputs = tensors_in(self.reference(leaves, *map_tensors(rest, _plain)))
            # Differentiate one scalar: with output gradients, autograd spends half a second importing SymPy.
            total = sum(
                (output * _plain(weight)).sum() for output, weight in zip(outputs, upstream, strict=True)
            )
            gradients = torch.autograd.grad(total, leaves)  # type: ignore[arg-type]
        return [
            torch.empty_like(view).copy_(gradient) for view, gradient in zip(maps, gradients, strict=True)
        ]


def difference(found: Any, expected: Any) -> str | None:
    """Say how two results differ, or return None. Integers must be equal, and floats within rounding."""
    ours, theirs = tensors_in(found), tensors_in(expected)
    if [tensor.shape for tensor in ours] != [tensor.shape for tensor in theirs]:
        found_shapes = [tuple(tensor.shape) for tensor in ours]
        expected_shapes = [tuple(tensor.shape) for tensor in theirs]
        return f"its shapes are {found_shapes} where the reference's are {expected_shapes}"
    for place, (got, wanted) in enumerate(zip(ours, theirs, strict=True)):
        got, wanted = got.detach().cpu(), wanted.detach().cpu()
        if wanted.is_floating_point() and wanted.numel():
            relative = max(_RELATIVE, 2 * torch.finfo(wanted.dtype).eps)
            got, wanted = got.float(), wanted.float()
            wrong = ~torch.isclose(got, wanted, relative, _OF_LARGEST * float(wanted.abs().max()))
        else:
            wrong = got != wanted
        if wrong.any():
            return (
                f"{int(wrong.sum()):,} of {wrong.numel():,} values differ in output {place}, the first being "
                f"{got[wrong][0].item():.7g} where the reference has {wanted[wrong][0].item():.7g}"
            )
    return None


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Turn autocast off. The references choose their own dtypes, and autocast refuses some of their calls."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def device_of(arguments: Sequence[Any]) -> torch.device:
    """Return the device of an operator's arguments, whose first is a tensor or starts with one."""
    first = arguments[0]
    return (first if isinstance(first, Tensor) else first[0]).device


def map_tensors(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Apply `function` to the tensors anywhere within lists, tuples and named tuples."""
    if isinstance(value, list | tuple):
        members = [map_tensors(member, function) for member in value]
        return type(value)(*members) if hasattr(value, "_fields") else type(value)(members)
    return function(value) if isinstance(value, Tensor) else value


def tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors anywhere within lists and tuples."""
    if isinstance(value, list | tuple):
        return [tensor for member in value for tensor in tensors_in(member)]
    return [value] if isinstance(value, Tensor) else []


def _plain(tensor: Tensor) -> Tensor:
    """Return a tensor with no history that autograd may save."""
    return tensor.clone() if tensor.is_inference() else tensor.detach()


@contextlib.contextmanager
def _recording() -> Iterator[None]:
    """Turn autograd on inside an operator, out of sight of the hooks of activation checkpointing."""
    with (
        # Unlike `enable_grad`, this undoes the dispatcher's skipping of autograd.
        torch.inference_mode(False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
    ):
        yield
