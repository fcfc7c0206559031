"""The tower's CPU attention kernels are as exact as PyTorch's."""

import pytest
import torch

pytestmark = pytest.mark.engine


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("rows", "size"), [(577, 64), (729, 72), (1024, 64), (257, 16), (300, 80), (1025, 128)]
)
def test_no_less_exact_than_pytorch(dtype, rows, size):
    from vlmtap.actors.engine.cpu_tower import attend

    def by_torch(*tensors):
        return torch.nn.functional.scaled_dot_product_attention(*(t.transpose(1, 2) for t in tensors))

    qkv = (2 * torch.randn(2, rows, 3, 3, size, generator=torch.Generator().manual_seed(0))).to(dtype)
    exact = by_torch(*qkv.double().unbind(2))
    error = (attend(*qkv.unbind(2)).transpose(1, 2) - exact).norm()
    assert error <= 1.5 * (by_torch(*qkv.unbind(2)) - exact).norm()
