"""Reaches into transformers' eager attention, to record a tower's weights and to block keys."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from vlmtap.patching import replaced

_Attended = tuple[torch.Tensor, torch.Tensor]
"""The output `[batch, queries, heads, head size]`, and the weights `[batch, heads, queries, keys]`."""


@dataclass(frozen=True)
class KeyBlock:
    """One `+block` edit of one layer."""

    point: str
    queries: list[int]
    keys: list[int]
    heads: list[int]


@contextmanager
def eager_attention(stack: Any) -> Iterator[None]:
    """Switch a tower or a decoder to eager attention inside the block, since no other returns its weights."""
    before = stack.config._attn_implementation
    stack.set_attn_implementation("eager")
    try:
        yield
    finally:
        stack.set_attn_implementation(before)


@contextmanager
def keeping_weights(module: nn.Module, seen: list[torch.Tensor]) -> Iterator[None]:
    """Append `[heads, queries, keys]` to `seen` for each tile or window in which the module attends."""

    def attend(original: Callable[..., _Attended], *args: Any, **kwargs: Any) -> _Attended:
        output, weights = original(*args, **kwargs)
        seen.extend(weights.clone())
        return output, weights

    with _intercepted(module, attend):
        yield


@contextmanager
def blocking(module: nn.Module, blocks: Sequence[KeyBlock]) -> Iterator[None]:
    """Mask the blocked keys in a decoder's attention module, for a single run of the model."""
    end = 0

    def attend(original: Callable[..., _Attended], *args: Any, **kwargs: Any) -> _Attended:
        nonlocal end
        _, query, key, value, own_mask = args
        heads, count, length = query.shape[1], query.shape[2], key.shape[2]
        end += count
        hidden = torch.zeros(heads, count, length, dtype=torch.bool)
        for block in blocks:  # A sliding-window cache holds only the last keys.
            queries = torch.isin(torch.arange(end - count, end), torch.tensor(block.queries))
            keys = torch.isin(torch.arange(end - length, end), torch.tensor(block.keys))
            hidden[block.heads] |= queries[:, None] & keys
        hidden = hidden[None] if own_mask is None else hidden | (own_mask < 0)
        mask = torch.zeros(hidden.shape, dtype=query.dtype).masked_fill(hidden, -torch.inf)
        output, weights = original(module, query, key, value, mask, **kwargs)
        no_keys = hidden.all(-1, keepdim=True)
        return output.masked_fill(no_keys.transpose(1, 2), 0), weights.masked_fill(no_keys, 0)

    with _intercepted(module, attend):
        yield


def tower_weights(
    sequences: Sequence[torch.Tensor], queries: Sequence[int], keys: Sequence[int], each_query: bool
) -> torch.Tensor:
    """Return `[queries * keys, heads]`, or the mean over the queries as `[keys, heads]`.

    `sequences` are what `keeping_weights` saw, and the indices count the rows of all of them.
    """
    asking, asked = torch.tensor(queries, dtype=torch.long), torch.tensor(keys, dtype=torch.long)
    result, start = torch.zeros(len(queries) if each_query else 1, len(keys), len(sequences[0])), 0
    for weights in sequences:
        stop = start + weights.shape[1]
        rows, columns = (((some >= start) & (some < stop)).nonzero()[:, 0] for some in (asking, asked))
        own = weights.float()[:, asking[rows] - start][:, :, asked[columns] - start].permute(1, 2, 0)
        if each_query:
            result[rows[:, None], columns] = own
        else:
            result[0, columns] = own.sum(0) / len(queries)
        start = stop
    return result.flatten(0, 1)


@contextmanager
def _intercepted(module: nn.Module, attend: Callable[..., _Attended]) -> Iterator[None]:
    """Send this module's calls of eager attention through `attend`, with the original as its first argument.

    No hook can do this, because some modules drop the weights, and others never see the mask.
    """
    source = sys.modules[type(module).__module__]
    original = source.eager_attention_forward

    def dispatch(caller: nn.Module, *args: Any, **kwargs: Any) -> _Attended:
        return (
            attend(original, caller, *args, **kwargs)
            if caller is module
            else original(caller, *args, **kwargs)
        )

    with replaced(source, "eager_attention_forward", dispatch):
        yield
