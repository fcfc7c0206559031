"""NumPy versions of the Triton kernels with which vLLM's model runner lays out a batch.

Each takes the arguments of the function or kernel that it replaces. There are no draft tokens and no context
parallelism, since capture refuses both. A request's `state` is its row in the runner's tables.
"""

import ctypes
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from vllm.triton_utils.dispatcher import register_kernels

_RUNNER = "vllm.v1.worker.gpu"
_PADDING_SLOT = -1


def register() -> None:
    register_kernels(
        {
            f"{_RUNNER}.input_batch.prepare_prefill_inputs": _prepare_prefill_inputs,
            f"{_RUNNER}.input_batch.prepare_pos_seq_lens": _prepare_positions,
            f"{_RUNNER}.input_batch.combine_sampled_and_draft_tokens": _feed_back_sampled_tokens,
            f"{_RUNNER}.input_batch.get_num_sampled_and_rejected": _count_sampled,
            f"{_RUNNER}.input_batch.post_update": _record_sampled,
            f"{_RUNNER}.input_batch.post_update_num_computed_tokens": _advance,
            f"{_RUNNER}.buffer_utils._apply_write_kernel": _WithGrid(_apply_writes),
            f"{_RUNNER}.block_table._gather_block_tables_kernel": _WithGrid(_gather_block_tables),
            f"{_RUNNER}.block_table._compute_slot_mappings_kernel": _WithGrid(_compute_slots),
            f"{_RUNNER}.mm.rope._prepare_rope_positions_kernel": _prepare_rotary_positions,
            # These two count accepted draft tokens.
            f"{_RUNNER}.model_states.mamba_hybrid._scatter_num_accepted_kernel": lambda *_: None,
            f"{_RUNNER}.model_states.mamba_hybrid._fill_num_accepted_kernel": lambda *_: None,
        }
    )


class _WithGrid:
    """Passes a kernel's launch grid as its first argument."""

    def __init__(self, kernel: Callable[..., None]) -> None:
        self._kernel = kernel

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return partial(self._kernel, grid)


def _requests(states: Tensor, starts: Tensor) -> Iterator[tuple[int, int, int]]:
    """Each request's state, and the bounds of its tokens in the batch."""
    bounds = starts.tolist()
    return zip(states.tolist(), bounds, bounds[1:], strict=False)


def _table_row(addresses: Tensor, strides: Tensor, group: int, row: int) -> np.ndarray:
    """The kernels get the block tables of all groups of layers as a tensor of their addresses."""
    width = int(strides.numpy()[group])
    address = int(addresses.numpy()[group]) + row * width * ctypes.sizeof(ctypes.c_int32)
    return np.frombuffer((ctypes.c_int32 * width).from_address(address), np.int32)


def _prepare_prefill_inputs(
    input_ids: Tensor,
    next_tokens: Tensor,
    states: Tensor,
    starts: Tensor,
    tokens: Tensor,
    prefill_lengths: Tensor,
    computed: Tensor,
) -> None:
    for state, start, stop in _requests(states, starts):
        rest = tokens.numpy()[state, computed.numpy()[state] : prefill_lengths.numpy()[state]]
        if len(rest):
            now, later = np.split(rest, [stop - start])
            input_ids.numpy()[start : start + len(now)] = now
            next_tokens.numpy()[:, state] = later[0] if len(later) else 0


def _prepare_positions(
    states: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    lengths.zero_()
    for place, (state, start, stop) in enumerate(_requests(states, starts)):
        first = computed.numpy()[state]
        lengths.numpy()[place] = first + stop - start
        positions.numpy()[start:stop] = np.arange(first, first + stop - start)


def _feed_back_sampled_tokens(
    input_ids: Tensor,
    states: Tensor,
    sampled: Tensor,
    starts: Tensor,
    lengths: Tensor,
    prefill_lengths: Tensor,
    *_: Any,
) -> Tensor:
    """Returns the row of each request's last token, from which its next one is sampled."""
    last_rows = starts[1 : len(states) + 1].long() - 1
    decoding = lengths[: len(states)] > prefill_lengths[states]
    input_ids[last_rows[decoding]] = sampled.view(-1)[states[decoding]].to(input_ids.dtype)
    return last_rows


def _count_sampled(
    counts: Tensor, lengths: Tensor, _: Tensor, states: Tensor, prefill_lengths: Tensor, single_token: bool
) -> tuple[Tensor, Tensor]:
    """A request whose prompt goes on in the next step keeps no token. None is ever rejected."""
    counts.copy_(lengths[: len(states)] >= prefill_lengths[states])
    return counts, counts.new_zeros(len(counts))


def _record_sampled(
    states: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    token_counts: Tensor | None,
    sampled: Tensor,
    counts: Tensor,
    rejected: Tensor,
    starts: Tensor | None,
    tokens: Tensor,
    total_lengths: Tensor,
    *drafts: Any,
    **named_drafts: Any,
) -> None:
    for state, count, (token, *_) in zip(states.tolist(), counts.tolist(), sampled.tolist(), strict=False):
        if state >= 0 and count:
            last_sampled.numpy()[state] = tokens.numpy()[state, total_lengths.numpy()[state]] = token
            total_lengths.numpy()[state] += 1
            if token_counts is not None:
                token_counts.numpy()[state, token] += 1
    if starts is not None:
        _advance(states, computed, starts)


def _advance(states: Tensor, computed: Tensor, starts: Tensor) -> None:
    for state, start, stop in _requests(states, starts):
        if state >= 0:
            computed.numpy()[state] += stop - start


def _apply_writes(
    grid: tuple[int, int],
    target: Tensor,
    stride: Any,
    rows: Tensor,
    columns: Tensor,
    contents: Tensor,
    ends: Tensor,
    groups: Tensor | None,
    **_: Any,
) -> None:
    """With `groups`, `target` and `stride` describe one table for each group."""
    pieces = np.split(contents.numpy(), ends.numpy())
    for write, (row, column) in enumerate(zip(rows.tolist(), columns.tolist(), strict=True)):
        if groups is None:
            destination = target.numpy().reshape(len(target), -1)[row]
        else:
            destination = _table_row(target, stride, int(groups[write]), row)
        destination[column : column + len(pieces[write])] = pieces[write]


def _gather_block_tables(
    grid: tuple[int, int],
    states: Tensor,
    sources: Tensor,
    destinations: Tensor,
    strides: Tensor,
    block_counts: Tensor,
    _: int,
    requests: int,
    computed: Tensor,
    windows: Tensor,
    block_sizes: Tensor,
    **options: Any,
) -> None:
    for group, place in np.ndindex(*grid):
        row = _table_row(destinations, strides, group, place)
        row[:] = 0
        if place < requests:
            state, first = int(states[place]), 0
            if options["MASK_SLIDING_WINDOW"] and windows[group] > 0:  # Earlier blocks have been freed.
                first = max(int(computed[state] - windows[group]), 0) // int(block_sizes[group])
            held = slice(first, block_counts.numpy()[group, state])
            row[held] = _table_row(sources, strides, group, state)[held]


def _compute_slots(
    grid: tuple[int, int],
    most_tokens: int,
    states: Tensor,
    starts: Tensor,
    positions: Tensor,
    tables: Tensor,
    strides: Tensor,
    block_sizes: Tensor,
    enabled: Tensor,
    sharded: Tensor,
    slots: Tensor,
    *_: Any,
    **options: Any,
) -> None:
    slots.fill_(_PADDING_SLOT)
    for group, size in enumerate(block_sizes.tolist()):
        for state, start, stop in _requests(states, starts) if enabled[group] else ():
            if state >= 0:
                blocks, offsets = np.divmod(positions.numpy()[start:stop], size)
                numbers = _table_row(tables, strides, group, state)[blocks].astype(np.int64)
                slots.numpy()[group, start:stop] = numbers * size + offsets


def _prepare_rotary_positions(
    rotary: Tensor,
    _: int,
    of_prompts: Tensor,
    request_stride: int,
    axis_stride: int,
    shifts: Tensor,
    states: Tensor,
    starts: Tensor,
    prefill_lengths: Tensor,
    positions: Tensor,
    **options: Any,
) -> None:
    """M-RoPE: a prompt's positions were worked out when it arrived, and later ones follow from a shift."""
    prompts, axes = of_prompts.numpy().reshape(-1), np.arange(options["NUM_DIMS"])[:, None]
    for state, start, stop in _requests(states, starts):
        own = positions.numpy()[start:stop]
        if len(own) and own[0] < prefill_lengths.numpy()[state]:
            rotary.numpy()[:, start:stop] = prompts[state * request_stride + axes * axis_stride + own]
        else:
            rotary.numpy()[:, start:stop] = own + shifts.numpy()[state]
