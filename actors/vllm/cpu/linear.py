"""The matrix product of vLLM's linear layers, on a CPU.

It uses oneDNN, because MKL, PyTorch's pick for float32, is slow on few rows and on AMD's AVX-512 cores.
"""

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearBase

_USUAL_ROWS = 256
_DTYPES = {
    torch.float32: True,
    torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported(),
    torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported(),
}
"""Whether oneDNN multiplies each on this processor."""


def linear(layer: torch.nn.Module, rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows @ weight.T + bias`."""
    if torch.compiler.is_compiling() or not _suits_onednn(rows, weight):
        return torch.nn.functional.linear(rows, weight, bias)
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")


def packing_linear(
    layer: torch.nn.Module, rows: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    """`linear` for an eager engine. It leaves the weight in oneDNN's layout, which saves a copy a call.

    Nothing else can read that layout, so only weights that come here are packed, and never the output head's.
    """
    if not weight.is_mkldnn and isinstance(layer, LinearBase) and _suits_onednn(rows, weight):
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
        layer.weight = weight = torch.nn.Parameter(packed, requires_grad=False)
    return linear(layer, rows, weight, bias)


def _suits_onednn(rows: Tensor, weight: Tensor) -> bool:
    # On a slice of a weight's columns, oneDNN falls back to a kernel that is 200 times as slow.
    dense = weight.is_mkldnn or weight.is_contiguous()
    return dense and rows.dtype == weight.dtype and _DTYPES.get(weight.dtype, False)
