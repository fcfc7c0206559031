"""Where each point is in vLLM's modules, and which rank reports it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from vllm.model_executor.models.utils import PPMissingLayer

from vlmtap.actors.families import VisionFamily
from vlmtap.errors import UsageError

Terms = Sequence[torch.Tensor]
"""Tensors whose sum is the point."""

_FINAL_NORMS = ("norm", "final_layernorm", "final_layer_norm", "ln_f")


@dataclass(frozen=True)
class Probe:
    point: str
    module: nn.Module
    width: int
    """Of the columns that this rank holds."""
    read: Callable[[Any], Terms]
    """Gets the module's output, or its tensor arguments if `before`."""
    before: bool = False
    shard: int | None = 0
    """None if another rank holds the same columns and reports them."""


@dataclass(frozen=True)
class Decoder:
    module: nn.Module
    width: int
    blocks: nn.ModuleList
    norm: nn.Module


def find_decoder(model: nn.Module, text_config: Any) -> Decoder:
    """The module that holds the pipeline's list of blocks, and the norm beside it."""
    for module in model.modules():
        children = dict(module.named_children())
        lists = [child for child in children.values() if isinstance(child, nn.ModuleList)]
        blocks = next((child for child in lists if len(child) == text_config.num_hidden_layers), None)
        norm = next((children[name] for name in _FINAL_NORMS if name in children), None)
        if hasattr(module, "start_layer") and blocks is not None and norm is not None:
            return Decoder(module, text_config.hidden_size, blocks, norm)
    raise UsageError(f"cannot find the decoder blocks and final norm of {type(model).__name__}")


def stream(output: Any) -> Terms:
    """A vLLM block leaves its last addition to the next norm, and returns both terms."""
    terms = output if isinstance(output, tuple) else (output,)
    return [term for term in terms if term is not None]


def _first(output: Any) -> Terms:
    return stream(output)[:1]


def _hidden_input(args: Terms) -> Terms:
    return [tensor for tensor in args if tensor.is_floating_point()][:1]


def decoder_probes(decoder: Decoder, rank: int, inside_blocks: bool) -> Iterator[Probe]:
    whole, width = 0 if rank == 0 else None, decoder.width
    for index, block in enumerate(decoder.blocks):
        if isinstance(block, PPMissingLayer):
            continue
        if index == 0:
            yield Probe("embed", block, width, _hidden_input, before=True, shard=whole)
        yield Probe(f"layer.{index}", block, width, stream, shard=whole)
        if inside_blocks:
            yield from _block_probes(f"layer.{index}", block, width, rank)
    if not isinstance(decoder.blocks[-1], PPMissingLayer):
        yield Probe("final", decoder.norm, width, _first, shard=whole)


def _block_probes(layer: str, block: Any, width: int, rank: int) -> Iterator[Probe]:
    whole = 0 if rank == 0 else None
    attention, mlp, second_norm = block.self_attn, block.mlp, block.post_attention_layernorm
    yield Probe(f"{layer}.input_layernorm", block.input_layernorm, width, _first, shard=whole)
    yield Probe(f"{layer}.attn", attention, width, _first, shard=whole)
    yield Probe(f"{layer}.mid", second_norm, width, lambda output: output[1:], shard=whole)
    yield Probe(f"{layer}.post_attention_layernorm", second_norm, width, _first, shard=whole)
    yield Probe(f"{layer}.mlp", mlp, width, _first, shard=whole)

    def fused(name: str, projection: nn.Module, sizes: list[int], part: int, shard: int | None) -> Probe:
        def read(output: Any) -> Terms:
            return [_first(output)[0].split(sizes, dim=-1)[part]]

        return Probe(f"{layer}.{name}", projection, sizes[part], read, shard=shard)

    # With more ranks than KV heads, neighbouring ranks hold copies of one head.
    kv_shard, copy = divmod(rank, attention.qkv_proj.num_kv_head_replicas)
    qkv = [attention.q_size, attention.kv_size, attention.kv_size]
    yield fused("q", attention.qkv_proj, qkv, 0, rank)
    yield fused("k", attention.qkv_proj, qkv, 1, None if copy else kv_shard)
    yield fused("v", attention.qkv_proj, qkv, 2, None if copy else kv_shard)
    gate_up = list(mlp.gate_up_proj.output_partition_sizes)
    yield (gate := fused("gate", mlp.gate_up_proj, gate_up, 0, rank))
    yield fused("up", mlp.gate_up_proj, gate_up, 1, rank)
    # vLLM fuses the activation with the product, and under static FP8 with the rounding to 8 bits too.
    yield replace(gate, point=f"{layer}.gate_act", read=_activated_gate)
    yield replace(gate, point=f"{layer}.mlp_act", read=_gated_up)


def _activated_gate(gate_up: Any) -> Terms:
    gate, _ = _first(gate_up)[0].chunk(2, dim=-1)
    return [nn.functional.silu(gate)]  # vLLM loads these decoders with no other.


def _gated_up(gate_up: Any) -> Terms:
    _, up = _first(gate_up)[0].chunk(2, dim=-1)
    return [_activated_gate(gate_up)[0].mul_(up)]


def tower_probes(model: nn.Module, family: VisionFamily) -> Iterator[Probe]:
    """Every rank of the first stage ends up with the whole of these."""
    for index, block in enumerate(model.get_submodule(family.tower_blocks.engine).children()):
        if isinstance(block, PPMissingLayer):
            return
        yield Probe(f"vision.{index}", block, family.vision_width, _first)
        for part, name in family.block_parts.items():
            yield Probe(f"vision.{index}.{part}", block.get_submodule(name), family.vision_width, _first)
    yield Probe(
        "projector", model.get_submodule(family.projector.engine), family.text_config.hidden_size, _first
    )
