"""Joins a vision tower, a projector file and a plain language model into one LLaVA checkpoint."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from vlmtap.actors.checkpoints.convert import chat_templates
from vlmtap.actors.checkpoints.convert.configs import llava_config, save_llava, shared_settings
from vlmtap.actors.checkpoints.convert.original_llava import VICUNA_TEMPLATE
from vlmtap.actors.checkpoints.convert.projector import ProjectorFile, two_layers
from vlmtap.actors.checkpoints.convert.tower import pixel_settings, tower_config, tower_tensor
from vlmtap.actors.checkpoints.source import ModelSource
from vlmtap.actors.checkpoints.vocabulary import fit_vocabulary, load_tokenizer, with_image_token
from vlmtap.actors.checkpoints.weight_files import WeightShard, convert_shards, decoder_tensor
from vlmtap.errors import UsageError

# Decoders whose embeddings enter the first block unscaled, so that image rows need no treatment.
_DECODERS = ("llama", "mistral", "qwen2", "qwen3")


@dataclass(frozen=True)
class JoinedLlava:
    model: ModelSource
    tower: ModelSource
    projector: ProjectorFile

    def write_metadata(self, folder: Path) -> None:
        original = self.model.json("config.json")
        causal = [[MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind]] for kind in _DECODERS]
        if original.get("architectures") not in causal or original.get("quantization_config"):
            raise UsageError(
                f"--vision-tower joins an unquantised language model of type {', '.join(_DECODERS)}, "
                f"which {self.model.name!r} is not"
            )
        decoder = AutoConfig.from_pretrained(
            self.model.name, revision=self.model.commit, trust_remote_code=False
        )
        tower = tower_config(self.tower)
        projector = self.projector.settings(tower.hidden_size, decoder.hidden_size)
        plain = load_tokenizer(self.model, decoder)
        tokenizer = with_image_token(plain)
        fit_vocabulary(folder, self.model, decoder, tokenizer, tokenizer.eos_token)
        config = llava_config(
            **shared_settings(decoder),
            **projector,
            vision_config=tower,
            image_token_index=tokenizer.image_token_id,
            vision_feature_layer=-2,
            vision_feature_select_strategy="default" if tower.model_type == "clip_vision_model" else "full",
        )
        template = VICUNA_TEMPLATE
        if self.has_own_template():
            template = chat_templates.with_images(
                plain.get_chat_template(), chat_templates.ImageTokenFormat()
            )
        save_llava(folder, config, pixel_settings(self.tower), tokenizer, template)

    def has_own_template(self) -> bool:
        in_config = self.model.json("tokenizer_config.json").get("chat_template")
        return bool(in_config) or self.model.has("chat_template.jinja")

    def shards(self, config: dict[str, Any]) -> Iterator[WeightShard]:
        vocab_size = config["text_config"]["vocab_size"]
        yield from convert_shards(self.model, partial(decoder_tensor, vocab_size=vocab_size))
        yield from convert_shards(self.tower, tower_tensor)
        yield WeightShard(two_layers(self.projector.layers()))
