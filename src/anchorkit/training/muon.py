"""Muon's step (Jordan et al., 2024), at the size of AdamW's (Liu et al., 2025): one rate serves both."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

_MOMENTUM = 0.9
_NEWTON_SCHULZ = 3.4445, -4.775, 2.0315
_ITERATIONS = 5
_ADAM_STEP = 0.2  # the usual root mean square of AdamW's update, as a fraction of the learning rate


@torch.no_grad()
def step(
    momenta: Mapping[Tensor, Tensor], learning_rate: float, weight_decay: float, dtype: torch.dtype
) -> None:
    """Update each (outputs, ...) weight, given its momentum, and clear its gradient.

    Args:
        dtype: the type of the matrix products. The iteration is stable in bfloat16.
    """
    by_shape = defaultdict(list)  # Those of one shape are updated together, in fewer kernel launches.
    for weight in momenta:
        by_shape[weight.shape].append(weight)
    for weights in by_shape.values():
        # float16 overflows now and then. Such a step follows the momentum alone.
        gradients = torch.stack([weight.grad for weight in weights]).nan_to_num(0, 0, 0)  # type: ignore[misc]
        own = [momenta[weight] for weight in weights]
        torch._foreach_lerp_(own, gradients.unbind(), 1 - _MOMENTUM)
        directions = orthogonalised(gradients.lerp(torch.stack(own), _MOMENTUM).flatten(2), dtype)
        size = _ADAM_STEP * max(directions.shape[1:]) ** 0.5
        torch._foreach_mul_(weights, 1 - learning_rate * weight_decay)
        torch._foreach_sub_(weights, directions.view(gradients.shape).unbind(), alpha=learning_rate * size)
        for weight in weights:
            weight.grad = None


def orthogonalised(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Return (N, rows, columns) matrices with the same singular vectors, and singular values near 1."""
    a, b, c = _NEWTON_SCHULZ
    matrices = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)).to(dtype)
    for _ in range(_ITERATIONS):
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), matrices, beta=a)
    return matrices.float()
