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
        chat_template=chat_template(video="<video>"),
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
        chat_template=chat_template("<IMG_CONTEXT>", "<video>"),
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
        chat_template=chat_template(
            *(f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video"))
        ),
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


def qwen3_vl(decoder, overrides, config_class=hf.Qwen3VLConfig, deepstack=(0, 2), **rope):
    tower = {
        "hidden_size": 128,
        "intermediate_size": 192,
        "out_hidden_size": decoder["hidden_size"],
        "num_position_embeddings": 64,
        "deepstack_visual_indexes": list(deepstack),
    }
    classes = config_class, hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor
    return _qwen_vl(*classes, tower, {"mrope_interleaved": True} | rope, decoder, overrides)


# Twice this width is the model's, so that an expert's first matrix is square.
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 128}


def qwen3_vl_moe(decoder, overrides, **experts):
    return qwen3_vl(decoder | _EXPERTS | experts | {"mlp_only_layers": [1]}, overrides, hf.Qwen3VLMoeConfig)


def qwen3_5(decoder, overrides, config_class=hf.Qwen3_5Config):
    kinds = [("linear_attention", "full_attention")[n % 3 == 1] for n in range(decoder["num_hidden_layers"])]
    linear = {"layer_types": kinds, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    linear |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    rope = {"partial_rotary_factor": 0.5, "mrope_section": [6, 5, 5]}
    return qwen3_vl(decoder | linear, overrides, config_class, (), **rope)


def qwen3_5_moe(decoder, overrides):
    experts = _EXPERTS | {"num_experts_per_tok": 6, "shared_expert_intermediate_size": 64}
    return qwen3_5(decoder | experts, overrides, hf.Qwen3_5MoeConfig)


def glm4v(decoder, overrides):
    marks = [f"<|{edge}_of_{kind}|>" for kind in ("image", "video") for edge in ("begin", "end")]
    tokenizer = byte_tokenizer(*marks, bos=False, image_token="<|image|>", video_token="<|video|>")
    names = [f"{kind}_{edge}_token_id" for kind in ("image", "video") for edge in ("start", "end")]
    tower = {"depth": 4, "num_heads": 4, "hidden_size": 128, "intermediate_size": 192, "image_size": 112}
    rope = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [4, 6, 6],
    }
    config = hf.Glm4vConfig(
        vision_config=tower | {"out_hidden_size": decoder["hidden_size"]},
        text_config=_text(decoder, tokenizer) | {"rope_parameters": rope},
        image_token_id=tokenizer.image_token_id,
        video_token_id=tokenizer.video_token_id,
        **dict(zip(names, tokenizer.convert_tokens_to_ids(marks), strict=True)) | overrides,
    )
    size = {"shortest_edge": 8 * 28**2, "longest_edge": 128 * 28**2}
    return config, hf.Glm4vProcessor(
        hf.Glm4vImageProcessor(size=size),
        tokenizer,
        hf.Glm4vVideoProcessor(size=size),
        chat_template=chat_template("<|begin_of_image|><|image|><|end_of_image|>"),
    )


def mistral3(decoder, overrides):
    tokenizer = byte_tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]")
    config = hf.Mistral3Config(
        vision_config=hf.PixtralVisionConfig(**_TOWER, image_size=168, patch_size=14, hidden_act="silu"),
        text_config=hf.MistralConfig(**_text(decoder, tokenizer), head_dim=64, sliding_window=None),
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
        tie_word_embeddings=False,
        **overrides,
    )
    return config, hf.PixtralProcessor(
        hf.PixtralImageProcessor(size={"longest_edge": 168}, patch_size={"height": 14, "width": 14}),
        tokenizer,
        patch_size=14,
        spatial_merge_size=2,
        chat_template=chat_template("[IMG]"),
    )


def _gemma_text(decoder, tokenizer, window):
    kinds = [("sliding_attention", "full_attention")[n % 2] for n in range(decoder["num_hidden_layers"])]
    return _text(decoder, tokenizer) | {"head_dim": 64, "layer_types": kinds, "sliding_window": window}


def gemma3(decoder, overrides):
    tokenizer = byte_tokenizer(
        boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>"
    )
    tokenizer.add_tokens(["\n" * count for count in (1, 2, 3, 4)])  # vLLM looks these up.
    config = hf.Gemma3Config(
        vision_config=hf.SiglipVisionConfig(**_TOWER, image_size=168, patch_size=14, vision_use_head=False),
        text_config=_gemma_text(decoder, tokenizer, 48) | {"query_pre_attn_scalar": 96},
        mm_tokens_per_image=36,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
        **overrides,
    )
    return config, hf.Gemma3Processor(
        hf.Gemma3ImageProcessor(size={"height": 168, "width": 168}),
        tokenizer,
        chat_template=chat_template("<start_of_image>"),
        image_seq_length=36,
    )


def gemma4(decoder, overrides, **text):
    """As the small ones are: an input for each block, and blocks that borrow keys."""
    tokens = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    tokens |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    tokenizer = byte_tokenizer("<|video|>", **tokens)
    text = text or {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    text |= {
        "pad_token_id": 0,
        "global_head_dim": 128,
        "vocab_size_per_layer_input": len(tokenizer),
        "final_logit_softcapping": 8.0,
    }
    config = hf.Gemma4Config(
        vision_config=_TOWER
        | {"num_key_value_heads": 4, "head_dim": 32, "patch_size": 4, "position_embedding_size": 256},
        text_config=_gemma_text(decoder, tokenizer, 80) | text,
        video_token_id=tokenizer.convert_tokens_to_ids("<|video|>"),
        **{f"{name}_id": getattr(tokenizer, f"{name}_id") for name in tokens} | overrides,
    )
    sizes = {"patch_size": 4, "max_soft_tokens": 70}
    return config, hf.Gemma4Processor(
        hf.Gemma4AudioFeatureExtractor(),
        hf.Gemma4ImageProcessor(**sizes),
        tokenizer,
        hf.Gemma4VideoProcessor(**sizes),
        chat_template=chat_template("<|image|>"),
    )


def gemma4_moe(decoder, overrides):
    """As the large ones are: two-way images, and values that are keys."""
    experts = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 64}
    keys = {
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "use_bidirectional_attention": "vision",
    }
    return gemma4(decoder, overrides, hidden_size_per_layer_input=0, **experts, **keys)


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
    "qwen3_vl_moe": qwen3_vl_moe,
    "qwen3_vl_moe_oblong": partial(qwen3_vl_moe, moe_intermediate_size=96),
    "qwen3_5": qwen3_5,
    "qwen3_5_moe": qwen3_5_moe,
    "glm4v": glm4v,
    "mistral3": mistral3,
    "gemma3": gemma3,
    "gemma4": gemma4,
    "gemma4_moe": gemma4_moe,
    **TEXT_ONLY,
}
