"""Differentiates an operator by its backward kernel, or under `create_graph` by its reference."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anchorkit.kernels.gradients import Draft, end_step
from anchorkit.kernels.registry import LIBRARY, Registered, is_watched
from anchorkit.kernels.types import Maps
from anchorkit.kernels.verify import tensors_in, without_autocast


def register_autograd(forward: Registered, backward: Registered) -> None:
    """Give the registered operator its derivative."""

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.backend, maps, *rest = inputs
        _save(ctx, maps, rest)

    def differentiate(ctx: Any, *upstream: Tensor) -> tuple[Any, ...]:
        maps, rest = _saved(ctx)
        if torch.is_grad_enabled():
            gradients = _with_graph(forward.plain.reference, upstream, *forward.regroup([maps, *rest]))
        else:
            gradients = backward.overload(ctx.backend, *upstream, maps, *rest)
        return None, gradients, *[None] * len(rest)

    torch.library.register_autograd(forward.overload, differentiate, setup_context=save, lib=LIBRARY)


def eager_function(
    forward: Registered, backward: Registered, execute: Callable[..., Any], drafts: bool
) -> Callable[..., Any]:
    """Return `f(backend, other arguments, *maps)`: the same for a plain call, at a fraction of the cost."""

    def run(ctx: Any, chosen: str, rest: Sequence[Any], *views: Tensor) -> Any:
        maps = list(views)
        ctx.backend = chosen
        ctx.draft = Draft.begin(maps[0].device) if drafts else None
        _save(ctx, maps, rest)
        keywords = {} if ctx.draft is None else {"draft": ctx.draft}
        return execute(chosen, forward.plain, (maps, *rest), **keywords)

    def differentiate(ctx: Any, *upstream: Tensor) -> tuple[Any, ...]:
        maps, rest = _saved(ctx)
        if drafts:
            end_step(maps[0].device)
        if torch.is_grad_enabled():
            gradients = _with_graph(forward.plain.reference, upstream, maps, *rest)
        elif is_watched():
            gradients = backward.call(ctx.backend, (*upstream, maps, *rest))
        else:
            keywords = {} if ctx.draft is None else {"written": ctx.draft.take(upstream[0])}
            gradients = execute(ctx.backend, backward.plain, (*upstream, maps, *rest), **keywords)
        return None, None, *gradients

    # Autograd names a graph's node after the class, so each operator has its own.
    methods = {"forward": staticmethod(run), "backward": staticmethod(differentiate)}
    function: Any = type(f"anchorkit_{forward.plain.name}_", (torch.autograd.Function,), methods)
    return function.apply


def _save(ctx: Any, maps: Maps, rest: Sequence[Any]) -> None:
    ctx.map_count = len(maps)
    ctx.others = [None if isinstance(value, Tensor) else value for value in rest]
    ctx.save_for_backward(*maps, *[value if isinstance(value, Tensor) else None for value in rest])


def _saved(ctx: Any) -> tuple[Maps, list[Any]]:
    saved = ctx.saved_tensors
    pairs = zip(saved[ctx.map_count :], ctx.others, strict=True)
    return list(saved[: ctx.map_count]), [other if tensor is None else tensor for tensor, other in pairs]


def _with_graph(reference: Callable[..., Any], upstream: Sequence[Tensor], maps: Maps, *rest: Any) -> Maps:
    """Return the maps' gradients with a graph of their own. A kernel's gradients would have none."""
    # New views keep the maps' gradients apart, even if one map is computed from another.
    inputs = [view.view_as(view) if view.requires_grad else view.detach().requires_grad_() for view in maps]
    with without_autocast(maps[0].device):
        outputs = tensors_in(reference(inputs, *rest))
        return list(torch.autograd.grad(outputs, inputs, upstream, create_graph=True, materialize_grads=True))
