"""Qwen3's mixtures of experts, and Qwen3-VL-MoE."""

from contextlib import AbstractContextManager
from typing import ClassVar

import torch

from vlmtap.actors.families.llama import Llama
from vlmtap.actors.families.qwen_vl import Qwen3VL
from vlmtap.actors.families.table import Site
from vlmtap.errors import UsageError


def routed(dense: dict[str, Site], experts: int) -> dict[str, Site]:
    """Return a block's points with its dense MLP replaced by a mixture of experts."""
    kept = {part: site for part, site in dense.items() if not str(site.module).startswith("mlp")}
    return kept | {
        "mlp": Site("mlp", dense["mlp"].width, paths=("mlp",), editable=True),
        "router": Site("mlp.gate", experts, paths=("mlp.gate",)),
    }


class Qwen3Moe(Llama):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_vl_moe_text",)
    rowwise_mlp = False

    def block(self, index: int) -> dict[str, Site]:
        config, dense = self.config, super().block(index)
        if index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
            return dense
        return routed(dense, config.num_experts)


class Qwen3VLMoe(Qwen3VL):
    architectures: ClassVar[tuple[str, ...]] = ("Qwen3VLMoeForConditionalGeneration",)

    def loading(self, vision_blocks: int) -> AbstractContextManager[object]:
        # Transformers always normalises, and does not save the setting.
        self.text_config.norm_topk_prob = True
        return super().loading(vision_blocks)

    def engine_weight(self, name: str, weight: torch.Tensor) -> tuple[str, torch.Tensor]:
        """Transpose expert weights to `[experts, inputs, outputs]`, the layout of vLLM and the hub.

        transformers saves them as `[experts, outputs, inputs]`.
        """
        width, inner = self.text_config.hidden_size, self.text_config.moe_intermediate_size
        saved = {"experts.gate_up_proj": (2 * inner, width), "experts.down_proj": (width, inner)}
        shape = next((shape for ending, shape in saved.items() if name.endswith(ending)), None)
        if shape is None:
            return name, weight
        if weight.shape[1:] == shape:
            return name, weight.mT
        if width in (inner, 2 * inner):
            raise UsageError(
                f"{name} is transposed, and its square neighbour may or may not be; "
                "save both as [experts, outputs, inputs]"
            )
        return name, weight
