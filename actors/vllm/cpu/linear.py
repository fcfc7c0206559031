"""The matrix product of vLLM's linear layers, on a CPU."""

import torch

_VERY_FEW_ROWS, _FEW_ROWS = range(2, 5), range(2, 129)
_PANEL = 64


def linear(
    layer: torch.nn.Module, rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """`rows @ weight.T + bias`.

    For the few float32 rows of a decode step, MKL would take longer to repack the weights than to multiply.
    It does not repack narrow panels of them, and oneDNN repacks faster.
    """
    if not torch.compiler.is_compiling() and rows.dtype == weight.dtype == torch.float32 and rows.ndim == 2:
        count = rows.shape[0]
        if count in _VERY_FEW_ROWS and bias is None and weight.shape[0] % _PANEL == 0:
            panels = weight.unflatten(0, (-1, _PANEL)).mT
            return torch.bmm(rows.expand(len(panels), -1, -1), panels).transpose(0, 1).flatten(1)
        if count in _FEW_ROWS:
            return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")
    return torch.nn.functional.linear(rows, weight, bias)
