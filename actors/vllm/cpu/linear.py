"""The matrix product of vLLM's linear layers, on a CPU, by whichever library suits its shape.

PyTorch gives float32 to MKL, which is slow on few rows, and does not use AVX-512 on AMD's cores.
"""

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearBase

_VERY_FEW_ROWS, _FEW_ROWS, _USUAL_ROWS = range(2, 5), range(2, 129), 256
_PANEL = 64
_ONEDNN_WINS = {
    torch.float32: torch.backends.cpu.get_cpu_capability() == "AVX512",
    torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported(),
    torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported(),
}
"""Whether oneDNN is the choice for any number of rows. With AVX2, MKL is a tenth faster on many."""


def linear(layer: torch.nn.Module, rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows @ weight.T + bias`."""
    if torch.compiler.is_compiling() or not _suits_onednn(rows, weight):
        return torch.nn.functional.linear(rows, weight, bias)
    if _ONEDNN_WINS.get(weight.dtype):
        return _onednn(rows, weight, bias)
    if weight.dtype == torch.float32 and rows.ndim == 2:
        # MKL would take longer to repack the weights than to multiply. It does not repack narrow panels.
        if len(rows) in _VERY_FEW_ROWS and bias is None and len(weight) % _PANEL == 0:
            panels = weight.unflatten(0, (-1, _PANEL)).mT
            return torch.bmm(rows.expand(len(panels), -1, -1), panels).transpose(0, 1).flatten(1)
        if len(rows) in _FEW_ROWS:
            return _onednn(rows, weight, bias)
    return torch.nn.functional.linear(rows, weight, bias)


def packing_linear(
    layer: torch.nn.Module, rows: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    """`linear` for an eager engine. It leaves the weight in oneDNN's layout, which saves a copy a call.

    Nothing else can read that layout, so only weights that come here are packed, and never the output head's.
    """
    packable = not weight.is_mkldnn and _ONEDNN_WINS.get(weight.dtype) and isinstance(layer, LinearBase)
    if packable and _suits_onednn(rows, weight):
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
        layer.weight = weight = torch.nn.Parameter(packed, requires_grad=False)
    return linear(layer, rows, weight, bias)


def _onednn(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")


def _suits_onednn(rows: Tensor, weight: Tensor) -> bool:
    # On a slice of a weight's columns, oneDNN falls back to a kernel that is 200 times as slow.
    return (weight.is_mkldnn or weight.is_contiguous()) and rows.dtype == weight.dtype
