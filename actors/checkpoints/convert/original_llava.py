"""LLaVA as its authors publish it (`LlavaLlamaForCausalLM`), converted to LLaVA or LLaVA-NeXT."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from vlmtap.actors.checkpoints.convert import chat_templates
from vlmtap.actors.checkpoints.convert.configs import (
    decoder_config,
    llava_config,
    save_llava,
    shared_settings,
)
from vlmtap.actors.checkpoints.convert.projector import ProjectorFile, layer_name, two_layers
from vlmtap.actors.checkpoints.convert.tower import pixel_settings, tower_config, tower_tensor
from vlmtap.actors.checkpoints.source import ModelSource
from vlmtap.actors.checkpoints.vocabulary import fit_vocabulary, load_tokenizer, with_image_token
from vlmtap.actors.checkpoints.weight_files import Tensors, WeightShard, convert_shards, decoder_tensor
from vlmtap.errors import UsageError

DECODERS = {
    "LlavaLlamaForCausalLM": "llama",
    "LlavaMistralForCausalLM": "mistral",
    "LlavaQwenForCausalLM": "qwen2",
    "LlavaQwen2ForCausalLM": "qwen2",
}

# The system messages are part of the models: they were trained with these exact words.
# This is `vicuna_v1`, of LLaVA's training and evaluation. Its demo has `llava_v1`, with "a curious human".
VICUNA_TEMPLATE = chat_templates.vicuna(
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions.",
    chat_templates.LLAVA,
)
_LLAMA_2_SYSTEM = (
    "You are a helpful language and vision assistant. You are able to understand the visual content that "
    "the user provides, and assist the user with a variety of tasks using natural language."
)

# The values that convert exactly. The first is what an absent key means.
_SUPPORTED: dict[str, tuple[object, ...]] = {
    "mm_projector_type": ("linear", "mlp2x_gelu"),
    "mm_vision_select_feature": ("patch", "cls_patch"),
    "image_aspect_ratio": ("square", "pad", "anyres"),
    "mm_use_im_start_end": (False,),
    "mm_resampler_type": (None,),
    "s2": (False,),
    "quantization_config": (None,),
}
_SUPPORTED_WITH_ANYRES = {"mm_patch_merge_type": "spatial_unpad", "mm_vision_select_feature": "patch"}
_TOWER_PREFIX = "model.vision_tower.vision_tower."


@dataclass(frozen=True)
class OriginalLlava:
    model: ModelSource
    tower: ModelSource
    projector: ProjectorFile | None

    def write_metadata(self, folder: Path) -> None:
        original = self._settings()
        tower = tower_config(self.tower)
        if tower.model_type != "clip_vision_model":
            # Each fork that added SigLIP picks its own layer and rows, and the config does not say which.
            raise self._refusal("a SigLIP tower")
        decoder = decoder_config(DECODERS[original["architectures"][0]], original)
        plain = load_tokenizer(self.model, decoder)
        tokenizer = with_image_token(plain)
        template = self._template(decoder.model_type, plain)
        end_of_turn = "<|im_end|>" if "<|im_end|>" in template else tokenizer.eos_token
        fit_vocabulary(folder, self.model, decoder, tokenizer, end_of_turn)

        pixels, tiles = pixel_settings(self.tower), None
        if original["image_aspect_ratio"] == "anyres":
            tiles = [[height, width] for width, height in original["image_grid_pinpoints"]]
        else:
            pixels["do_pad"] = original["image_aspect_ratio"] == "pad"
        config = llava_config(
            tiles,
            **shared_settings(decoder),
            vision_config=tower,
            image_token_index=tokenizer.image_token_id,
            vision_feature_layer=original["mm_vision_select_layer"],
            vision_feature_select_strategy=(
                "default" if original["mm_vision_select_feature"] == "patch" else "full"
            ),
            projector_hidden_act="linear" if original["mm_projector_type"] == "linear" else "gelu",
        )
        if self.projector is not None:
            config.update(self.projector.settings(tower.hidden_size, decoder.hidden_size))
        save_llava(folder, config, pixels, tokenizer, template)

    def shards(self, config: dict[str, Any]) -> Iterator[WeightShard]:
        original = self._settings()
        # The original code reads the checkpoint's copy of the tower only if that copy was trained.
        tuned = original.get("mm_tunable_parts", "")
        own_tower = original.get("unfreeze_mm_vision_tower") or "mm_vision_tower" in tuned
        layers: Tensors = {}

        def rule(name: str, tensor: torch.Tensor) -> Tensors:
            if name.startswith(_TOWER_PREFIX):
                return tower_tensor(name.removeprefix(_TOWER_PREFIX), tensor) if own_tower else {}
            if name == "model.image_newline":
                return {"image_newline": tensor} if config["model_type"] == "llava_next" else {}
            if layer := layer_name(name):
                layers[layer] = tensor
                return {}
            return decoder_tensor(name, tensor, config["text_config"]["vocab_size"])

        yield from convert_shards(self.model, rule)
        if not own_tower:
            yield from convert_shards(self.tower, tower_tensor)
        if self.projector is None and not layers:
            raise UsageError(f"{self.model.name!r} has no projector weights; give them with --projector")
        yield WeightShard(two_layers(self.projector.layers() if self.projector else layers))

    def _settings(self) -> dict[str, Any]:
        stated = {key: value for key, value in self.model.json("config.json").items() if value is not None}
        settings = {key: values[0] for key, values in _SUPPORTED.items()} | stated
        for key, values in _SUPPORTED.items():
            if settings[key] not in values:
                raise self._refusal(f"{key}={settings[key]!r}")
        if not isinstance(settings.get("mm_vision_select_layer"), int):
            raise self._refusal(f"mm_vision_select_layer={settings.get('mm_vision_select_layer')!r}")
        if settings["image_aspect_ratio"] == "anyres":
            for key, value in _SUPPORTED_WITH_ANYRES.items():
                if settings.get(key) != value:
                    raise self._refusal(f"anyres with {key}={settings.get(key)!r}")
            if not isinstance(settings.get("image_grid_pinpoints"), list):
                raise self._refusal("anyres without a list of image_grid_pinpoints")
        return settings

    def _template(self, decoder: str, tokenizer: Any) -> str:
        vocabulary = tokenizer.get_vocab()
        if decoder == "qwen2":
            return chat_templates.chatml("You are a helpful assistant.", "\n", chat_templates.LLAVA)
        if decoder == "mistral":
            return chat_templates.instruct("", "", chat_templates.LLAVA)
        if "<|im_start|>" in vocabulary:
            return chat_templates.chatml("Answer the questions.", "", chat_templates.LLAVA)
        if "<|start_header_id|>" in vocabulary:
            raise self._refusal("a Llama 3 decoder")
        # Nothing but its name tells a Llama 2 chat model from a Vicuna, for the original code too.
        if "llama-2" in Path(self.model.name).name.lower():
            return chat_templates.instruct(_LLAMA_2_SYSTEM, "<s>", chat_templates.LLAVA)
        return VICUNA_TEMPLATE

    def _refusal(self, what: str) -> UsageError:
        return UsageError(
            f"{self.model.name!r} uses {what}, which cannot be converted exactly; use its -hf release"
        )
