"""Qwen3.5, dense or with experts: Qwen3-VL's tower, and linear attention in most blocks."""

from dataclasses import replace
from typing import ClassVar

from vlmtap.actors.families.llama import Llama
from vlmtap.actors.families.qwen_moe import routed
from vlmtap.actors.families.qwen_vl import Qwen3VL
from vlmtap.actors.families.table import Site
from vlmtap.types.settings import DType


class Qwen35Decoder(Llama):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5_text",)

    def dtypes(self, gpu: bool) -> tuple[DType, ...]:
        """vLLM's GPU kernels for linear attention take only 16 bits."""
        return ("bfloat16", "float16") if gpu else super().dtypes(gpu)

    def block(self, index: int) -> dict[str, Site]:
        sites = super().block(index)
        if self.config.layer_types[index] == "full_attention":
            gated = replace(sites["q"], width=2 * sites["q"].width, head_size=2 * self.head_size)
            return sites | {"q": gated}  # Each head's query is followed by its gate.
        kept = {part: site for part, site in sites.items() if not str(site.module).startswith("self_attn")}
        paths = ("linear_attn", "linear_attn.out_proj")
        return {"attn": replace(sites["attn"], module="linear_attn", paths=paths)} | kept


class Qwen35MoeDecoder(Qwen35Decoder):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5_moe_text",)
    rowwise_mlp = False

    def mlp_width(self, index: int) -> int:
        return self.config.moe_intermediate_size

    def block(self, index: int) -> dict[str, Site]:
        return routed(super().block(index), self.config.num_experts)


class Qwen35(Qwen3VL):
    architectures: ClassVar[tuple[str, ...]] = (
        "Qwen3_5ForConditionalGeneration",
        "Qwen3_5MoeForConditionalGeneration",
    )
