"""Mistral3: Pixtral's tower, at any size, with a break token after each row of an image."""

from dataclasses import replace
from typing import Any, ClassVar

from vlmtap.actors.families.base import ImageInput, Paths, VisionFamily
from vlmtap.actors.families.layout import ImageLayout, tiled
from vlmtap.actors.families.table import Site
from vlmtap.actors.families.tower_attention import from_encoder_attention
from vlmtap.errors import BadRequestError, UsageError
from vlmtap.types.request import Embeddings


class Mistral3(VisionFamily):
    architectures: ClassVar[tuple[str, ...]] = ("Mistral3ForConditionalGeneration",)
    tower_blocks = Paths("vision_tower.transformer.layers", ("model.vision_tower.transformer.layers",))
    block_parts: ClassVar[dict[str, str]] = {
        "norm1": "attention_norm",
        "attn": "attention",
        "norm2": "ffn_norm",
        "mlp": "feed_forward",
    }
    tower_attention = ("attention.attn", from_encoder_attention)
    stacked_inputs = ("pixel_values",)
    keeps_whole_picture = True
    # A repository may hold Mistral's own format too, which vLLM would prefer.
    engine_args: ClassVar[dict[str, Any]] = dict.fromkeys(
        ("config_format", "load_format", "tokenizer_mode"), "hf"
    )

    def check(self, tensor_parallel: int) -> None:
        if self.config.vision_feature_layer != -1:
            raise UsageError(
                "this Mistral3 reads an earlier layer than its tower's last, which is not mapped"
            )

    def tower_sites(self) -> dict[str, Site]:
        return {
            name: replace(site, skips_hooks=name.endswith((".attn", ".mlp")))
            for name, site in super().tower_sites().items()
        }

    def split(self, processor: Any, batch: Any, texts: list[str]) -> list[ImageInput]:
        patch, merge = self.config.vision_config.patch_size, self.config.spatial_merge_size
        images = []
        for pixels, size, text in zip(batch["pixel_values"], batch["image_sizes"], texts, strict=True):
            height, width = map(int, size)
            tokens = tiled(1, height // patch // merge, width // patch // merge)
            patches = tiled(1, height // patch, width // patch)
            layout = ImageLayout({"vision": patches, "projector": tokens, "image_embeds": tokens})
            images.append(ImageInput({"pixel_values": pixels[:, :height, :width]}, text, layout))
        return images

    def from_embeddings(self, processor: Any, image: Embeddings) -> ImageInput:
        bare = super().from_embeddings(processor, image)
        if image.grid is None:
            raise BadRequestError("Mistral3 marks the end of each row of an image; give the embeddings' grid")
        rows = [processor.image_token * image.grid[1]] * image.grid[0]
        return replace(bare, text=processor.image_break_token.join(rows) + processor.image_end_token)
