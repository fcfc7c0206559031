"""The config and processor of each tiny checkpoint. Every width divides over two ranks."""

from functools import partial

import transformers as hf

from tests.tiny.tokenizer import byte_tokenizer, chat_template

_TOWER = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 4, "num_attention_heads": 4}
_TILE = 56
_SQUARE = {"height": _TILE, "width": _TILE}
_PINPOINTS = [[_TILE * rows, _TILE * columns] for rows, columns in [(1, 2), (2, 1), (2, 2), (3, 1), (1, 3)]]


def _text(decoder, tokenizer):
    return decoder | {
        "vocab_size": len(tokenizer),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }


def llava(decoder, overrides):
    tokenizer = byte_tokenizer(image_token="<image>")
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**_TOWER, image_size=336, patch_size=14),
        text_config=hf.LlamaConfig(**_text(decoder, tokenizer)),
        image_token_index=tokenizer.image_token_id,
        **overrides,
    )
    return config, hf.LlavaProcessor(
        hf.CLIPImageProcessor(size={"shortest_edge": 336}, crop_size={"height": 336, "width": 336}),
        tokenizer,
        patch_size=14,
        vision_feature_select_strategy=config.vision_feature_select_strategy,
        num_additional_image_tokens=1,
        chat_template=chat_template(),
    )


def llava_siglip(decoder, overrides):
    tokenizer = byte_tokenizer(image_token="<image>")
    config = hf.LlavaConfig(
        vision_config=hf.SiglipVisionConfig(**_TOWER, image_size=84, patch_size=14, vision_use_head=False),
        text_config=hf.LlamaConfig(**_text(decoder, tokenizer)),
        image_token_index=tokenizer.image_token_id,
        image_seq_length=36,
        **{"vision_feature_layer": [-4, -2], "vision_feature_select_strategy": "full"} | overrides,
    )
    return config, hf.LlavaProcessor(
        hf.SiglipImageProcessor(size={"height": 84, "width": 84}),
        tokenizer,
        patch_size=14,
        vision_feature_select_strategy=config.vision_feature_select_strategy,
        chat_template=chat_template(),
    )


def llava_next(decoder, overrides):
    tokenizer = byte_tokenizer(image_token="<image>")
    config = hf.LlavaNextConfig(
        vision_config=hf.CLIPVisionConfig(**_TOWER, image_size=_TILE, patch_size=14),
        text_config=hf.LlamaConfig(**_text(decoder, tokenizer)),
        image_token_index=tokenizer.image_token_id,
        image_grid_pinpoints=_PINPOINTS,
        image_seq_length=16,
        **overrides,
    )
    return config, hf.LlavaNextProcessor(
        hf.LlavaNextImageProcessor(
            size={"shortest_edge": _TILE}, crop_size=_SQUARE, image_grid_pinpoints=_PINPOINTS
        ),
        tokenizer,
        patch_size=14,
        vision_feature_select_strategy=config.vision_feature_select_strategy,
        num_additional_image_tokens=1,
        chat_template=chat_template(),
    )


def llava_onevision(decoder, overrides):
    tokenizer = byte_tokenizer(bos=False, image_token="<image>", video_token="<video>")
    config = hf.LlavaOnevisionConfig(
        vision_config=hf.SiglipVisionConfig(**_TOWER, image_size=_TILE, patch_size=14, vision_use_head=False),
        text_config=hf.Qwen2Config(**_text(decoder, tokenizer)),
        image_token_index=tokenizer.image_token_id,
        video_token_index=tokenizer.video_token_id,
        image_grid_pinpoints=_PINPOINTS,
        **overrides,
    )
    return config, hf.LlavaOnevisionProcessor(
        hf.LlavaOnevisionImageProcessor(size=_SQUARE, image_grid_pinpoints=_PINPOINTS),
        tokenizer,
        hf.LlavaOnevisionVideoProcessor(size=_SQUARE),
        num_image_tokens=16,
        vision_feature_select_strategy=config.vision_feature_select_strategy,
        vision_aspect_ratio=config.vision_aspect_ratio,
        chat_template=chat_template(),
    )


def internvl_hf(decoder, overrides):
    tokenizer = byte_tokenizer(
        bos=False,
        start_image_token="<img>",
        end_image_token="</img>",
        context_image_token="<IMG_CONTEXT>",
        video_token="<video>",
    )
    config = hf.InternVLConfig(
        vision_config=hf.InternVLVisionConfig(**_TOWER, image_size=_TILE, patch_size=14, attention_bias=True),
        text_config=hf.Qwen2Config(**_text(decoder, tokenizer)),
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=4,
        tie_word_embeddings=False,
        **overrides,
    )
    return config, hf.InternVLProcessor(
        hf.GotOcr2ImageProcessor(size=_SQUARE, crop_to_patches=True, max_patches=6),
        tokenizer,
        hf.InternVLVideoProcessor(size=_SQUARE),
        image_seq_length=4,
        chat_template=chat_template("<IMG_CONTEXT>"),
    )


def idefics3(decoder, overrides):
    tokenizer = byte_tokenizer(
        "<image>",
        "<fake_token_around_image>",
        "<end_of_utterance>",
        "<global-img>",
        *[f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)],
        bos=False,
    )
    config = hf.Idefics3Config(
        vision_config=hf.Idefics3VisionConfig(**_TOWER, image_size=_TILE, patch_size=14),
        text_config=hf.LlamaConfig(**_text(decoder, tokenizer)),
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
        **overrides,
    )
    return config, hf.Idefics3Processor(
        hf.Idefics3ImageProcessor(size={"longest_edge": 3 * _TILE}, max_image_size={"longest_edge": _TILE}),
        tokenizer,
        image_seq_len=4,
        chat_template=chat_template(),
    )


def _qwen_vl(config_class, processor_class, video_class, tower, rope, decoder, overrides):
    tokenizer = byte_tokenizer(
        "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>", bos=False
    )
    token_id = tokenizer.convert_tokens_to_ids
    head = decoder["hidden_size"] // decoder["num_attention_heads"]
    sections = [head // 4, head // 8, head // 8]
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": sections} | rope
    config = config_class(
        vision_config={"depth": 4, "num_heads": 4} | tower,
        text_config=_text(decoder, tokenizer) | {"head_dim": head, "rope_parameters": rope},
        image_token_id=token_id("<|image_pad|>"),
        video_token_id=token_id("<|video_pad|>"),
        vision_start_token_id=token_id("<|vision_start|>"),
        vision_end_token_id=token_id("<|vision_end|>"),
        **overrides,
    )
    patch = config.vision_config.patch_size
    token_pixels = (2 * patch) ** 2
    sizes = {"size": {"shortest_edge": 4 * token_pixels, "longest_edge": 64 * token_pixels}}
    return config, processor_class(
        hf.Qwen2VLImageProcessor(patch_size=patch, **sizes),
        tokenizer,
        video_class(patch_size=patch, **sizes),
        chat_template=chat_template("<|vision_start|><|image_pad|><|vision_end|>"),
    )


def qwen2_vl(decoder, overrides):
    tower = {"embed_dim": 128, "mlp_ratio": 2, "hidden_size": decoder["hidden_size"]}
    classes = hf.Qwen2VLConfig, hf.Qwen2VLProcessor, hf.Qwen2VLVideoProcessor
    return _qwen_vl(*classes, tower, {}, decoder, overrides)


def qwen2_5_vl(decoder, overrides):
    tower = {
        "hidden_size": 128,
        "intermediate_size": 192,
        "out_hidden_size": decoder["hidden_size"],
        "window_size": 84,  # three tokens a side, so most images have both whole and partial windows
        "fullatt_block_indexes": [1, 3],
    }
    classes = hf.Qwen2_5_VLConfig, hf.Qwen2_5_VLProcessor, hf.Qwen2VLVideoProcessor
    return _qwen_vl(*classes, tower, {}, decoder, overrides)


def qwen3_vl(decoder, overrides):
    tower = {
        "hidden_size": 128,
        "intermediate_size": 192,
        "out_hidden_size": decoder["hidden_size"],
        "num_position_embeddings": 64,
        "deepstack_visual_indexes": [0, 2],
    }
    classes = hf.Qwen3VLConfig, hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor
    return _qwen_vl(*classes, tower, {"mrope_interleaved": True}, decoder, overrides)


def _text_only(config_class, decoder, overrides, *, bos):
    tokenizer = byte_tokenizer(bos=bos)
    tokenizer.chat_template = ("{{ bos_token }}" if bos else "") + chat_template()
    head = decoder["hidden_size"] // decoder["num_attention_heads"]
    return config_class(**_text(decoder, tokenizer) | {"head_dim": head} | overrides), tokenizer


TEXT_ONLY = {
    "llama": partial(_text_only, hf.LlamaConfig, bos=True),
    "qwen3": partial(_text_only, hf.Qwen3Config, bos=False),
    "granite": partial(_text_only, partial(hf.GraniteConfig, residual_multiplier=0.5), bos=True),
    "cohere": partial(_text_only, hf.CohereConfig, bos=True),
}
FAMILIES = {
    "llava": llava,
    "llava_siglip": llava_siglip,
    "llava_next": llava_next,
    "llava_onevision": llava_onevision,
    "internvl_hf": internvl_hf,
    "idefics3": idefics3,
    "qwen2_vl": qwen2_vl,
    "qwen2_5_vl": qwen2_5_vl,
    "qwen3_vl": qwen3_vl,
    **TEXT_ONLY,
}
