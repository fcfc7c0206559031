"""GLM-4V: a tower that packs patches as Qwen-VL's does, and two more norms a block."""

from contextlib import AbstractContextManager
from typing import ClassVar

from vlmtap.actors.families.llama import Llama
from vlmtap.actors.families.qwen_vl import Qwen2VL
from vlmtap.actors.families.table import Site


class Glm4(Llama):
    model_types: ClassVar[tuple[str, ...]] = ("glm4v_text",)
    norms = (*Llama.norms, "post_self_attn_layernorm", "post_mlp_layernorm")

    def block(self, index: int) -> dict[str, Site]:
        """transformers fuses the gate with the up projection too, and so has no module for either."""
        sites = super().block(index)
        return {part: site for part, site in sites.items() if part not in ("gate", "up", "gate_act")}


class Glm4V(Qwen2VL):
    architectures: ClassVar[tuple[str, ...]] = ("Glm4vForConditionalGeneration",)
    takes_video = False

    @property
    def vision_width(self) -> int:
        return self.config.vision_config.hidden_size

    def loading(self, vision_blocks: int) -> AbstractContextManager[object]:
        self.text_config.attention_bias = True  # transformers always has this bias, whatever the config says.
        return super().loading(vision_blocks)
