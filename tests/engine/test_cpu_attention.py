"""The CPU attention kernels are as exact as PyTorch's."""

import pytest
import torch

pytestmark = pytest.mark.engine


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("rows", "size"), [(577, 64), (729, 72), (1024, 64), (257, 16), (300, 80), (1025, 128)]
)
def test_no_less_exact_than_pytorch(dtype, rows, size, monkeypatch):
    from vlmtap.actors.vllm_glue.cpu import tower

    # Without AVX-512, the product leaves this to PyTorch. The paged kernel's AVX2 build is tested instead.
    margin = 1.5 if tower._INSTRUCTIONS["avx512_f"] or dtype == torch.float32 else 4
    monkeypatch.setattr(tower, "_INSTRUCTIONS", {**tower._INSTRUCTIONS, "avx512_f": True})
    monkeypatch.setattr(tower, "_torch_attention", None)

    def by_torch(*tensors):
        return torch.nn.functional.scaled_dot_product_attention(*(t.transpose(1, 2) for t in tensors))

    qkv = (2 * torch.randn(2, rows, 3, 3, size, generator=torch.Generator().manual_seed(0))).to(dtype)
    exact = by_torch(*qkv.double().unbind(2))
    error = (tower.attend(*qkv.unbind(2)).transpose(1, 2) - exact).norm()
    assert error <= margin * (by_torch(*qkv.unbind(2)) - exact).norm()


@pytest.mark.parametrize(("rows", "length"), [(200, 200), (64, 64), (130, 301), (1, 77), (5, 5)])
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(4, 4, 128), (9, 3, 64), (2, 1, 32)])
def test_decoder_attention_reads_what_vllm_cached(rows, length, heads, kv_heads, size):
    from vllm import _custom_ops as ops

    from vlmtap.actors.vllm_glue.cpu.prefill import attend

    torch.manual_seed(0)
    q, (k, v) = torch.randn(length, heads, size), torch.randn(2, length, kv_heads, size)
    cache, table = torch.full((20, kv_heads, 32, 2 * size), torch.nan), torch.randperm(20).int()
    slots = (32 * table[:, None] + torch.arange(32)).flatten()[:length]
    ops.cpu_attn_reshape_and_cache(k, v, *cache.view(20, kv_heads, 64, size).chunk(2, 2), slots, "vec")
    exact = torch.nn.functional.scaled_dot_product_attention(
        *(tensor.double().transpose(0, 1) for tensor in (q, k, v)), is_causal=True, scale=0.1, enable_gqa=True
    ).transpose(0, 1)
    assert (attend(q[-rows:], cache, table, length, 0.1) - exact[-rows:]).abs().max() < 1e-5
