"""Gives an operator's test case the form of a real call, so that both run the same compiled kernels.

A compiler makes one variant of a kernel for each dtype, layout, width and number of maps, for each setting
that picks a branch, and for each tensor that is left out. Those come from the call. The values and the sizes
stay the case's: a real batch is too large for the reference, and full of near ties.
"""

import dataclasses
import functools
import typing
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.cases import CASES, SMALL, Scene
from anchorkit.kernels.types import Maps, Targets
from anchorkit.kernels.verify import ReferenceKernel, tensors_in

_BRANCHING_NUMBERS = "column", "gamma"  # the parameters of a number's type that pick a variant


def form_of(plain: ReferenceKernel, arguments: Sequence[Any]) -> Hashable:
    """Return a value that changes when a call needs other variants. It is cheap enough for every call."""
    return tuple([read(arguments[place]) for place, read in _form_readers(plain)])


def case_like(plain: ReferenceKernel, arguments: Sequence[Any], seed: int = 0) -> tuple[Any, ...]:
    """Return small arguments for the kernel, on the CPU, in the form of these."""
    call = dict(zip(_hints(plain), arguments[plain.gradients :], strict=True))
    make = CASES[plain.reference.__name__]
    scene = _scene_for(call, seed)
    case = make(scene)
    # The scene's labels must be among the call's classes.
    widths = [
        (real[0].shape[3], own[0].shape[3])
        for real, own in zip(call.values(), case, strict=True)
        if _is_maps(real)
    ]
    if missing := max((max(own - real, 0) for real, own in widths), default=0):
        scene = dataclasses.replace(scene, scale=SMALL._replace(classes=max(SMALL.classes - missing, 1)))
        case = make(scene)

    imitated = []
    for (name, real), own in zip(call.items(), case, strict=True):
        if _is_maps(real):
            imitated.append(_maps_like(_parts(real, call.values()), _parts(own, case), scene))
        else:
            is_size = _hints(plain)[name] is int and name not in _BRANCHING_NUMBERS
            imitated.append(own if is_size or tensors_in(real) else real)
    return plain.with_upstream(tuple(imitated), scene)


@functools.cache
def _hints(plain: ReferenceKernel) -> dict[str, Any]:
    return {name: hint for name, hint in typing.get_type_hints(plain.reference).items() if name != "return"}


@functools.cache
def _form_readers(plain: ReferenceKernel) -> list[tuple[int, Callable[[Any], Hashable]]]:
    """Return the places of the arguments that pick variants, each with a function that says how."""
    readers: list[tuple[int, Callable[[Any], Hashable]]] = []
    for place, (name, hint) in enumerate(_hints(plain).items(), plain.gradients):
        if hint == Maps:
            readers.append((place, _form_of_maps))
        elif hint == Tensor | None:
            readers.append((place, lambda tensor: tensor is None))
        elif hint is Targets:
            readers.append((place, lambda targets: targets.bounds is None))
        elif hint in (str, bool) or name in _BRANCHING_NUMBERS:
            readers.append((place, lambda setting: setting))
        elif hasattr(hint, "_fields") and Tensor not in typing.get_type_hints(hint).values():
            readers.append((place, repr))
    return readers


def _form_of_maps(maps: Maps) -> Hashable:
    first = maps[0]
    return len(maps), first.dtype, maps[-1].dtype, first.shape[3], first.stride(3) == 1


def _is_maps(value: Any) -> bool:
    return isinstance(value, list) and isinstance(value[0], Tensor)


def _scene_for(call: dict[str, Any], seed: int) -> Scene:
    """Return a scene with the call's number of levels, and the optional tensors that the call has."""
    values = call.values()
    counts = [value.num_levels for value in values if isinstance(value, GridTables)]
    counts += [len(value) for value in values if _is_maps(value) and len(value) > 1]
    scene = Scene(SMALL, seed=seed, paired=call.get("paired") is not None)
    scene.bounded = any(isinstance(value, Targets) and value.bounds is not None for value in values)
    scene.levels = counts[0] if counts else scene.levels
    return scene


def _parts(maps: Maps, arguments: Iterable[Any]) -> list[Maps]:
    """Split a list that may join several of a head's outputs. Each of those has every anchor once."""
    anchors = next((value.num_anchors for value in arguments if isinstance(value, GridTables)), None)
    parts: list[Maps] = [[]]
    for view in maps:
        if sum(level.shape[1] * level.shape[2] for level in parts[-1]) == anchors:
            parts.append([])
        parts[-1].append(view)
    return parts


def _maps_like(real_parts: list[Maps], own_parts: list[Maps], scene: Scene) -> Maps:
    """Return the case's values in as many maps as the call has, each of its dtype, width and layout."""
    if len(own_parts) != len(real_parts):  # One of the two holds all the outputs in each map.
        own_parts = [[view.roll(part, 1) for view in own_parts[0]] for part in range(len(real_parts))]
    maps = []
    for real_part, own_part in zip(real_parts, own_parts, strict=True):
        levels = own_part if len(real_part) > 1 else [torch.cat(own_part, dim=1)]
        for real, own in zip(real_part, levels, strict=True):
            extra = max(real.shape[3] - own.shape[3], 0)
            values = torch.cat([own, own.mean() + 1.5 * scene.normal(*own.shape[:3], extra)], dim=3)
            values = values[..., : real.shape[3]]
            maps.append(
                _laid_out_like(real, values if real.shape[2] > 1 else values.flatten(1, 2)[:, :, None])
            )
    return maps


def _laid_out_like(real: Tensor, values: Tensor) -> Tensor:
    """Copy `values` into a tensor whose axes lie in the order of `real`'s, with a gap where that has one."""
    strides = [0] * real.ndim
    own_span = real_span = 1
    for axis in sorted(range(real.ndim), key=lambda axis: (real.stride(axis), real.shape[axis])):
        has_gap = real.shape[axis] > 1 and real.stride(axis) > real_span
        strides[axis] = own_span + has_gap
        own_span = strides[axis] * values.shape[axis]
        if real.shape[axis] > 1:
            real_span = real.stride(axis) * real.shape[axis]
    return torch.empty_strided(values.shape, strides, dtype=real.dtype, device="cpu").copy_(values)
