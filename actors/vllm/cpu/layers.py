"""Norms, rotary embeddings and activations for an eager engine on a CPU.

vLLM's own definitions are written for a compiler to fuse. Run eagerly, they pass over memory twice as often.
"""

import math

import torch
from torch import Tensor
from vllm import ir
from vllm.model_executor.layers.activation import QuickGELU, SiluAndMul

PROVIDER = "vlmtap_cpu"
OPS = ("rms_norm", "fused_add_rms_norm", "rotary_embedding")
"""The operations of vLLM's IR that `PROVIDER` implements."""

_CACHED_VALUES = 1 << 17
"""So many values and their results fit in one core's L2 cache."""
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


@ir.ops.rms_norm.register_impl(PROVIDER)
def rms_norm(x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None) -> Tensor:
    return _normalised(x, weight, epsilon, variance_size)


@ir.ops.fused_add_rms_norm.register_impl(PROVIDER)
def fused_add_rms_norm(
    x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> tuple[Tensor, Tensor]:
    summed = (x + x_residual).to(x.dtype)  # Rounded before the norm, as in transformers.
    return _normalised(summed, weight, epsilon, variance_size), summed


def _normalised(x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None) -> Tensor:
    rows = x.float()
    measured = rows if variance_size is None else rows[..., :variance_size]
    lengths = torch.linalg.vector_norm(measured, dim=-1, keepdim=True)
    scales = lengths.square_().div_(measured.shape[-1]).add_(epsilon).rsqrt_()
    rows = rows * scales if rows is x else rows.mul_(scales)
    return (rows if weight is None else rows.to(weight.dtype).mul_(weight)).to(x.dtype)


def _rotates_whole_halves(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> bool:
    return is_neox and cos_sin_cache.shape[-1] == head_size and positions.shape == query.shape[:1]


@ir.ops.rotary_embedding.register_impl(PROVIDER, supports_args=_rotates_whole_halves)
def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> tuple[Tensor, Tensor]:
    cos, sin = cos_sin_cache.index_select(0, positions).to(query.dtype)[:, None].chunk(2, dim=-1)
    cos = cos.repeat(1, 1, 2)

    def rotated(rows: Tensor) -> Tensor:
        heads = rows.view(len(rows), -1, head_size)
        result = heads * cos
        (first, second), (new_first, new_second) = heads.chunk(2, dim=-1), result.chunk(2, dim=-1)
        new_first.addcmul_(second, sin, value=-1)
        new_second.addcmul_(first, sin)
        return result.reshape(rows.shape)

    return rotated(query), rotated(key)


def silu_and_mul(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate).mul_(up)


def quick_gelu(x: Tensor) -> Tensor:
    return (1.702 * x).sigmoid_().mul_(x)


def tanh_gelu(x: Tensor) -> Tensor:
    """GELU's tanh form, written with a sigmoid, which PyTorch computes faster than its own kernel's tanh."""
    result, linear = x.new_empty(x.shape), x.new_tensor(_GELU_LINEAR, dtype=torch.float32)
    size = _CACHED_VALUES * torch.get_num_threads()
    for part, out in zip(x.flatten().split(size), result.flatten().split(size), strict=True):
        # In a narrower dtype, each step would round.
        exact, work = part.float(), out if out.dtype == torch.float32 else None
        work = torch.addcmul(linear, exact, exact, value=_GELU_CUBIC, out=work)
        out.copy_(work.mul_(exact).sigmoid_().mul_(exact))
    return result


def replace_activations(model: torch.nn.Module) -> None:
    for module in model.modules():
        if type(module) is SiluAndMul:
            module.forward = silu_and_mul
        elif type(module) is QuickGELU:
            module.forward = quick_gelu
        elif type(module) is torch.nn.GELU and module.approximate == "tanh":
            module.forward = tanh_gelu  # type: ignore[method-assign, assignment]
