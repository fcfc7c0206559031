"""A corpus's parts as Ray Data read tasks."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import ray.data
from ray.data.block import BlockMetadata

from vlmtap.corpus.layout import Layout
from vlmtap.corpus.parts import Part

_MAX_TASKS = 2048


def read_parts(parts: Sequence[Part], layout: Layout, ids_only: bool) -> ray.data.Dataset:
    step = math.ceil(len(parts) / _MAX_TASKS)
    groups = [parts[start : start + step] for start in range(0, len(parts), step)]
    return ray.data.read_datasource(
        CorpusDatasource(groups, layout, ids_only), override_num_blocks=len(groups)
    )


class CorpusDatasource(ray.data.Datasource):
    def __init__(self, groups: list[Sequence[Part]], layout: Layout, ids_only: bool) -> None:
        super().__init__()
        self._groups = groups
        self._read = partial(_read, layout=layout, ids_only=ids_only)

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None)
        return [ray.data.ReadTask(partial(self._read, group), unknown) for group in self._groups]


def _read(parts: Sequence[Part], layout: Layout, ids_only: bool) -> Iterator[pa.Table]:
    for part in parts:
        yield from part.tables(layout, ids_only)
