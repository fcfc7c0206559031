"""What is made of Serve's status, for the sequences that a real cluster is slow to produce."""

import threading
from types import SimpleNamespace

import pytest

from vlmtap.deployments import status as app_status
from vlmtap.errors import UsageError, VlmtapError


def status(states, error=None, pid=0, app="UNHEALTHY"):
    frame = '  File "a.py", line 1, in start\n    load()'
    chained = f"{frame}\nKeyError: 0\n\nThe above exception was the direct cause of the following exception:"
    report = f"Traceback (most recent call last):\n{chained}\n\nray::replica (pid={pid})\n{frame}\n{error}\n"
    message = f"A replica failed to start with exception. Retrying. Error:\n{report}" if error else ""
    engine = SimpleNamespace(status="UNHEALTHY", replica_states=states, message=message)
    return SimpleNamespace(status=app, message="no reason", deployments={"engine": engine})


@pytest.fixture
def follow(monkeypatch):
    def run(statuses, needs_every_replica=False):
        left, done = list(statuses), threading.Event()

        def next_status():
            if len(left) == 1:
                done.set()
            return SimpleNamespace(applications={"app": left.pop(0)})

        monkeypatch.setattr(app_status, "serve", SimpleNamespace(status=next_status))
        app_status.follow("app", done, needs_every_replica)

    monkeypatch.setattr(app_status, "POLL_EVERY_S", 0)
    monkeypatch.setattr(app_status, "engine_state", lambda app: {})
    return run


def failing(*pids):
    return [status({"STARTING": 1}, "RuntimeError: no GPU", pid) for pid in pids]


def test_the_third_failed_start_in_a_row_is_the_end(follow):
    follow([*failing(1, 1, 1, 2, 2), status({"RUNNING": 1}), *failing(3, 4)])
    with pytest.raises(VlmtapError, match=r"^the engine did not start: no GPU$"):
        follow(failing(1, 2, 3))


def test_starts_that_are_killed_count_although_their_reports_are_equal(follow, monkeypatch):
    killed = status({"STARTING": 1})
    killed.deployments["engine"].message = "A replica failed to start. Error:\nActorDiedError()"
    starting = iter("aaabbb" + "abcd")
    monkeypatch.setattr(app_status, "_replica_actors", lambda *_: {next(starting)})
    follow([killed] * 6)
    with pytest.raises(VlmtapError, match="its process died"):
        follow([killed] * 4)


def test_a_service_goes_on_with_its_other_engines_and_a_job_does_not(follow, caplog):
    changed = [status({"RUNNING": 1}, "vlmtap.errors.UsageError: changed", pid) for pid in range(5)]
    follow(changed)
    assert caplog.messages == ["Trying again, because the engine did not start: changed"]
    with pytest.raises(UsageError, match="changed"):
        follow(changed, needs_every_replica=True)


def test_a_start_that_serve_does_not_try_again_is_the_end(follow):
    with pytest.raises(VlmtapError, match="no GPU"):
        follow([status({}, "RuntimeError: no GPU")] * 20)


def test_a_deleted_application_is_the_end(follow):
    with pytest.raises(VlmtapError, match="'app' was deleted"):
        follow([None])


def test_serve_s_own_failure_is_told(follow, caplog):
    follow([status({}, app="DEPLOY_FAILED")])
    assert "Serve could not deploy the engine: no reason" in caplog.text
