"""Models with the real ones' processors and token counts, and one narrow block in each stack."""

from pathlib import Path

import transformers as hf

from tests.tiny import FAMILIES, randomise

_DECODER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": 4096,
}
_QWEN_PIXELS = {"shortest_edge": 256 * 256, "longest_edge": 4096 * 4096}


def hollow(name: str, folder: Path, width: int = 32) -> Path:
    config, processor = FAMILIES[name](_DECODER | {"hidden_size": width, "head_dim": 32}, {})
    tower = config.vision_config
    tower.hidden_size = tower.intermediate_size = 32
    if name == "qwen3_vl":
        tower.depth, tower.num_heads, tower.deepstack_visual_indexes = 1, 1, []
        processor.image_processor = hf.Qwen2VLImageProcessor(patch_size=tower.patch_size, size=_QWEN_PIXELS)
    else:
        tower.num_hidden_layers, tower.num_attention_heads, config.vision_feature_layer = 1, 1, -1
    model = hf.AutoModelForImageTextToText.from_config(config)
    randomise(model)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
