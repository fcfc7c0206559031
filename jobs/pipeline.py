"""The Ray Data pipeline that sends pending rows to the engines, and counts the results."""

import math
import secrets
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

import ray
from ray.data import ActorPoolStrategy, Dataset

from vlmtap.deployments.batch import CALLS_PER_REPLICA, SHARD_BYTES
from vlmtap.deployments.cluster_state import ClusterState
from vlmtap.deployments.status import engine_handle
from vlmtap.errors import VlmtapError
from vlmtap.jobs.digests import Loader
from vlmtap.jobs.engines import watched
from vlmtap.jobs.feeder import STOP, BatchOutcome, Feeder
from vlmtap.jobs.ray_data import configured
from vlmtap.jobs.rows import group_by_image
from vlmtap.store import ShardTarget
from vlmtap.types.engine_info import EngineInfo
from vlmtap.types.record import Failure

ROWS_BEFORE_JUDGING = 200
"""A job checks its share of failed rows only after this many rows."""

_MOST_ENGINE_BATCHES = 64
_BATCHES_PER_REPLICA = 8
"""Each replica gets at least this many batches, so that none is idle for long at the end."""


@dataclass
class JobCounts:
    skipped: int
    max_failed_share: float
    stored: int = 0
    failed: int = 0
    example: Failure | None = None
    suspects: list[ray.ObjectRef] = field(default_factory=list)
    crashes_in_a_row: int = 0

    def add(self, outcome: BatchOutcome) -> None:
        """Count one batch, and raise if the job should not go on."""
        if outcome.error:
            raise outcome.error
        self.stored += outcome.stored
        self.failed += outcome.failed
        self.example = outcome.example or self.example
        if outcome.suspects is not None:
            self.suspects.append(ray.put(outcome.suspects))
        self.crashes_in_a_row = 0 if outcome.stored else self.crashes_in_a_row + (outcome.crash is not None)

    def check_share(self, pending: int) -> None:
        # Stored rows count too: a rerun begins with just the rows that failed before.
        done = self.stored + self.failed
        seen = self.skipped + done
        too_many = seen >= ROWS_BEFORE_JUDGING and self.failed > self.max_failed_share * seen
        if self.example and too_many and done < pending:
            raise VlmtapError(
                f"stopped because {self.failed:,} of {seen:,} rows failed, such as {self.example.id!r}: "
                f"{self.example.cause}; fix that, or raise --max-failed-share"
            )


@dataclass(frozen=True)
class FeederPipeline:
    app: str
    info: EngineInfo
    target: ShardTarget
    load: Loader
    batch_size: int | None

    def run(self, rows: Dataset, pending: int, job_counts: JobCounts, report: Callable[[], None]) -> None:
        size = self.batch_size or self._default_size(pending)
        feeders = min(self.info.replicas, math.ceil(pending / size))

        def drain(outcomes: Iterator[BatchOutcome]) -> None:
            for outcome in outcomes:
                job_counts.add(outcome)
                report()
                job_counts.check_share(pending)
                if job_counts.crashes_in_a_row > 3 * CALLS_PER_REPLICA * feeders:
                    raise VlmtapError(
                        f"stopped because {outcome.victim} dies on every shard: {outcome.crash}"
                    )

        batches = (
            configured(rows)
            .map_batches(group_by_image, batch_format="pyarrow", batch_size=None)
            .repartition(target_num_rows_per_block=size, strict=True)
        )
        cluster_state = ClusterState(f"feeders {secrets.token_hex(8)}")
        try:
            with watched(self.app, partial(cluster_state.put, STOP)):
                with closing(self._outcomes(batches, feeders, cluster_state, alone=False)) as outcomes:
                    drain(outcomes)
                if job_counts.suspects:
                    # Keep the batches as they were, or rows that are in a shard would be stored twice.
                    suspects = configured(ray.data.from_arrow_refs(job_counts.suspects))
                    with closing(self._outcomes(suspects, 1, cluster_state, alone=True)) as outcomes:
                        drain(outcomes)
        finally:
            cluster_state.clear()

    def _default_size(self, pending: int) -> int:
        """Returns a batch size that fills one shard with pooled rows.

        A replica splits a batch that turns out larger or slower than that.
        """
        batch, replicas = self.info.batch_size, self.info.replicas
        row_bytes = sum(4 * column.width for column in self.target.manifest.columns)
        size = min(SHARD_BYTES // row_bytes, _MOST_ENGINE_BATCHES * batch)
        if replicas > 1:
            size = min(size, pending // (replicas * _BATCHES_PER_REPLICA))
        return min(max(size, 2 * batch), math.ceil(pending / replicas))

    def _outcomes(
        self, batches: Dataset, feeders: int, cluster_state: ClusterState, alone: bool
    ) -> Generator[BatchOutcome, None, None]:
        calls = 1 if alone else CALLS_PER_REPLICA
        pool = ActorPoolStrategy(
            size=feeders,
            max_concurrent_calls_per_actor=calls,
            max_tasks_in_flight_per_actor=calls,
            enable_true_multi_threading=True,
        )
        outcomes = batches.map_batches(
            Feeder,
            fn_constructor_args=(
                partial(engine_handle, self.app),
                self.target,
                self.load,
                cluster_state,
                alone,
            ),
            batch_format="pyarrow",
            batch_size=None,
            compute=pool,
            num_cpus=_feeder_cpus(feeders),
        )
        for table in outcomes.iter_batches(batch_format="pyarrow", batch_size=None, prefetch_batches=0):
            yield from (BatchOutcome.from_row(table.slice(row, 1)) for row in range(len(table)))


def _feeder_cpus(feeders: int) -> float:
    """Returns each feeder's CPU share. They leave one CPU for the read tasks, or the job would hang."""
    spare = max(0.0, ray.available_resources().get("CPU", 0) - 1)
    return math.floor(100 * min(0.25, spare / (2 * feeders))) / 100
