"""Gemma 4: images of any shape, and blocks that differ in head size, MLP width and KV sharing."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, ClassVar

import torch

from vlmtap.actors.families.base import ImageInput, Paths, VisionFamily
from vlmtap.actors.families.gemma3 import Gemma3Decoder
from vlmtap.actors.families.layout import ImageLayout, tiled
from vlmtap.actors.families.table import DecoderTable, Site
from vlmtap.actors.families.tower_attention import TowerAttention
from vlmtap.errors import UsageError
from vlmtap.types.request import Embeddings


class Gemma4Decoder(Gemma3Decoder):
    dtypes = DecoderTable.dtypes
    model_types: ClassVar[tuple[str, ...]] = ("gemma4_text",)

    @property
    def splits_into_stages(self) -> bool:
        """vLLM passes neither per-layer inputs nor shared keys on to a later pipeline stage."""
        return not (self.config.hidden_size_per_layer_input or self.config.num_kv_shared_layers)

    def key_shape(self, index: int) -> tuple[int, int]:
        own = self.config.per_layer_config[index]
        return own.num_key_value_heads, own.head_dim

    def mlp_width(self, index: int) -> int:
        return self.config.intermediate_size * (
            1 + (self.config.use_double_wide_mlp and self._shares_kv(index))
        )

    def block(self, index: int) -> dict[str, Site]:
        config, sites = self.config, super().block(index)
        if self._shares_kv(index):
            sites["q"] = replace(sites["q"], module="self_attn.q_proj", fused=None)
            del sites["k"], sites["v"]
        elif config.attention_k_eq_v and config.layer_types[index] == "full_attention":
            del sites["v"]
        if config.enable_moe_block:
            sites["router"] = Site("router.proj", config.num_experts, paths=("router.proj",))
        return sites

    def _shares_kv(self, index: int) -> bool:
        return index >= self.config.num_hidden_layers - self.config.num_kv_shared_layers


def _read_tower_attention(
    module: Any,
    hidden_states: torch.Tensor,
    position_embeddings: Sequence[torch.Tensor],
    position_ids: torch.Tensor,
    **_: object,
) -> TowerAttention:
    """Project the rows once more, since this tower passes its rotated queries and keys to no module."""
    from transformers.models.gemma4.modeling_gemma4 import apply_multidimensional_rope

    cos, sin = position_embeddings
    queries, keys = (
        apply_multidimensional_rope(
            norm(project(hidden_states).unflatten(-1, (-1, module.head_dim))), cos, sin, position_ids
        )
        for project, norm in ((module.q_proj, module.q_norm), (module.k_proj, module.k_norm))
    )
    return TowerAttention.of_tiles(queries, keys, module.scaling)


class Gemma4(VisionFamily):
    architectures: ClassVar[tuple[str, ...]] = ("Gemma4ForConditionalGeneration",)
    tower_blocks = Paths("vision_tower.encoder.layers", ("model.vision_tower.encoder.layers",))
    projector = Paths("embed_vision", ("model.embed_vision",))
    block_parts: ClassVar[dict[str, str]] = {
        "norm1": "input_layernorm",
        "attn": "self_attn",
        "norm2": "pre_feedforward_layernorm",
        "mlp": "mlp",
    }
    stacked_inputs = ("patches", "places")
    keeps_whole_picture = True
    engine_args: ClassVar[dict[str, Any]] = {
        "limit_mm_per_prompt": {"video": 0, "audio": 0},
        # vLLM sizes its memory by this setting, which transformers' config lacks.
        "hf_overrides": {"vision_config": {"default_output_length": 280}},
    }
    tower_attention = ("self_attn", _read_tower_attention)
    splits_tower_heads = False

    @property
    def two_way_blocks(self) -> Sequence[int]:
        text = self.text_config
        windowed = [index for index, kind in enumerate(text.layer_types) if kind == "sliding_attention"]
        return windowed if text.use_bidirectional_attention == "vision" else ()

    def check(self, tensor_parallel: int) -> None:
        if self.config.vision_config is None or self.text_config.use_bidirectional_attention == "all":
            raise UsageError("a Gemma 4 with no tower, or whose text attends both ways, is not mapped")
        if self.text_config.hidden_size_per_layer_input and self.text_config.pad_token_id:
            raise UsageError(
                "vLLM gives an image the block inputs of token 0, and this Gemma pads with another"
            )

    def split(self, processor: Any, batch: Any, texts: list[str]) -> list[ImageInput]:
        pool, images = self.config.vision_config.pooling_kernel_size, []
        for patches, places, text in zip(
            batch["pixel_values"], batch["image_position_ids"], texts, strict=True
        ):
            width, height = (places.amax(0) + 1).tolist()
            tokens = tiled(1, height // pool, width // pool)
            layout = ImageLayout(
                {"vision": tiled(1, height, width), "projector": tokens, "image_embeds": tokens}
            )
            # The rest is padding, which no patch attends to.
            inputs = {"patches": patches[: height * width], "places": places[: height * width]}
            images.append(ImageInput(inputs, text, layout))
        return images

    def encode(
        self, embed: Callable[..., Sequence[torch.Tensor]], inputs: dict[str, Any]
    ) -> Sequence[torch.Tensor]:
        """Encode each run of images that have equally many patches as one batch.

        vLLM would sort a mixed batch by size, and the tower's rows would then go to the wrong requests.
        """
        images: list[torch.Tensor] = []
        pairs = zip(inputs["patches"], inputs["places"], strict=True)
        for _, run in groupby(pairs, lambda pair: len(pair[0])):
            patches, places = map(torch.stack, zip(*run, strict=True))
            images += embed(pixel_values=patches, pixel_position_ids=places)
        return images

    def from_embeddings(self, processor: Any, image: Embeddings) -> ImageInput:
        bare = super().from_embeddings(processor, image)
        return replace(bare, text=processor.boi_token + bare.text + processor.eoi_token)
