"""The stage's engine, with no Ray: it dies and is started again."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.jobs.mock_engine import MockEngine, color, png
from vlmtap.errors import UnavailableError, UsageError, VlmtapError
from vlmtap.jobs.stage.supervisor import Supervisor
from vlmtap.types.record import Failure
from vlmtap.types.request import Request


class MortalEngine(MockEngine):
    """It stays dead."""

    closed = False

    def check_health(self):
        if self.crashes:
            raise UnavailableError("the engine is dead")

    async def _run(self, request):
        assert not self.closed
        self.check_health()
        return await super()._run(request)

    def shutdown(self):
        self.closed = True


def supervise(most_starts=100):
    engines = []

    async def start():
        if len(engines) == most_starts:
            raise UsageError("the model has changed")
        engines.append(MortalEngine())
        return engines[-1]

    return Supervisor(start), engines


def requests(ids):
    return {number: Request(name, "?", (png(number),)) for number, name in enumerate(ids)}


def test_only_the_row_that_kills_the_engine_is_blamed():
    supervisor, engines = supervise()
    batches = [["a"] * 9, ["b", "bad", "b", "poison", "b", "b"], ["c"] * 5, ["poison", "d", "poison"]]
    with ThreadPoolExecutor(len(batches)) as threads:
        batch_results = list(threads.map(supervisor.run, map(requests, batches)))
    for ids, results in zip(batches, batch_results, strict=True):
        for number, name in enumerate(ids):
            if stage := {"bad": "request", "poison": "engine"}.get(name):
                assert isinstance(results[number], Failure) and results[number].stage == stage
            else:
                assert results[number].features["final_last"].tolist() == color(number)
    supervisor.close()
    assert len(engines) > 1 and all(engine.closed for engine in engines)


def test_an_engine_that_died_while_idle_costs_no_row():
    supervisor, engines = supervise()
    engines[0].crashes = 1
    assert supervisor.run(requests(["a"]))[0].id == "a" and len(engines) == 2


def test_an_engine_that_always_dies_stops_the_stage():
    supervisor, _ = supervise()
    with pytest.raises(VlmtapError, match="dies on every row"):
        supervisor.run(requests(["poison"] * 20))


def test_a_failed_restart_gives_its_cause():
    supervisor, _ = supervise(most_starts=1)
    for ids in (["poison"], ["a"]):
        with pytest.raises(UsageError, match="has changed"):
            supervisor.run(requests(ids))
