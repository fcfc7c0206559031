"""The process that imports an engine's libraries ahead of time."""

import os
import subprocess
import sys
import time
from contextlib import closing
from multiprocessing import reduction
from pathlib import Path

import psutil
import pytest

from vlmtap.actors import preloaded

pytestmark = pytest.mark.cluster

ORPHANING = """
import os, time
from vlmtap.actors import preloaded
core = preloaded.PreloadedProcess()
core.call(preloaded.end_with_parent)
core.call(time.sleep, 600)
print(core.process.pid, flush=True)
os._exit(0)
"""


class OnlyForMultiprocessing:
    """Like vLLM's config, if its class is a checkpoint's own code."""

    def __reduce__(self):
        raise TypeError("plain pickle cannot send this")


def note_variable(file, name):
    Path(file).write_text(os.environ[name])


def send_pid_and_hang(control):
    control.send(str(os.getpid()).encode())
    time.sleep(600)


def has_ended(pid):
    for _ in range(600):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.2)
    return False


def test_calls_see_the_environment_of_their_time_and_closing_ends_the_forks(tmp_path, monkeypatch):
    reduction.register(OnlyForMultiprocessing, lambda _: (str, ("LATE",)))
    with closing(preloaded.PreloadedProcess()) as core:
        monkeypatch.setenv("LATE", "set after the start")
        core.call(note_variable, tmp_path / "noted", OnlyForMultiprocessing())
        with core.fork(send_pid_and_hang) as control:
            fork = int(control.recv(32))
    assert (tmp_path / "noted").read_text() == "set after the start"
    assert has_ended(fork)


def test_it_ends_with_its_parent():
    with subprocess.Popen([sys.executable, "-c", ORPHANING], stdout=subprocess.PIPE) as parent:
        assert has_ended(int(parent.stdout.readline()))
