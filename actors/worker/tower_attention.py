"""Computes the attention weights of a tower block from the queries and keys of one call."""

import numpy as np
import torch

from vlmtap.actors.families.tower_attention import TowerAttention
from vlmtap.actors.worker.device import upload
from vlmtap.actors.worker.slice_batch import SliceChunk


def tower_weights(call: TowerAttention, chunk: SliceChunk, columns: int) -> torch.Tensor:
    """Return float32 weights `[rows, heads * columns]`. A key in another tile or window gets zero.

    `columns` is the number of wanted keys, or 1 if they are summed.
    """
    device, start = call.queries.device, 0
    result = torch.zeros(len(chunk.rows), call.queries.shape[1], columns, device=device, dtype=torch.float32)
    for capture, row_range in zip(chunk.captures, chunk.row_ranges, strict=True):
        positions = capture.positions[row_range.first :][: row_range.count]
        rows = chunk.rows[start : start + row_range.count]
        keys = np.frombuffer(capture.spec.keys or b"", np.int64)
        sequences = call.bounds.searchsorted(rows, side="right") - 1
        for sequence in np.unique(sequences):
            own = np.flatnonzero(sequences == sequence)
            first, stop = call.bounds[sequence : sequence + 2].tolist()
            # A sequence lies within one image, so its rows and its positions differ by a constant.
            places = keys + (rows[own[0]] - positions[own[0]] - first)
            inside = np.flatnonzero((places >= 0) & (places < stop - first))
            weights = _softmax(call, upload(rows[own], device), slice(first, stop))
            weights = weights[..., upload(places[inside], device)]
            if capture.spec.sums_keys:
                weights, inside = weights.sum(-1, keepdim=True), np.zeros(1, np.int64)
            result[upload(start + own, device)[:, None], :, upload(inside, device)] = weights.mT
        start += row_range.count
    return result.flatten(1)


def _softmax(call: TowerAttention, rows: torch.Tensor, sequence: slice) -> torch.Tensor:
    """Return `[rows, heads, keys]` for some queries of one sequence."""
    queries = (call.queries[rows].float() * call.scale).unflatten(1, (call.keys.shape[1], -1))
    scores = torch.einsum("qhgd,khd->qhgk", queries, call.keys[sequence].float()).flatten(1, 2)
    if call.key_bias is not None:
        scores = scores + call.key_bias[sequence].float()
    return scores.softmax(-1)
