"""Reads a corpus's parts in Ray Data tasks."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import ray.data
from ray.data.block import BlockMetadata
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from vlmtap.corpus.readers.parts import CorpusPart
from vlmtap.corpus.rows.layout import CorpusLayout
from vlmtap.corpus.skipped import Skipped

_MAX_TASKS = 2048


class SkippedCounts:
    """An actor that collects what the read tasks skip, so that counting needs no extra pass."""

    def __init__(self) -> None:
        self._by_task: dict[int | str, Skipped] = {}

    def report(self, task: int | str, skipped: Skipped) -> None:
        """Record a task's counts. A retried task replaces its earlier ones."""
        self._by_task[task] = skipped

    def total(self) -> Skipped:
        return sum(self._by_task.values(), Skipped())


def start_counts() -> Any:
    """Start a `SkippedCounts` actor on the driver's node, so that it survives the loss of a worker."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return ray.remote(SkippedCounts).options(num_cpus=0, scheduling_strategy=here).remote()


def map_in_tasks(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    return ray.get([_call.remote(function, item) for item in items])


@ray.remote
def _call(function: Callable[[Any], Any], item: Any) -> Any:
    return function(item)


def read_parts(
    parts: Sequence[CorpusPart], layout: CorpusLayout, ids_only: bool, counts: Any
) -> ray.data.Dataset:
    step = math.ceil(len(parts) / _MAX_TASKS)
    reads = [
        partial(_read, parts[start : start + step], layout, ids_only, counts, start)
        for start in range(0, len(parts), step)
    ]
    return ray.data.read_datasource(CorpusDatasource(reads), override_num_blocks=len(reads))


class CorpusDatasource(ray.data.Datasource):
    def __init__(self, reads: Sequence[Callable[[], Iterator[pa.Table]]]) -> None:
        super().__init__()
        self._reads = reads

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None)
        return [ray.data.ReadTask(read, unknown) for read in self._reads]


def _read(
    parts: Sequence[CorpusPart], layout: CorpusLayout, ids_only: bool, counts: Any, task: int
) -> Iterator[pa.Table]:
    skipped = Skipped()
    for part in parts:
        yield from part.tables(layout, ids_only, skipped)
    if skipped.rows or skipped.files:
        ray.get(counts.report.remote(task, skipped))
