"""The Ray Data actor that sends rows to the engine replicas, a batch at a time."""

import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass

import pyarrow as pa
import pyarrow.compute as pc
from ray.exceptions import OutOfMemoryError, RayTaskError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError, ReplicaUnavailableError
from ray.serve.handle import DeploymentHandle, DeploymentResponse

from vlmtap import errors
from vlmtap.deployments.batch import BatchResult, EngineCrashError, ShardBatch
from vlmtap.deployments.cluster_state import ClusterState
from vlmtap.deployments.ray_errors import REPLICA_LOST, replica_loss_cause
from vlmtap.deployments.shard_writing import unstored
from vlmtap.errors import UnavailableError, VlmtapError
from vlmtap.jobs.crashes import CRASHES_TO_BLAME, bisect_crashes
from vlmtap.jobs.digests import Loader
from vlmtap.store import ShardTarget, write_failures
from vlmtap.types.record import Failure
from vlmtap.types.request import Embeddings, ImageFile, Request

_SCHEMA = pa.schema(
    dict.fromkeys(("stored", "failed"), pa.int64())
    | dict.fromkeys(("crash", "victim"), pa.string())
    | dict.fromkeys(("example", "error"), pa.list_(pa.string()))
)

SHARD_INPUT_BYTES = 256 << 20
"""A batch whose image files are larger than this is cut into several shards."""
STOP = "stop"
"""The key in the cluster's state under which the driver puts an error that must end the job."""

_ROWS_PER_LOAD = 32
_RETRY_S = 1800
_RETRY_PER_ROW_S = 60
_LONGEST_PAUSE_S = 10
_CHECK_STOP_EVERY_S = 2
_DEATHS_TO_STOP = 4
_FEEDER_DEATH = "its process crashed or was killed, as when memory runs out"


@dataclass(frozen=True)
class BatchOutcome:
    """The result of one batch of rows, which a feeder returns to the driver."""

    stored: int = 0
    failed: int = 0
    example: Failure | None = None
    suspects: pa.Table | None = None
    """Rows that were in an engine or a feeder each time it died. They are not counted yet."""
    crash: str | None = None
    victim: str = "the engine"
    error: VlmtapError | None = None
    """Why the job must stop."""

    def as_row(self, row_schema: pa.Schema) -> pa.Table:
        public = (kind.__name__ for kind in type(self.error).__mro__ if hasattr(errors, kind.__name__))
        error = self.error and (next(public), str(self.error))
        fields = vars(self) | {"example": self.example and astuple(self.example), "error": error}
        suspects = (self.suspects or row_schema.empty_table()).to_struct_array().combine_chunks()
        listed = pa.LargeListArray.from_arrays([0, len(suspects)], suspects)
        return pa.Table.from_pylist([fields], _SCHEMA).append_column("suspects", listed)

    @classmethod
    def from_row(cls, row: pa.Table) -> "BatchOutcome":
        (fields,) = row.drop_columns("suspects").to_pylist()
        example, error, suspects = fields.pop("example"), fields.pop("error"), row["suspects"][0].values
        return cls(
            **fields,
            example=example and Failure(*example),
            suspects=pa.Table.from_struct_array(suspects) if len(suspects) else None,
            error=error and getattr(errors, error[0])(error[1]),
        )


class Feeder:
    """Loads batches of rows and sends them to the engines, with retries.

    Several feeders run at once, so a crash does not show whose row caused it. They return the rows of a
    crashed batch as suspects. Later, one feeder runs `alone`, bisects those batches and records the row to
    blame.

    Ray silently runs a dead feeder's calls again. To notice that, each call keeps a counter in the cluster's
    state while it runs.
    """

    def __init__(
        self,
        connect: Callable[[], DeploymentHandle],
        target: ShardTarget,
        load: Loader,
        cluster_state: ClusterState,
        alone: bool,
    ):
        self._engine = connect()
        self._target = target
        self._load = load
        self._cluster_state = cluster_state
        self._alone = alone
        self._memory_kills: set[str] = set()

    def __call__(self, rows: pa.Table) -> pa.Table:
        try:
            outcome = self.feed(rows)
        except VlmtapError as error:
            outcome = BatchOutcome(error=error)
        return outcome.as_row(rows.schema)

    def feed(self, rows: pa.Table) -> BatchOutcome:
        with self._counting_deaths("batch", rows["id"].to_pylist()) as kills_feeders:
            if not kills_feeders:
                return self._feed(rows, self._load)
            if self._alone:
                return self._feed(rows, self._load_row_by_row)
            # Return the whole batch, so that it is split as before: some shards may be stored.
            return BatchOutcome(suspects=rows, crash=_FEEDER_DEATH, victim="a feeder")

    def _feed(self, rows: pa.Table, load: Loader) -> BatchOutcome:
        total = BatchResult()
        suspect_ids: list[str] = []
        crash = None
        for requests, unreadable in _shards(rows, load):
            total += BatchResult(failures=unreadable)
            try:
                total += self._send_alone(requests) if self._alone else self._send(requests, CRASHES_TO_BLAME)
            except EngineCrashError as error:
                left = unstored(self._target, requests)
                total += BatchResult(len(requests) - len(left))
                suspect_ids += [request.id for request in left]
                crash = str(error)
        if total.failures:
            write_failures(self._target, total.failures)
        suspects = rows.filter(pc.field("id").isin(suspect_ids)) if suspect_ids else None
        return BatchOutcome(
            total.stored, len(total.failures), next(iter(total.failures), None), suspects, crash
        )

    @contextmanager
    def _counting_deaths(self, work: str, ids: Sequence[str], most: int = CRASHES_TO_BLAME) -> Iterator[bool]:
        """Counts attempts that never left this block. Yields whether these rows have had `most` of them."""
        name = f"{work} {hashlib.blake2b(repr(ids).encode(), digest_size=16).hexdigest()}"
        deaths = self._cluster_state.get(name) or 0
        self._cluster_state.put(name, deaths + 1)
        yield deaths >= most
        # Keep the counter of rows that kill a feeder, since Ray may run this batch again.
        if deaths < most:
            self._cluster_state.delete(name)

    def _load_row_by_row(self, rows: pa.Table) -> tuple[list[Request], list[Failure]]:
        requests: list[Request] = []
        failures: list[Failure] = []
        for index, row in enumerate(rows["id"].to_pylist()):
            with self._counting_deaths("row", [row]) as kills_feeders:
                if not kills_feeders:
                    loaded, unreadable = self._load(rows.slice(index, 1))
                    requests += loaded
                    failures += unreadable
                else:
                    cause = f"the feeder died each time it read this row: {_FEEDER_DEATH}"
                    failures.append(Failure(row, "decode", cause))
        return requests, failures

    def _send_alone(self, requests: tuple[Request, ...]) -> BatchResult:
        with self._counting_deaths(
            "shard", [request.id for request in requests], _DEATHS_TO_STOP
        ) as kills_feeders:
            if kills_feeders:
                raise VlmtapError(
                    f"stopped because a feeder dies each time it sends one shard: {_FEEDER_DEATH}; "
                    "free some memory, or lower --batch-size, then run the same command to resume"
                )
            left = unstored(self._target, requests)
            results = [BatchResult(len(requests) - len(left))]

            def send(part: tuple[Request, ...], most_crashes: int) -> None:
                results.append(self._send(part, most_crashes))

            for request, cause in bisect_crashes(left, send):
                results.append(BatchResult(failures=(Failure(request.id, "engine", cause),)))
            return sum(results, BatchResult())

    def _send(self, requests: tuple[Request, ...], crashes_allowed: int) -> BatchResult:
        if not requests:
            return BatchResult()
        retry_seconds = _RETRY_S + _RETRY_PER_ROW_S * len(requests)
        deadline = time.monotonic() + retry_seconds
        pause, reason = 0.25, ""
        while (time_left := deadline - time.monotonic()) > 0:
            try:
                return self._call(ShardBatch(self._target, requests, divisible=not self._alone), time_left)
            except EngineCrashError:
                crashes_allowed -= 1
                if not crashes_allowed:
                    raise
            except UnavailableError as error:
                reason = f" ({error})"
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_S)
        raise UnavailableError(
            f"no engine finished a shard in {retry_seconds // 60} minutes{reason}; "
            "check `serve status`, then run the same command to resume"
        )

    def _call(self, batch: ShardBatch, timeout_s: float) -> BatchResult:
        """Sends the batch once, and turns Ray's errors into vlmtap's."""
        self._check_stop()
        known_kills = set(self._memory_kills)
        response = self._engine.write_shard.remote(batch)
        try:
            return self._wait(response, time.monotonic() + timeout_s)
        except RayTaskError as error:
            if isinstance(error.cause, VlmtapError):
                raise error.cause from None
            raise
        except REPLICA_LOST as error:
            if isinstance(error, OutOfMemoryError):
                # Serve goes on routing to such a replica until its next health check.
                if str(error) in known_kills:
                    raise UnavailableError(replica_loss_cause(error)) from None
                self._memory_kills.add(str(error))
            raise EngineCrashError(replica_loss_cause(error)) from None
        except (BackPressureError, DeploymentUnavailableError, ReplicaUnavailableError) as error:
            raise UnavailableError(str(error)) from None

    def _wait(self, response: DeploymentResponse, deadline: float) -> BatchResult:
        while True:
            try:
                return response.result(timeout_s=_CHECK_STOP_EVERY_S)
            except TimeoutError as error:
                if isinstance(error, RayTaskError):
                    raise
            try:
                self._check_stop()
                if time.monotonic() > deadline:
                    raise UnavailableError("the last call got no answer")
            except VlmtapError:
                response.cancel()
                raise

    def _check_stop(self) -> None:
        if error := self._cluster_state.get(STOP):
            raise error


def _shards(rows: pa.Table, load: Loader) -> Iterator[tuple[tuple[Request, ...], tuple[Failure, ...]]]:
    requests: list[Request] = []
    failures: list[Failure] = []
    size = 0
    for start in range(0, len(rows), _ROWS_PER_LOAD):
        loaded, unreadable = load(rows.slice(start, _ROWS_PER_LOAD))
        requests += loaded
        failures += unreadable
        size += sum(map(_input_bytes, loaded))
        if size >= SHARD_INPUT_BYTES or start + _ROWS_PER_LOAD >= len(rows):
            yield tuple(requests), tuple(failures)
            requests, failures, size = [], [], 0


def _input_bytes(request: Request) -> int:
    images = [
        image.values if isinstance(image, Embeddings) else image
        for image in request.files
        if not isinstance(image, ImageFile)
    ]
    return sum(len(image) if isinstance(image, bytes) else image.nbytes for image in images)
