"""The CPU's attention kernels, against the plainest form of each."""

from types import SimpleNamespace

import pytest
import torch

pytestmark = pytest.mark.engine

HEADS, KV_HEADS, SIZE, BLOCK = 4, 2, 8, 4
# Each request's length and its new tokens: three that decode, a whole prompt, a later chunk, and padding.
STEP = [(9, 1), (3, 1), (14, 1), (7, 7), (13, 6), (0, 0)]
IMAGES = {3: [(1, 5)], 4: [(8, 11)]}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shared_from", [None, "another layer"])
@pytest.mark.parametrize("gathered_bytes", [0, 1 << 20])
@pytest.mark.parametrize("two_way", [False, True])
@pytest.mark.parametrize("soft_cap", [None, 1.5])
@pytest.mark.parametrize("window", [None, 5])
def test_a_step_of_unlike_requests_over_a_paged_cache(
    window, soft_cap, two_way, gathered_bytes, shared_from, dtype, monkeypatch
):
    from vlmtap.actors.vllm.cpu.attention import TorchAttention, TorchAttentionBuilder

    monkeypatch.setattr("vlmtap.actors.vllm.cpu.attention._GATHERED_BYTES", gathered_bytes)
    torch.manual_seed(0)
    attention = TorchAttention(HEADS, SIZE, 0.3, KV_HEADS, None, window, "auto", soft_cap)
    cache = torch.zeros(26, BLOCK, KV_HEADS, 2 * SIZE, dtype=dtype).transpose(1, 2)
    cache[25] = torch.nan
    table = (1 + torch.randperm(24)).view(len(STEP), 4)
    queries, expected, given = [], [], []
    for request, (length, new) in enumerate(STEP[:-1]):
        table[request, -(-length // BLOCK) :] = 25  # What an earlier request left in the table.
        keys, values = torch.randn(2, length, KV_HEADS, SIZE).to(dtype).float()
        slots = table[request].repeat_interleave(BLOCK)[:length] * BLOCK + torch.arange(length) % BLOCK
        attention.do_kv_cache_update(None, keys, values, cache, slots)
        given.append(torch.stack([keys, values])[:, -new:] * (0 if shared_from else 1))
        if window:  # vLLM has given the blocks behind the window to another request.
            table[request, : max(length - new - window + 1, 0) // BLOCK] = 25
        for position in range(length - new, length):
            ends = [last for first, last in IMAGES.get(request, ()) if two_way and first <= position <= last]
            seen = slice(max(position + 1 - (window or length), 0), max([position, *ends]) + 1)
            queries.append(torch.randn(HEADS, SIZE).to(dtype).float())
            scores = 0.3 * torch.einsum("hd,khd->hk", queries[-1], keys[seen].repeat_interleave(2, 1))
            weights = (soft_cap * (scores / soft_cap).tanh() if soft_cap else scores).softmax(1)
            expected.append(torch.einsum("hk,khd->hd", weights, values[seen].repeat_interleave(2, 1)))
    lengths, new = torch.tensor(STEP).T
    step = SimpleNamespace(
        causal=True,
        query_start_loc=torch.cat([torch.zeros(1, dtype=torch.long), new.cumsum(0)]),
        seq_lens=lengths,
        block_table_tensor=table,
        mm_req_doc_ranges=IMAGES,
    )
    layer = SimpleNamespace(impl=attention, use_mm_prefix=two_way, mm_prefix_clamp_sliding_window=True)
    layer.kv_sharing_target_layer_name = shared_from
    config = SimpleNamespace(compilation_config=SimpleNamespace(static_forward_context={"0": layer}))
    groups = TorchAttentionBuilder(SimpleNamespace(block_size=BLOCK), ["0"], config, "cpu").build(0, step)
    output = torch.empty(len(queries), HEADS, SIZE, dtype=dtype)
    attention.forward(
        layer, torch.stack(queries).to(dtype), *torch.cat(given, 1).to(dtype), cache, groups, output
    )
    assert [len(group.lengths) for group in groups] == [3, 1, 1]
    rounding = {} if dtype == torch.float32 else dict.fromkeys(("atol", "rtol"), torch.finfo(dtype).eps)
    torch.testing.assert_close(output.float(), torch.stack(expected), **rounding)


def test_the_gated_delta_rule_in_chunks_equals_token_by_token():
    from vlmtap.actors.vllm.cpu.linear_attention import gated_delta_rule

    torch.manual_seed(0)
    queries, keys, values = torch.nn.functional.normalize(torch.randn(3, 1, 150, SIZE), dim=-1)
    rates, log_decays, start = torch.rand(1, 150), -0.1 * torch.rand(1, 150), torch.randn(1, SIZE, SIZE)
    log_decays[0, 70] = -200
    memory, expected = start[0], []
    for query, key, value, rate, log_decay in zip(
        *(x[0] for x in (queries, keys, values, rates, log_decays)), strict=True
    ):
        memory = memory * log_decay.exp()
        memory = memory + rate * torch.outer(key, value - key @ memory)
        expected.append(query @ memory)
    result = gated_delta_rule(queries, keys, values, rates, log_decays, start)
    torch.testing.assert_close(result, (torch.stack(expected)[None], memory[None]), atol=1e-4, rtol=0)
