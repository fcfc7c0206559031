"""The matrix product of vLLM's linear layers, on a CPU."""

import torch

_FEW_ROWS = range(2, 129)


def linear(
    layer: torch.nn.Module, rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """`rows @ weight.T + bias`. For the few float32 rows of a decode step, oneDNN is twice as fast as MKL."""
    eager_float32 = not torch.compiler.is_compiling() and rows.dtype == weight.dtype == torch.float32
    if eager_float32 and rows.ndim == 2 and len(rows) in _FEW_ROWS:
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return torch.nn.functional.linear(rows, weight, bias)
