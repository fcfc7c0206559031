"""The CPU's linear layers, norms, rotary embedding and activations, against vLLM's and PyTorch's own."""

import pytest
import torch

pytestmark = [
    pytest.mark.engine,
    pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16]),
]


def assert_same(function, reference, *args):
    """Also checks that the arguments stay as they were."""
    wide = [one.double() if torch.is_tensor(one) and one.is_floating_point() else one for one in args]
    dtype = next(one.dtype for one in args if torch.is_tensor(one) and one.is_floating_point())
    results, expected = (
        one if isinstance(one, tuple) else (one,) for one in (function(*args), reference(*wide))
    )
    for result, wanted in zip(results, expected, strict=True):
        rounding = 4 * torch.finfo(dtype).eps
        assert result.dtype == dtype
        torch.testing.assert_close(result.double(), wanted, atol=rounding, rtol=rounding)
    assert all(
        torch.equal(one.to(same.dtype), same)
        for one, same in zip(args, wide, strict=True)
        if torch.is_tensor(one)
    )


@pytest.mark.parametrize("variance_size", [None, 5])
@pytest.mark.parametrize("weight_dtype", [None, torch.float32, "the rows'"])
def test_norms(dtype, weight_dtype, variance_size):
    from vllm import ir

    from vlmtap.actors.vllm.cpu import layers

    torch.manual_seed(0)
    rows, residual = torch.randn(2, 7, 3, 48).to(dtype)[..., :24]
    weight = weight_dtype and torch.randn(24).to(torch.float32 if weight_dtype is torch.float32 else dtype)
    for op, given in ((ir.ops.rms_norm, [rows]), (ir.ops.fused_add_rms_norm, [rows, residual])):
        assert_same(
            op.impls[layers.PROVIDER].impl_fn, op.impls["native"].impl_fn, *given, weight, 0.3, variance_size
        )


@pytest.mark.parametrize(("is_neox", "rotated"), [(True, 8), (True, 4), (False, 8)])
def test_rotary_embedding(dtype, is_neox, rotated):
    from vllm import ir

    from vlmtap.actors.vllm.cpu import layers

    torch.manual_seed(0)
    query, key, _ = torch.randn(7, 64).to(dtype).split([32, 16, 16], dim=-1)
    angles, op = 6 * torch.rand(20, rotated // 2), ir.ops.rotary_embedding
    args = (
        torch.randperm(20)[:7],
        query,
        key,
        8,
        torch.cat([angles.cos(), angles.sin()], -1).to(dtype),
        is_neox,
    )
    with op.set_priority([layers.PROVIDER, "native"]):
        chosen = op.dispatch(*args)
    assert (chosen.provider == layers.PROVIDER) == (is_neox and rotated == 8)
    assert_same(chosen.impl_fn, op.impls["native"].impl_fn, *args)


@pytest.mark.parametrize("shape", [(0, 16), (1, 16), (300, 16), (2, 5, 16)])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("is_head", [False, True])
def test_linear_layers(dtype, is_head, has_bias, shape):
    from vllm.model_executor.layers.linear import LinearBase

    from vlmtap.actors.vllm.cpu import linear

    torch.manual_seed(0)
    layer = object.__new__(torch.nn.Module if is_head else LinearBase)
    torch.nn.Module.__init__(layer)
    weight, bias = (torch.randn(24, 16) / 4).to(dtype), torch.randn(24).to(dtype) if has_bias else None
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    rows = torch.randn(*shape[:-1], 32).to(dtype)[..., :16]
    for _ in range(2):
        assert_same(
            lambda rows, _, bias: linear.packing_linear(layer, rows, layer.weight, bias),
            torch.nn.functional.linear,
            *(rows, weight, bias),
        )
    assert layer.weight.is_mkldnn == (linear._DTYPES[dtype] and not is_head)


def test_activations(dtype, monkeypatch):
    from vlmtap.actors.vllm.cpu import layers

    monkeypatch.setattr(layers, "_CACHED_VALUES", 7)
    torch.manual_seed(0)
    rows, functional = (3 * torch.randn(10, 3, 5)).to(dtype).permute(1, 2, 0), torch.nn.functional
    rows[0, 0, :4] = torch.tensor([-30, 30, *(sign * torch.finfo(dtype).max ** 0.4 for sign in (-1, 1))])
    assert_same(layers.tanh_gelu, lambda x: functional.gelu(x, approximate="tanh"), rows)
    assert_same(layers.quick_gelu, lambda x: x * (1.702 * x).sigmoid(), rows)
    assert_same(layers.silu_and_mul, lambda x: functional.silu(x[..., :5]) * x[..., 5:], rows)
