"""Finds the sites of a point table in vLLM's modules."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.models.utils import PPMissingLayer

from vlmtap.actors.families.table import Site, Terms, first
from vlmtap.actors.worker.hooks import HookSite
from vlmtap.actors.worker.tracker import ColumnShard
from vlmtap.errors import UsageError
from vlmtap.patching import set_existing

_FINAL_NORMS = ("norm", "final_layernorm", "final_layer_norm", "ln_f")


@dataclass(frozen=True)
class LoadedDecoder:
    """Its parts have the names that a table uses, whatever the model calls them."""

    module: nn.Module
    layers: nn.ModuleList
    norm: nn.Module


def find_decoder(model: nn.Module, text_config: Any) -> LoadedDecoder:
    """The module that holds the pipeline's list of blocks, and the norm beside it."""
    for module in model.modules():
        children = dict(module.named_children())
        lists = [child for child in children.values() if isinstance(child, nn.ModuleList)]
        blocks = next((child for child in lists if len(child) == text_config.num_hidden_layers), None)
        norm = next((children[name] for name in _FINAL_NORMS if name in children), None)
        if hasattr(module, "start_layer") and blocks is not None and norm is not None:
            # Some models build the norm on stages that never run it.
            return LoadedDecoder(module, blocks, blocks[-1] if _is_absent(blocks[-1]) else norm)
    raise UsageError(f"cannot find the decoder blocks and final norm of {type(model).__name__}")


def find_hook_sites(root: object, sites: dict[str, Site], rank: int, ranks: int) -> Iterator[HookSite]:
    """Those that this rank holds."""
    for point, site in sites.items():
        shards = min(ranks, site.units)
        shard, copy = divmod(rank, ranks // shards)
        if site.module is None or _is_absent(module := _descend(root, site.module, point)):
            continue
        read = site.read
        if site.fused is not None:
            read = partial(_fused_part, list(module.output_partition_sizes), site.fused)
        column_shard = ColumnShard(shard, shards, reports=not copy)
        manner = site.reads_input, column_shard, site.editable, site.attends, site.skips_hooks
        yield HookSite(point, module, site.width // shards, read, *manner, site.tower_attention)


def keep_inputs_unquantised(hook_sites: Iterable[HookSite]) -> None:
    """Make each linear layer whose input is a point quantise that input itself.

    In an FP8 model, the kernel before it would otherwise do so, and the hook would see only the 8 bits.
    """
    for hook_site in hook_sites:
        if hook_site.before and isinstance(hook_site.module, LinearBase):
            set_existing(hook_site.module, "requires_unquantized_input", True)


def _is_absent(module: object) -> bool:
    return isinstance(module, PPMissingLayer)


def _descend(module: Any, path: str, point: str) -> Any:
    for name in path.split("."):
        if _is_absent(module):
            break
        if (module := getattr(module, name, None)) is None:
            raise UsageError(f"the family puts {point} at {path}, but vLLM's model has no {name} there")
    return module


def _fused_part(sizes: list[int], place: int, output: Any) -> Terms:
    return [first(output)[0].split(sizes, dim=-1)[place]]
