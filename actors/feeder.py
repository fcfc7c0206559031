"""The Ray Data actor that decodes rows and sends them to the engine replicas, a shard at a time."""

import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
from ray.exceptions import RayActorError, RayTaskError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError, ReplicaUnavailableError
from ray.serve.handle import DeploymentHandle

from vlmtap.batch import EngineCrashError, Receipt, ShardBatch
from vlmtap.errors import UnavailableError, VlmtapError
from vlmtap.record import Failure
from vlmtap.request import Embeddings, Request
from vlmtap.store import ShardTarget, write_failures

Loader = Callable[[pa.Table], tuple[Sequence[Request], Sequence[Failure]]]

SHARD_INPUT_BYTES = 256 << 20
"""A batch whose decoded images are larger than this is cut into several shards."""
CRASHES_TO_BLAME = 2
"""One crash may be a preempted node. A second on the same rows points at them."""

_ROWS_PER_LOAD = 32
_PATIENCE_S = 1800
_PATIENCE_PER_ROW_S = 60
_LONGEST_PAUSE_S = 10


@dataclass(frozen=True)
class Outcome:
    """What became of one batch of rows."""

    stored: int = 0
    failed: int = 0
    example: Failure | None = None
    suspects: pa.Table | None = None
    """Rows that were in an engine each time it died. They are neither stored nor failed yet."""
    crash: str | None = None
    error: VlmtapError | None = None
    """Why the job must stop."""


class Feeder:
    """Feeders run side by side, so a crash says nothing about whose row caused it.

    They hand such rows back as suspects. A feeder that runs `alone` bisects them and records the culprit.
    """

    def __init__(
        self, connect: Callable[[], DeploymentHandle], target: ShardTarget, load: Loader, alone: bool
    ):
        self._engine = connect()
        self._target = target
        self._load = load
        self._alone = alone

    def __call__(self, rows: pa.Table) -> pa.Table:
        try:
            outcome = self.feed(rows)
        except VlmtapError as error:
            outcome = Outcome(error=error)
        return pa.table({"outcome": pa.array([pickle.dumps(outcome)], pa.large_binary())})

    def feed(self, rows: pa.Table) -> Outcome:
        total = Receipt()
        suspect_ids: list[str] = []
        crash = None
        for requests, unreadable in self._shards(rows):
            total += Receipt(failures=unreadable)
            try:
                total += self._isolate(requests) if self._alone else self._send(requests, CRASHES_TO_BLAME)
            except EngineCrashError as error:
                suspect_ids += [request.id for request in requests]
                crash = str(error)
        if total.failures:
            write_failures(self._target, total.failures)
        suspects = rows.filter(pc.field("id").isin(suspect_ids)) if suspect_ids else None
        return Outcome(total.stored, len(total.failures), next(iter(total.failures), None), suspects, crash)

    def _shards(self, rows: pa.Table) -> Iterator[tuple[tuple[Request, ...], tuple[Failure, ...]]]:
        requests: list[Request] = []
        failures: list[Failure] = []
        size = 0
        for start in range(0, len(rows), _ROWS_PER_LOAD):
            loaded, unreadable = self._load(rows.slice(start, _ROWS_PER_LOAD))
            requests += loaded
            failures += unreadable
            size += sum(map(_input_bytes, loaded))
            if size >= SHARD_INPUT_BYTES or start + _ROWS_PER_LOAD >= len(rows):
                yield tuple(requests), tuple(failures)
                requests, failures, size = [], [], 0

    def _isolate(self, requests: tuple[Request, ...]) -> Receipt:
        try:
            return self._send(requests, CRASHES_TO_BLAME if len(requests) == 1 else 1)
        except EngineCrashError as error:
            if len(requests) == 1:
                cause = f"the engine died each time it ran this row: {error}"
                return Receipt(failures=(Failure(requests[0].id, "engine", cause),))
        middle = len(requests) // 2
        return self._isolate(requests[:middle]) + self._isolate(requests[middle:])

    def _send(self, requests: tuple[Request, ...], crashes_allowed: int) -> Receipt:
        if not requests:
            return Receipt()
        patience = _PATIENCE_S + _PATIENCE_PER_ROW_S * len(requests)
        deadline = time.monotonic() + patience
        pause, reason = 0.25, ""
        while (time_left := deadline - time.monotonic()) > 0:
            try:
                return self._call(ShardBatch(self._target, requests), time_left)
            except EngineCrashError:
                crashes_allowed -= 1
                if not crashes_allowed:
                    raise
            except UnavailableError as error:
                reason = f" ({error})"
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_S)
        raise UnavailableError(
            f"no engine finished a shard in {patience // 60} minutes{reason}; "
            "check `serve status`, then run the same command to resume"
        )

    def _call(self, batch: ShardBatch, timeout_s: float) -> Receipt:
        """One attempt, with Ray's errors turned into ours."""
        response = self._engine.write_shard.remote(batch)
        try:
            return response.result(timeout_s=timeout_s)
        except RayTaskError as error:
            if isinstance(error.cause, VlmtapError):
                raise error.cause from None
            raise
        except RayActorError:
            raise EngineCrashError("its replica was lost") from None
        except TimeoutError:
            response.cancel()
            raise UnavailableError("the last call got no answer") from None
        except (BackPressureError, ReplicaUnavailableError) as error:
            raise UnavailableError(str(error)) from None
        except DeploymentUnavailableError:
            raise VlmtapError("the engine could not be restarted; `serve status` has the cause") from None


def _input_bytes(request: Request) -> int:
    images = [image.values if isinstance(image, Embeddings) else image for image in request.images]
    return sum(len(image) if isinstance(image, bytes) else image.nbytes for image in images)
