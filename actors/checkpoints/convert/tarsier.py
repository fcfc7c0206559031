"""Converts Tarsier, adding the prompt format and preprocessing that exist only in its authors' code.

Its weights stay as they are.
"""

from pathlib import Path
from typing import Any

from vlmtap.actors.checkpoints.convert import chat_templates
from vlmtap.actors.checkpoints.convert.configs import save_llava
from vlmtap.actors.checkpoints.convert.new_projector import NewProjector
from vlmtap.actors.checkpoints.convert.tower import has_pixel_settings, pixel_settings
from vlmtap.actors.checkpoints.vocabulary import load_tokenizer, with_tokens
from vlmtap.errors import UsageError

_SPLIT_TOKENS = {"image_newline_idx": 32002, "image_new_idx": 32003}
_END_OF_ANSWER = "<|endoftext|>"
_SIGLIP_NORMALISATION = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


class TarsierCheckpoint(NewProjector):
    def write_metadata(self, folder: Path) -> None:
        config = self._config(folder)
        tower = config.vision_config
        strategies = {"clip_vision_model": "default", "siglip_vision_model": "full"}
        if strategies.get(tower.model_type) != config.vision_feature_select_strategy:
            raise UsageError(
                f"{self.model.name!r} selects no square grid of patches: Tarsier needs a CLIP tower with "
                "vision_feature_select_strategy 'default', or a SigLIP tower with 'full'"
            )
        for key, default in _SPLIT_TOKENS.items():
            setattr(config, key, getattr(config, key, default))
            if getattr(config, key) not in range(config.text_config.vocab_size):
                raise UsageError(f"{key} of {self.model.name!r} is outside its vocabulary; fix config.json")
        if hasattr(config, "auto_map"):
            del config.auto_map

        pixels: dict[str, Any] = _SIGLIP_NORMALISATION if tower.model_type == "siglip_vision_model" else {}
        if has_pixel_settings(self.model):
            pixels = pixel_settings(self.model)
        square = {"height": tower.image_size, "width": tower.image_size}
        pixels = pixels | {"size": square, "crop_size": square, "do_center_crop": False}

        plain = load_tokenizer(self.model, config)
        image_token = plain.convert_ids_to_tokens(config.image_token_index)
        if image_token is None:
            raise UsageError(f"the tokenizer of {self.model.name!r} has no token {config.image_token_index}")
        tokenizer = with_tokens(plain, image_token=image_token)
        # Vicuna's vocabulary lacks the token with which the models on Yi and Qwen2 end an answer.
        end = _END_OF_ANSWER if _END_OF_ANSWER in plain.get_vocab() else ""
        placement = chat_templates.ImageTokenFormat(image_token, adjacent=True)
        template = chat_templates.vicuna("", placement, opening="ASSISTANT: ", end=end)
        save_llava(folder, config, pixels, tokenizer, template)
