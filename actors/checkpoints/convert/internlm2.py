"""Converts InternLM2, the decoder of several InternVL sizes. It is a Llama with other tensor names."""

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors
from transformers import TokenizersBackend
from transformers.convert_slow_tokenizer import import_protobuf
from transformers.tokenization_utils_base import generate_merges

from vlmtap.actors.checkpoints.source import ModelSource
from vlmtap.actors.checkpoints.weight_files import Tensors
from vlmtap.errors import UsageError

_LLAMA_NAMES = {
    "model.tok_embeddings.": "model.embed_tokens.",
    ".attention.wo.": ".self_attn.o_proj.",
    ".feed_forward.w1.": ".mlp.gate_proj.",
    ".feed_forward.w2.": ".mlp.down_proj.",
    ".feed_forward.w3.": ".mlp.up_proj.",
    ".attention_norm.": ".input_layernorm.",
    ".ffn_norm.": ".post_attention_layernorm.",
    "output.weight": "lm_head.weight",
}


def llama_tensors(name: str, tensor: torch.Tensor, kv_heads: int, head_size: int) -> Tensors:
    if ".attention.wqkv." in name:
        # For each KV head: its query heads, then its key, then its value.
        heads = tensor.unflatten(0, (kv_heads, -1, head_size))
        parts = {"q": heads[:, :-2], "k": heads[:, -2:-1], "v": heads[:, -1:]}
        return {
            name.replace(".attention.wqkv.", f".self_attn.{part}_proj."): rows.flatten(0, 2)
            for part, rows in parts.items()
        }
    for old, new in _LLAMA_NAMES.items():
        name = name.replace(old, new)
    return {name: tensor}


def load_internlm2_tokenizer(source: ModelSource) -> TokenizersBackend:
    """Build the tokenizer from its SentencePiece model, since its own class is remote code."""
    path = source.file("tokenizer.model")
    if path is None:
        raise UsageError(f"{source.name!r} has no tokenizer.model; copy it from the base checkpoint")
    model = import_protobuf().ModelProto.FromString(path.read_bytes())
    spec = model.normalizer_spec
    rewrites_text = spec.add_dummy_prefix or spec.remove_extra_whitespaces or spec.precompiled_charsmap
    if rewrites_text or model.trainer_spec.model_type != model.trainer_spec.BPE:
        raise UsageError(f"tokenizer.model of {source.name!r} is not InternLM2's; use the -hf release")

    settings = source.json("tokenizer_config.json")
    special = {int(index): token["content"] for index, token in settings["added_tokens_decoder"].items()}
    # The chat tokens take over the ids of unused pieces.
    pieces = {index: piece.piece for index, piece in enumerate(model.pieces)} | special
    kinds = model.SentencePiece
    ordinary = {index: piece for index, piece in enumerate(model.pieces) if index not in special}
    scores = {piece.piece: piece.score for piece in ordinary.values() if piece.type == kinds.NORMAL}
    vocabulary = {piece: index for index, piece in pieces.items()}
    merges = generate_merges({piece: vocabulary[piece] for piece in scores}, scores)

    unknown, start, end = (
        pieces[getattr(model.trainer_spec, f"{role}_id")] for role in ("unk", "bos", "eos")
    )
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    backend.post_processor = processors.TemplateProcessing(
        single=f"{start} $A", special_tokens=[(start, vocabulary[start])]
    )
    backend.add_special_tokens(list(special.values()))
    backend.add_tokens([AddedToken(p.piece) for p in ordinary.values() if p.type == kinds.USER_DEFINED])
    return TokenizersBackend(
        tokenizer_object=backend, unk_token=unknown, bos_token=start, eos_token=end, pad_token=end
    )
