"""How the commands end, each on the cluster that it starts for itself."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.deployments.fakes import png

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(400)]

ROOT = Path(__file__).parents[2]


class Command:
    def __init__(self, notes):
        self._notes = notes

    def start(self, verb):
        (self._notes / "a.png").write_bytes(png())
        with socket.create_server(("127.0.0.1", 0)) as free:
            flags = {
                "serve": ["--port", str(free.getsockname()[1])],
                "extract": [self._notes / "*.png", self._notes / "out"],
            }
        words = [sys.executable, "-m", "tests.deployments.stand_in", self._notes, verb, *flags[verb]]
        own = {"RAY_ADDRESS": "local", "PYTHONPATH": str(ROOT), "STARTED_BY": str(self._notes)}
        with open(self._notes / "output", "w") as output:
            self.process = subprocess.Popen(
                [*words, "--model", "fake"],
                env=os.environ | own,
                stdout=output,
                stderr=output,
                # A shell's background jobs inherit an ignored SIGINT.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    def output(self):
        return (self._notes / "output").read_text()

    def wait_until(self, condition):
        while not condition():
            assert self.process.poll() is None, self.output()
            time.sleep(0.1)

    def processes(self):
        everyone = psutil.process_iter(["environ"])
        return [one for one in everyone if (one.info["environ"] or {}).get("STARTED_BY") == str(self._notes)]

    def ending(self):
        return self.process.wait(), self.output().splitlines()[-1], self.processes()


@pytest.fixture
def command(tmp_path):
    yield (command := Command(tmp_path))
    for process in command.processes():
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.mark.parametrize(
    ("verb", "number", "word"),
    [
        ("extract", signal.SIGTERM, "terminated"),
        pytest.param("extract", signal.SIGINT, "interrupted", marks=pytest.mark.full),
        pytest.param("serve", signal.SIGTERM, "terminated", marks=pytest.mark.full),
        pytest.param("serve", signal.SIGINT, "interrupted", marks=pytest.mark.full),
    ],
)
def test_a_signal_while_the_engine_starts(command, tmp_path, verb, number, word):
    (tmp_path / "hold").touch()
    command.start(verb)
    command.wait_until((tmp_path / "held").exists)
    command.process.send_signal(number)
    assert command.ending() == (128 + number, f"vlmtap: {word}", [])


@pytest.mark.full
def test_sigterm_is_the_good_end_of_a_running_service(command):
    command.start("serve")
    command.wait_until(lambda: "Serving at" in command.output())
    command.process.terminate()
    assert command.ending() == (0, "Stopped", [])


@pytest.mark.full
def test_a_service_that_cannot_restart_exits_with_the_cause(command, tmp_path):
    command.start("serve")
    command.wait_until(lambda: "Serving at" in command.output())
    (tmp_path / "changed").touch()
    (tmp_path / "core died").touch()
    assert command.ending() == (2, "vlmtap: the engine did not start: the weights changed", [])
    assert "Starting another engine, because the engine died: a kernel failed" in command.output()
    assert command.output().count("the weights") == 1
