"""Where each point is in vLLM's modules, and which rank reports it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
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
    read: Callable[[Any], Terms]
    """Gets the module's output, or its tensor arguments if `before`."""
    before: bool = False
    shard: int | None = 0
    """None if another rank holds the same columns and reports them."""


@dataclass(frozen=True)
class Decoder:
    blocks: nn.ModuleList
    norm: nn.Module


def find_decoder(model: nn.Module, block_count: int) -> Decoder:
    """The module that holds the pipeline's list of blocks, and the norm beside it."""
    for module in model.modules():
        children = dict(module.named_children())
        lists = [child for child in children.values() if isinstance(child, nn.ModuleList)]
        blocks = next((child for child in lists if len(child) == block_count), None)
        norm = next((children[name] for name in _FINAL_NORMS if name in children), None)
        if hasattr(module, "start_layer") and blocks is not None and norm is not None:
            return Decoder(blocks, norm)
    raise UsageError(f"cannot find the decoder blocks and final norm of {type(model).__name__}")


def stream(output: Any) -> Terms:
    """A vLLM block leaves its last addition to the next norm, and returns both terms."""
    terms = output if isinstance(output, tuple) else (output,)
    return [term for term in terms if term is not None]


def _first(output: Any) -> Terms:
    return stream(output)[:1]


def decoder_probes(decoder: Decoder, rank: int, inside_blocks: bool) -> Iterator[Probe]:
    whole = 0 if rank == 0 else None
    for index, block in enumerate(decoder.blocks):
        if isinstance(block, PPMissingLayer):
            continue
        if index == 0:
            yield Probe(
                "embed", block, lambda args: [next(a for a in args if a.is_floating_point())], True, whole
            )
        yield Probe(f"layer.{index}", block, stream, shard=whole)
        if inside_blocks:
            yield from _block_probes(f"layer.{index}", block, rank)
    if not isinstance(decoder.blocks[-1], PPMissingLayer):
        yield Probe("final", decoder.norm, _first, shard=whole)


def _block_probes(layer: str, block: Any, rank: int) -> Iterator[Probe]:
    whole = 0 if rank == 0 else None
    attention, mlp = block.self_attn, block.mlp
    yield Probe(f"{layer}.input_layernorm", block.input_layernorm, _first, shard=whole)
    yield Probe(f"{layer}.attn", attention, _first, shard=whole)
    yield Probe(f"{layer}.mid", block.post_attention_layernorm, lambda output: output[1:], shard=whole)
    yield Probe(f"{layer}.post_attention_layernorm", block.post_attention_layernorm, _first, shard=whole)
    yield Probe(f"{layer}.mlp", mlp, _first, shard=whole)
    yield Probe(f"{layer}.mlp_act", mlp.down_proj, lambda args: args[:1], before=True, shard=rank)

    def fused(sizes: list[int], part: int) -> Callable[[Any], Terms]:
        return lambda output: [_first(output)[0].split(sizes, dim=-1)[part]]

    # With more ranks than KV heads, neighbouring ranks hold copies of one head.
    kv_shard, copy = divmod(rank, attention.qkv_proj.num_kv_head_replicas)
    qkv = [attention.q_size, attention.kv_size, attention.kv_size]
    yield Probe(f"{layer}.q", attention.qkv_proj, fused(qkv, 0), shard=rank)
    yield Probe(f"{layer}.k", attention.qkv_proj, fused(qkv, 1), shard=None if copy else kv_shard)
    yield Probe(f"{layer}.v", attention.qkv_proj, fused(qkv, 2), shard=None if copy else kv_shard)
    gate, up = (fused(mlp.gate_up_proj.output_partition_sizes, part) for part in range(2))
    yield Probe(f"{layer}.gate", mlp.gate_up_proj, gate, shard=rank)
    yield Probe(f"{layer}.up", mlp.gate_up_proj, up, shard=rank)
    # vLLM loads these decoders only with SiLU, and fuses it with the product.
    yield Probe(
        f"{layer}.gate_act", mlp.gate_up_proj, lambda out: [nn.functional.silu(*gate(out))], shard=rank
    )


def tower_probes(model: nn.Module, family: VisionFamily) -> Iterator[Probe]:
    """Every rank of the first stage ends up with the whole of these."""
    for index, block in enumerate(model.get_submodule(family.tower_blocks.engine).children()):
        yield Probe(f"vision.{index}", block, _first)
        for part, name in family.block_parts.items():
            yield Probe(f"vision.{index}.{part}", block.get_submodule(name), _first)
    yield Probe("projector", model.get_submodule(family.projector.engine), _first)
