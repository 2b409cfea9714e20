"""Batch norm in inference as ONNX operators, for older PyTorch exporters."""

# mypy: ignore-errors

from typing import Any

from onnxscript import opset18 as op


def batch_norm(
    input: Any, weight: Any, bias: Any, running_mean: Any, running_var: Any, momentum: float, eps: float
) -> Any:
    """The exporter matches these parameters' names with the operator's."""
    scale = op.Div(weight, op.Sqrt(op.Add(running_var, eps)))
    shift = op.Sub(bias, op.Mul(running_mean, scale))
    output = op.Add(op.Mul(input, op.Unsqueeze(scale, [1, 2])), op.Unsqueeze(shift, [1, 2]))
    return output, op.Identity(running_mean), op.Identity(running_var)
