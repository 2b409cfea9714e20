"""Registers operators with PyTorch, so that its compiler and its modes see each as one call."""

import typing
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anchorkit.kernels.verify import ReferenceKernel

Execute = Callable[[str, ReferenceKernel, Sequence[Any]], Any]  # takes the backend's name first

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    list[Tensor]: "Tensor[]",
    int: "SymInt",
    float: "float",
    list[float]: "float[]",
    bool: "bool",
    str: "str",
}
# Inductor must pass the strides that it traced. An older PyTorch can only promise their order.
_KEEP_STRIDES = getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)

LIBRARY = torch.library.Library("anchorkit", "DEF")


def is_watched() -> bool:
    """Tell whether PyTorch traces or transforms this call, and so needs a registered operator."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )


class Registered:
    """`anchorkit::NAME`. Its schema has the backend first, and spells out each NamedTuple's fields."""

    def __init__(self, plain: ReferenceKernel, fake: Callable[..., Any], execute: Execute) -> None:
        self.plain = plain
        parameters = typing.get_type_hints(plain.reference)
        returns = parameters.pop("return")
        if plain.gradients:
            parameters = {f"gradient_{index}": Tensor for index in range(plain.gradients)} | parameters
            returns = list[Tensor]
        self._records: list[Any] = [
            hint if hasattr(hint, "_fields") else None for hint in parameters.values()
        ]
        self._is_record = tuple(record is not None for record in self._records)

        def run(chosen: str, *flat: Any) -> Any:
            return execute(chosen, plain, self.regroup(flat))

        def run_fake(_: str, *flat: Any) -> Any:
            return fake(*self.regroup(flat))

        LIBRARY.define(
            _schema(plain.name, parameters, returns), tags=(torch.Tag.pt2_compliant_tag, _KEEP_STRIDES)
        )
        LIBRARY.impl(plain.name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"anchorkit::{plain.name}", run_fake, lib=LIBRARY)
        self.overload = getattr(torch.ops.anchorkit, plain.name).default

    def call(self, chosen: str, arguments: Sequence[Any]) -> Any:
        """Call the operator through PyTorch's dispatcher."""
        flat: list[Any] = []
        for argument, is_record in zip(arguments, self._is_record, strict=True):
            if is_record:
                flat.extend(argument)
            else:
                flat.append(argument)
        return self.overload(chosen, *flat)

    def regroup(self, flat: Sequence[Any]) -> list[Any]:
        """Gather the schema's flat arguments into the NamedTuples that the functions take."""
        arguments = []
        start = 0
        for record in self._records:
            stop = start + (len(record._fields) if record else 1)
            arguments.append(record(*flat[start:stop]) if record else flat[start])
            start = stop
        return arguments


def _schema(name: str, parameters: dict[str, Any], returns: Any) -> str:
    fields = ["str backend"]
    for parameter, hint in parameters.items():
        if hasattr(hint, "_fields"):
            members = typing.get_type_hints(hint).items()
            fields += [f"{_SCHEMA_TYPES[kind]} {parameter}_{member}" for member, kind in members]
        else:
            fields.append(f"{_SCHEMA_TYPES[hint]} {parameter}")
    outputs = typing.get_args(returns) if typing.get_origin(returns) is tuple else (returns,)
    return f"{name}({', '.join(fields)}) -> ({', '.join(_SCHEMA_TYPES[output] for output in outputs)})"
