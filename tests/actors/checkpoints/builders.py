"""Tiny random-weight checkpoints in the layouts that their authors publish."""

import io
import json

import sentencepiece
import torch
from safetensors.torch import save_file
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    CLIPConfig,
    CLIPImageProcessor,
    LlamaConfig,
    SiglipImageProcessor,
    SiglipVisionConfig,
)

from tests.tiny import randomise
from tests.tiny.tokenizer import byte_tokenizer, chat_template

SIDE, PATCH, VISION_WIDTH, WIDTH = 56, 14, 64, 128
TOWER = {
    "hidden_size": VISION_WIDTH,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "image_size": SIDE,
    "patch_size": PATCH,
}
DECODER = {
    "hidden_size": WIDTH,
    "intermediate_size": 192,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "float32",
}
# (width, height). Lopsided, so that swapping the two changes the grid.
PINPOINTS = [[56, 112], [112, 56], [112, 112], [168, 56]]
SENTENCEPIECE_SIZE = 330
_CORPUS = ["USER: What is the content of this image? ASSISTANT: A chat between a cat and a curious human."]


def tower(folder, kind="clip", seed=1):
    """A whole CLIP model, text half included, or a SigLIP tower alone."""
    folder.mkdir()
    if kind == "clip":
        text = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
        config = CLIPConfig(vision_config=TOWER, text_config=text)
        processor = CLIPImageProcessor(size={"shortest_edge": SIDE}, crop_size=SIDE)
    else:
        config = SiglipVisionConfig(**TOWER)
        processor = SiglipImageProcessor(size={"height": SIDE, "width": SIDE})
    config.save_pretrained(folder)
    processor.save_pretrained(folder)
    save_file(_tower_weights(config, seed), folder / "model.safetensors")
    return folder


def original_llava(folder, tower_folder, anyres=False, **settings):
    """v1.5 in two pickled shards; with `anyres`, v1.6 in safetensors with a tower of its own."""
    folder.mkdir()
    config = {
        **DECODER,
        "architectures": ["LlavaLlamaForCausalLM"],
        "model_type": "llava",
        "vocab_size": SENTENCEPIECE_SIZE,
        "max_length": 1024,
        "mm_vision_tower": str(tower_folder),
        "mm_vision_select_layer": -2,
        "mm_vision_select_feature": "patch",
        "mm_projector_type": "mlp2x_gelu",
        "image_aspect_ratio": "pad",
    }
    if anyres:
        config |= {
            "image_aspect_ratio": "anyres",
            "image_grid_pinpoints": PINPOINTS,
            "mm_patch_merge_type": "spatial_unpad",
            "unfreeze_mm_vision_tower": True,
        }
    config |= settings
    _write_json(folder / "config.json", config)
    _write_sentencepiece(folder)
    tokenizer = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False}
    _write_json(folder / "tokenizer_config.json", tokenizer | {"pad_token": "<unk>"})

    projector = projector_weights(linear=config["mm_projector_type"] == "linear")
    weights = _decoder_weights(SENTENCEPIECE_SIZE) | projector
    if anyres:
        tuned = _tower_weights(CLIPConfig(vision_config=TOWER).vision_config, seed=7)
        weights |= _prefixed("model.vision_tower.vision_tower.", tuned)
        weights["model.image_newline"] = torch.randn(WIDTH, generator=torch.Generator().manual_seed(8))
        save_file(weights, folder / "model.safetensors")
        return folder
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.zeros(16)
    weight_map = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(weights)}
    for shard in set(weight_map.values()):
        torch.save({name: weights[name] for name in weights if weight_map[name] == shard}, folder / shard)
    _write_json(folder / "pytorch_model.bin.index.json", {"weight_map": weight_map})
    return folder


def tarsier(folder, kind="clip", layers=-2):
    """With neither a chat template nor an image processor."""
    folder.mkdir()
    tokenizer = byte_tokenizer("<image>", "<image_newline>", "<image_new>")
    tokenizer.save_pretrained(folder)
    vision = CLIPConfig(vision_config=TOWER).vision_config
    if kind == "siglip":
        vision = SiglipVisionConfig(**TOWER, vision_use_head=False)
    config = {
        "architectures": ["TarsierForConditionalGeneration"],
        "model_type": "llava",
        "torch_dtype": "float32",
        "text_config": DECODER | {"model_type": "llama", "vocab_size": len(tokenizer)},
        "vision_config": vision.to_dict(),
        "vision_feature_layer": layers,
        "vision_feature_select_strategy": "default" if kind == "clip" else "full",
        "image_token_index": tokenizer.convert_tokens_to_ids("<image>"),
        "image_newline_idx": tokenizer.convert_tokens_to_ids("<image_newline>"),
        "image_new_idx": tokenizer.convert_tokens_to_ids("<image_new>"),
    }
    _write_json(folder / "config.json", config)
    features = VISION_WIDTH * (1 if isinstance(layers, int) else len(layers))
    names = {"linear_1": torch.nn.Linear(features, WIDTH), "linear_2": torch.nn.Linear(WIDTH, WIDTH)}
    weights = (
        _prefixed("language_model.", _decoder_weights(len(tokenizer)))
        | _prefixed("vision_tower.", _tower_weights(vision, seed=1))
        | _prefixed("multi_modal_projector.", _random(torch.nn.ModuleDict(names), seed=2))
    )
    save_file(weights, folder / "model.safetensors")
    return folder


def language_model(folder):
    """A Llama with tied embeddings, and a chat template that takes strings."""
    folder.mkdir()
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = chat_template("images are not understood")
    tokenizer.save_pretrained(folder)
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": len(tokenizer)}
    _write_json(folder / "config.json", DECODER | config | {"tie_word_embeddings": True})
    weights = _decoder_weights(len(tokenizer))
    del weights["lm_head.weight"]
    save_file(weights, folder / "model.safetensors")
    return folder


def projector_weights(linear=False, seed=2, features=VISION_WIDTH, width=WIDTH):
    module = torch.nn.Linear(features, width)
    if not linear:
        module = torch.nn.Sequential(module, torch.nn.GELU(), torch.nn.Linear(width, width))
    return _prefixed("model.mm_projector.", _random(module, seed))


def original_internvl(folder, internlm2=False):
    folder.mkdir()
    special = ["<|im_start|>", "<|im_end|>", "<img>", "</img>", "<IMG_CONTEXT>"]
    if internlm2:
        size = SENTENCEPIECE_SIZE + 3
        _write_sentencepiece(folder, add_dummy_prefix=False, user_defined_symbols=["[A]", "[B]", "??", "▁▁"])
        added = dict(enumerate(["<unk>", "<s>", "</s>", *special[:2]]))
        added |= dict(enumerate(special[2:], SENTENCEPIECE_SIZE))
        tokenizer = {
            "auto_map": {"AutoTokenizer": ["tokenization_internlm2.InternLM2Tokenizer", None]},
            "added_tokens_decoder": {index: {"content": token} for index, token in added.items()},
        }
        _write_json(folder / "tokenizer_config.json", tokenizer)
        decoder = {"architectures": ["InternLM2ForCausalLM"], "model_type": "internlm2", "bias": False}
        weights = _internlm2_weights(size)
    else:
        tokenizer = byte_tokenizer(*special, bos=False)
        tokenizer.save_pretrained(folder)
        size = len(tokenizer)
        decoder = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
        weights = _decoder_weights(size)
    decoder |= {"vocab_size": size, "rope_scaling": {"type": "dynamic", "factor": 2.0}}
    vision = {"qkv_bias": True, "qk_normalization": False, "norm_type": "layer_norm", "hidden_act": "gelu"}
    config = {
        "architectures": ["InternVLChatModel"],
        "model_type": "internvl_chat",
        "auto_map": {"AutoConfig": "configuration_internvl_chat.InternVLChatConfig"},
        "llm_config": DECODER | decoder,
        "vision_config": TOWER | vision | {"layer_norm_eps": 1e-6},
        "template": "internvl2_5",
        "ps_version": "v2",
        "select_layer": -1,
        "downsample_ratio": 0.5,
        "dynamic_image_size": True,
        "use_thumbnail": True,
        "min_dynamic_patch": 1,
        "max_dynamic_patch": 4,
    }
    _write_json(folder / "config.json", config)
    save_file(_prefixed("language_model.", weights) | _internvit_weights(), folder / "model.safetensors")
    return folder


def _internvit_weights():
    width, nn = VISION_WIDTH, torch.nn
    modules = {
        "vision_model.embeddings.patch_embedding": nn.Conv2d(3, width, PATCH),
        "mlp1.0": nn.LayerNorm(4 * width),
        "mlp1.1": nn.Linear(4 * width, WIDTH),
        "mlp1.3": nn.Linear(WIDTH, WIDTH),
    }
    shapes = {
        "vision_model.embeddings.class_embedding": (1, 1, width),
        "vision_model.embeddings.position_embedding": (1, (SIDE // PATCH) ** 2 + 1, width),
    }
    for index in range(TOWER["num_hidden_layers"]):
        block = {
            "norm1": nn.LayerNorm(width),
            "norm2": nn.LayerNorm(width),
            "attn.qkv": nn.Linear(width, 3 * width),
            "attn.proj": nn.Linear(width, width),
            "mlp.fc1": nn.Linear(width, TOWER["intermediate_size"]),
            "mlp.fc2": nn.Linear(TOWER["intermediate_size"], width),
        }
        modules |= _prefixed(f"vision_model.encoder.layers.{index}.", block)
        shapes |= {f"vision_model.encoder.layers.{index}.ls{n}": (width,) for n in (1, 2)}
    generator = torch.Generator().manual_seed(3)
    weights = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    for seed, (name, module) in enumerate(modules.items()):
        weights |= _prefixed(f"{name}.", _random(module, seed))
    return weights


def _internlm2_weights(size):
    llama = _decoder_weights(size)
    names = {"tok_embeddings": "embed_tokens", "norm": "norm"}
    weights = {"output.weight": llama["lm_head.weight"]}
    block = {
        "attention.wo": "self_attn.o_proj",
        "feed_forward.w1": "mlp.gate_proj",
        "feed_forward.w2": "mlp.down_proj",
        "feed_forward.w3": "mlp.up_proj",
        "attention_norm": "input_layernorm",
        "ffn_norm": "post_attention_layernorm",
    }
    for index in range(DECODER["num_hidden_layers"]):
        names |= {f"layers.{index}.{new}": f"layers.{index}.{old}" for new, old in block.items()}
        fused = torch.cat([llama[f"model.layers.{index}.self_attn.{part}_proj.weight"] for part in "qkv"])
        weights[f"model.layers.{index}.attention.wqkv.weight"] = fused
    return weights | {f"model.{new}.weight": llama[f"model.{old}.weight"] for new, old in names.items()}


def _decoder_weights(size):
    return _random(AutoModelForCausalLM.from_config(LlamaConfig(**DECODER, vocab_size=size)), seed=0)


def _tower_weights(config, seed):
    weights = _random(AutoModel.from_config(config), seed)
    return weights if config.model_type == "clip" else _prefixed("vision_model.", weights)


def _random(module, seed):
    randomise(module, seed)
    return dict(module.state_dict())


def _prefixed(prefix, named):
    return {prefix + name: value for name, value in named.items()}


def _write_sentencepiece(folder, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=SENTENCEPIECE_SIZE,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())


def _write_json(path, content):
    path.write_text(json.dumps(content))
