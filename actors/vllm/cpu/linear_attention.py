"""Qwen3.5's linear attention, the gated delta rule, in plain PyTorch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import conv1d, silu, softplus
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import (
    QwenGatedDeltaNetAttention,
    QwenGDNAttentionBackend,
)
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backend import AttentionMetadataBuilder

_CHUNK_TOKENS = 64


class RequestState(NamedTuple):
    rows: slice
    """Where the request's tokens are in the batch."""
    source: int | None
    """The cache block that holds its state before these tokens, unless they are its first."""
    destination: int


class StateBuilder(AttentionMetadataBuilder):
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        step = common_attn_metadata

        def block_after(request: int, tokens: int) -> int:
            """With a prefix cache, a state moves on to the block of its last token, and the old one stays."""
            moves = self.vllm_config.cache_config.enable_prefix_caching
            return int(
                step.block_table_tensor[request, (tokens - 1) // self.kv_cache_spec.block_size * moves]
            )

        starts, states = step.query_start_loc.tolist(), []
        for request, length in enumerate(step.seq_lens.tolist()):
            rows = slice(starts[request], starts[request + 1])
            if (computed := length - (rows.stop - rows.start)) < length:
                source = block_after(request, computed) if computed else None
                states.append(RequestState(rows, source, block_after(request, length)))
        return states


class StateBackend(QwenGDNAttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[StateBuilder]:
        return StateBuilder


class TorchGatedDeltaNet(QwenGatedDeltaNetAttention):
    def get_attn_backend(self) -> type[StateBackend]:
        return StateBackend

    def forward(self, hidden_states: Tensor) -> Tensor:
        projected, gates = self.in_proj_qkvz(hidden_states)[0], self.in_proj_ba(hidden_states)[0]
        if self.gqa_interleaved_layout:
            *parts, output_gate, write, decay = self.fix_query_key_value_ordering(projected, gates)
            mixed = torch.cat([part.flatten(1) for part in parts], dim=1)
        else:
            widths = [2 * self.key_dim + self.value_dim, self.value_dim]
            mixed, output_gate = projected.split([width // self.tp_size for width in widths], dim=1)
            write, decay = self.split_ba(gates)
        output_gate = output_gate.reshape(output_gate.shape[0], -1, self.head_v_dim)
        output = torch.zeros_like(output_gate, memory_format=torch.contiguous_format)
        _attend_all(mixed, write, decay, output, self.prefix)
        return self._output_projection(output, output_gate)

    def attend(self, mixed: Tensor, write: Tensor, decay: Tensor, state: RequestState) -> Tensor:
        """`[tokens, value heads, head size]` for one request. Also stores its new state."""
        windows, memories = self.kv_cache[:2]
        windows = windows if is_conv_state_dim_first() else windows.mT
        window, memory = (
            torch.zeros_like(cache[0]) if state.source is None else cache[state.source]
            for cache in (windows, memories)
        )
        inputs = torch.cat([window.to(mixed.dtype), mixed.T], dim=1)
        convolved = silu(conv1d(inputs.float(), self.conv1d.weight.float(), groups=len(inputs))).to(
            mixed.dtype
        )
        key_width, heads = self.key_dim // self.tp_size, len(memory)
        queries, keys, values = convolved.float().T.tensor_split([key_width, 2 * key_width], dim=1)

        def unit_heads(rows: Tensor) -> Tensor:
            rows = rows.unflatten(1, (-1, self.head_k_dim))
            rows = rows * (rows.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
            return rows.repeat_interleave(heads // rows.shape[1], dim=1).transpose(0, 1)

        output, memory = gated_delta_rule(
            unit_heads(queries) * self.head_k_dim**-0.5,
            unit_heads(keys),
            values.unflatten(1, (heads, -1)).transpose(0, 1),
            write.float().sigmoid().T,
            (-self.A_log.float().exp() * softplus(decay.float() + self.dt_bias)).T,
            memory.float().mT,
        )
        windows[state.destination], memories[state.destination] = inputs[:, -window.shape[1] :], memory.mT
        return output.transpose(0, 1)


# As an operator, it stays out of a compiled graph, which could not follow its loop over requests.
@torch.library.custom_op("vlmtap::gated_delta_net", mutates_args=("output",))
def _attend_all(mixed: Tensor, write: Tensor, decay: Tensor, output: Tensor, layer_name: str) -> None:
    step = get_forward_context()
    for state in (step.attn_metadata or {}).get(layer_name, ()):
        rows, layer = state.rows, step.no_compile_layers[layer_name]
        output[rows] = layer.attend(mixed[rows], write[rows], decay[rows], state)


def gated_delta_rule(
    queries: Tensor, keys: Tensor, values: Tensor, rates: Tensor, log_decays: Tensor, memory: Tensor
) -> tuple[Tensor, Tensor]:
    """The outputs, and the memory after the last token.

    Each token decays the memory `[heads, key size, value size]`, moves what its key recalls towards its
    value at its rate, and then reads with its query. Inputs are `[heads, tokens, size]` or `[heads, tokens]`.
    The corrections of a chunk of tokens depend on each other linearly, so they are solved for at once.
    """
    outputs = []
    chunks = (tensor.split(_CHUNK_TOKENS, dim=1) for tensor in (queries, keys, values, rates, log_decays))
    for query, key, value, rate, log_decay in zip(*chunks, strict=True):
        since_start, rate = log_decay.cumsum(1)[..., None], rate[..., None]
        between = (since_start - since_start.mT).tril().exp().tril()
        errors = rate * (value - since_start.exp() * (key @ memory))
        overlaps = (rate * between * (key @ key.mT)).tril(-1)
        corrections = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
        outputs.append(since_start.exp() * (query @ memory) + (between * (query @ key.mT)) @ corrections)
        until_end = (since_start[:, -1:] - since_start).exp()
        memory = since_start[:, -1:].exp() * memory + (until_end * key).mT @ corrections
    return torch.cat(outputs, dim=1), memory
