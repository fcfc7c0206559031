"""`RowDataset`, the map-style torch Dataset that `Store.dataset` returns."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import Dataset

from vlmtap.store.format.schema import decode_tap, tap_fields
from vlmtap.store.read.matrices import RowOrder, read_matrix
from vlmtap.store.read.row_cache import RowCache
from vlmtap.store.read.shard_set import ShardSet
from vlmtap.types.record import Column


class RowDataset(Dataset[dict[str, Any]]):
    """A map-style torch Dataset with one item for each id. `Store.dataset` creates it.

    `[width]` taps are held in memory, and `[rows, width]` taps are read on demand.
    """

    def __init__(
        self,
        owners: Mapping[str, ShardSet],
        taps: Mapping[str, Sequence[Column]],
        labels: pa.Table,
        order: RowOrder,
    ) -> None:
        """`taps` maps each key of an item to its columns. `labels` has `id`, and follows `order`."""
        self._vectors: dict[str, torch.Tensor] = {}
        self._tokens: dict[str, list[tuple[Column, RowCache]]] = {}
        present = np.ones(len(order.ids), bool)
        for name, columns in taps.items():
            if all(column.one_row for column in columns):
                present &= self._hold(name, columns, owners, order)
            else:
                present &= self._locate(name, columns, owners, order)
        self.ids = order.keeping(present, " or ".join(taps))
        self._places, self._labels = np.flatnonzero(present), labels.combine_chunks()

    def _hold(
        self, name: str, columns: Sequence[Column], owners: Mapping[str, ShardSet], order: RowOrder
    ) -> np.ndarray:
        keys = {name: False} | ({f"_indices_{name}": True} if columns[0].has_indices else {})
        for key, indices in keys.items():
            values, present = read_matrix(owners, columns, order, indices)
            self._vectors[key] = torch.from_numpy(values[:, 0] if columns[0].name == name else values)
        return present

    def _locate(
        self, name: str, columns: Sequence[Column], owners: Mapping[str, ShardSet], order: RowOrder
    ) -> np.ndarray:
        present, caches = np.ones(len(order.ids), bool), {}
        for shards in {owners[column.name] for column in columns}:
            fields = [f.name for one in columns if owners[one.name] is shards for f in tap_fields(one)]
            shard_by_id = shards.shard_by_id(set(order.ids))
            caches[shards] = RowCache(shards.listed, shards.manifest, shard_by_id, fields)
            present &= np.array([row_id in shard_by_id for row_id in order.ids], bool)
        self._tokens[name] = [(column, caches[owners[column.name]]) for column in columns]
        return present

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, number: int) -> dict[str, Any]:
        place = int(self._places[number])
        (item,) = self._labels.slice(place, 1).to_pylist()
        item |= {key: values[place].clone() for key, values in self._vectors.items()}
        for name, sources in self._tokens.items():
            layers = [decode_tap(cache.get(item["id"]), 0, column) for column, cache in sources]
            for part, tensor in layers[0].items():
                if part in ("features", "indices") and sources[0][0].name != name:
                    tensor = torch.stack([layer[part] for layer in layers], dim=1)
                item[name if part == "features" else f"_{part}_{name}"] = tensor
        return item
