"""Runs a vision tower faster on a CPU, at the same precision.

vLLM's towers call PyTorch's attention, which with AVX-512 is several times slower than the kernels that vLLM
keeps for its decoders. All of them hold their scores in float32.
"""

import torch
from torch.nn.functional import pad
from vllm import _custom_ops as ops
from vllm.multimodal import utils as multimodal
from vllm.platforms import current_platform
from vllm.v1.attention.ops import vit_attn_wrappers

_INSTRUCTIONS = torch.cpu.get_capabilities()
_BLOCK = 128
_HEAD_STEP, _WIDEST_HEAD = 32, 256
_FEWEST_ROWS = 256  # Below this, laying out the keys costs more than the kernel saves.

current_platform.import_kernels()
_torch_attention = vit_attn_wrappers.apply_sdpa


def install() -> None:
    vit_attn_wrappers.apply_sdpa = attend
    # One image has rows enough to fill the cores, and its activations stay in their cache.
    multimodal._can_batch_mm_items = lambda first, second: False


def attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float | None = None, enable_gqa: bool = False
) -> torch.Tensor:
    """Unmasked attention over `[tiles, rows, heads, head size]`."""
    _, rows, _, size = q.shape
    fits = rows >= _FEWEST_ROWS and size <= _WIDEST_HEAD and q.shape == k.shape == v.shape
    # vLLM's AVX2 build is slower than PyTorch, and less exact in bfloat16.
    if not (fits and _INSTRUCTIONS.get("avx512_f")):
        return _torch_attention(q, k, v, scale, enable_gqa)
    if extra := -size % _HEAD_STEP:  # Zero columns change no score.
        q, k, v = (pad(tensor, (0, extra)) for tensor in (q, k, v))
    native_bfloat16 = q.dtype == torch.bfloat16 and _INSTRUCTIONS.get("avx512_bf16")
    kernel = _cross_attention if native_bfloat16 else _paged_attention
    output = torch.empty(q.shape, dtype=q.dtype)
    for query, key, value, result in zip(q, k, v, output, strict=True):
        kernel(query, key, value, result, scale or size**-0.5)
    return output[..., :size]


def _cross_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, output: torch.Tensor, scale: float
) -> None:
    rows = torch.tensor([len(q)])
    torch.ops._C.extend_attention_cpu(
        q_extend=q,
        k_extend=None,
        v_extend=None,
        o_extend=output,
        k_buffer=k,
        v_buffer=v,
        req_to_token=torch.arange(len(q), dtype=torch.int32)[None],
        req_pool_indices=torch.tensor([0]),
        seq_lens=rows,
        extend_seq_lens=rows.int(),
        extend_start_loc=torch.zeros(1, dtype=torch.int32),
        max_len_extend=len(q),
        sm_scale=scale,
        logit_cap=0.0,
        is_cross_attn=True,
        sliding_window_size=0,
        encoder_lens=rows,
        sinks=None,
    )


def _paged_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, output: torch.Tensor, scale: float
) -> None:
    rows, heads, size = q.shape
    blocks = torch.arange(-(-rows // _BLOCK), dtype=torch.int32)
    keys, values = torch.zeros(2, len(blocks), heads, _BLOCK, size, dtype=q.dtype)
    ops.cpu_attn_reshape_and_cache(k, v, keys, values, torch.arange(rows), "vec")
    starts = torch.tensor([0, rows], dtype=torch.int32)
    batch = {"query_start_loc": starts, "seq_lens": starts[1:], "causal": False}
    schedule = ops.cpu_attn_get_scheduler_metadata(
        1,
        heads,
        heads,
        size,
        dtype=q.dtype,
        sliding_window_size=-1,
        isa="vec",
        enable_kv_split=False,
        **batch,
    )
    ops.cpu_attention_with_kv_cache(
        q,
        keys,
        values,
        output,
        scale=scale,
        alibi_slopes=None,
        sliding_window=-1,
        block_table=blocks[None],
        softcap=0.0,
        scheduler_metadata=schedule,
        s_aux=None,
        **batch,
    )
