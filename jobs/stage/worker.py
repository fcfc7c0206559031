"""The Ray Data actor that holds one engine."""

import os
import sys
import threading
from dataclasses import replace
from typing import TYPE_CHECKING

import pyarrow as pa

from vlmtap.corpus.readers.arrow import convert_table
from vlmtap.corpus.rows.layout import CorpusLayout, Origin
from vlmtap.deployments.replica import engines_on_node
from vlmtap.jobs.digests import Loader
from vlmtap.jobs.feeder import BatchOutcome
from vlmtap.jobs.pipeline import JobCounts
from vlmtap.jobs.stage.outputs import OutputColumns
from vlmtap.jobs.stage.pages import CONVERTED
from vlmtap.jobs.stage.supervisor import StartedEngine, StartEngine, Supervisor
from vlmtap.types.keyword_errors import errors_name_keywords
from vlmtap.types.record import Failure

if TYPE_CHECKING:
    from vlmtap.actors.planning.plan import EnginePlan


async def start_engine(plan: "EnginePlan", verbose: bool) -> StartedEngine:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "INFO" if verbose else "ERROR")
    from vlmtap.actors.engine import Engine

    with errors_name_keywords():
        return await Engine.start(plan, engines_on_node=engines_on_node(plan))


class TransformActor:
    """Runs batches through one engine. Ray calls it from several threads, which keeps the engine full."""

    def __init__(
        self,
        start: StartEngine,
        layout: CorpusLayout,
        load: Loader,
        outputs: OutputColumns,
        max_failed_share: float,
    ) -> None:
        self._layout, self._load, self._outputs = layout, load, outputs
        self._job_counts, self._counting = JobCounts(0, max_failed_share), threading.Lock()
        self._supervisor = Supervisor(start)

    def __call__(self, batch: pa.Table) -> pa.Table:
        self._outputs.check_free(batch.column_names)
        if CONVERTED in batch.column_names:
            rows, batch = pa.Table.from_struct_array(batch[CONVERTED]), batch.drop_columns(CONVERTED)
        else:
            rows = convert_table(batch, self._layout, Origin("", ""), ids_only=False)
        # Ids may repeat, so each row's index stands in for its id while it is loaded.
        ids, places = rows["id"].to_pylist(), [str(place) for place in range(len(rows))]
        requests, unreadable = self._load(rows.drop_columns("id").append_column("id", [places]))
        results = self._supervisor.run({int(x.id): replace(x, id=ids[int(x.id)]) for x in requests})
        results |= {int(x.id): replace(x, id=ids[int(x.id)]) for x in unreadable}
        self._count(len(batch), [x for x in results.values() if isinstance(x, Failure)])
        return self._outputs.appended(batch, [results[place] for place in range(len(batch))])

    def __del__(self) -> None:
        if hasattr(self, "_supervisor"):  # It is missing if the start failed.
            self._supervisor.close()

    def _count(self, rows: int, failures: list[Failure]) -> None:
        with self._counting, errors_name_keywords():
            self._job_counts.add(
                BatchOutcome(rows - len(failures), len(failures), next(iter(failures), None))
            )
            self._job_counts.check_share(pending=sys.maxsize)
