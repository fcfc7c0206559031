"""Decoders whose blocks are norm, attention, norm and gated MLP, under Llama's module names."""

from functools import partial
from typing import Any, ClassVar

import torch
from torch.nn.functional import silu

from vlmtap.actors.families.table import DecoderTable, Site, Terms, first


class Llama(DecoderTable):
    model_types: ClassVar[tuple[str, ...]] = (
        *("llama", "mistral", "qwen2", "qwen3"),
        *("qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text"),
    )
    rowwise_mlp = True
    norms: ClassVar[tuple[str, ...]] = ("input_layernorm", "post_attention_layernorm")

    @staticmethod
    def activate(gate: torch.Tensor) -> torch.Tensor:
        return silu(gate)  # vLLM loads these decoders only with SiLU.

    def mlp_width(self, index: int) -> int:
        return self.config.intermediate_size

    def block(self, index: int) -> dict[str, Site]:
        width, inner = self.config.hidden_size, self.mlp_width(index)
        queries, (kv_heads, head_size) = self.config.num_attention_heads, self.key_shape(index)
        gate_up, activate = partial(Site, "mlp.gate_up_proj", inner, units=inner), self.activate
        by_head = partial(Site, head_size=head_size)

        def heads(count: int, place: int, path: str) -> Site:
            return by_head("self_attn.qkv_proj", count * head_size, fused=place, units=count, paths=(path,))

        def activated_gate(both: Any) -> Terms:
            return [activate(first(both)[0].chunk(2, dim=-1)[0])]

        return {
            "attn": Site("self_attn", width, paths=("self_attn", "self_attn.o_proj"), editable=True),
            "mid": Site("post_attention_layernorm", width, list, reads_input=True, editable=True),
            "mlp": Site("mlp", width, paths=("mlp", "mlp.down_proj"), editable=True),
            **{norm: Site(norm, width, paths=(norm,), listed=False) for norm in self.norms},
            "mlp_act": Site(
                "mlp.down_proj",
                inner,
                reads_input=True,
                units=inner,
                engine_paths=("mlp.act_fn",),
                editable=True,
            ),
            "gate": gate_up(fused=0, paths=("mlp.gate_proj",), listed=False),
            "up": gate_up(fused=1, paths=("mlp.up_proj",), listed=False),
            # Recomputed, because vLLM fuses the activation with the product.
            "gate_act": gate_up(activated_gate, paths=("mlp.act_fn",), listed=False),
            "q": heads(queries, 0, "self_attn.q_proj"),
            "k": heads(kv_heads, 1, "self_attn.k_proj"),
            "v": heads(kv_heads, 2, "self_attn.v_proj"),
            "z": by_head(
                "self_attn.o_proj", queries * head_size, reads_input=True, units=queries, editable=True
            ),
            "attention": Site(
                "self_attn.attn", queries * head_size, _queries, True, units=queries, attends=True
            ),
        }


def _queries(queries_keys_values: Terms) -> Terms:
    return queries_keys_values[:1]
