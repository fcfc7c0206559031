"""Each contender lives in a process tree of its own, which is suspended while another one runs."""

import importlib
import os
import re
import subprocess
import sys
import time
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import PIL.Image
import psutil
import torch

from benchmarks.speed.workloads import Output, Workload

_TURN_S = 0.25


class ContenderError(Exception):
    pass


class Contender:
    def __init__(self, kind: str, log: Path, python: str = sys.executable, **arguments: Any) -> None:
        """`kind` is `module.Class` in this package. It starts in the background, until `ready` is called."""
        self._log = log
        self._pipe, theirs = Pipe()
        with theirs, open(log, "w") as file:
            command = [python, "-m", __name__, str(theirs.fileno())]
            self._process = psutil.Popen(
                command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )
        self._tree = [self._process]
        self._pipe.send((kind, arguments))
        self._starting = True

    def ready(self) -> None:
        if self._starting:
            self._starting = False
            self._answer()

    def run(self, workload: Workload, folder: Path, **attributes: Any) -> tuple[float, list[Output]]:
        self._begin(workload, folder, attributes)
        seconds = self._answer()
        return seconds, self._outputs()

    def stop(self) -> None:
        self._find_tree()
        self._signal("kill")
        self._process.wait()

    def _begin(self, workload: Workload, folder: Path, attributes: dict[str, Any]) -> None:
        """Have it decode the images, and set off as soon as it is woken."""
        self.ready()
        self._pipe.send((workload, folder, attributes))
        self._answer()
        self._pipe.send(True)

    def _turn(self) -> tuple[float, bool]:
        started = time.perf_counter()
        with self._awake():
            done = self._pipe.poll(_TURN_S)
        return time.perf_counter() - started, done

    def _outputs(self) -> list[Output]:
        self._pipe.send(file := self._log.with_suffix(".pt"))
        self._answer()
        outputs = [Output(*fields) for fields in torch.load(file)]
        file.unlink()
        return outputs

    def _answer(self) -> Any:
        with self._awake(), suppress(EOFError):
            answer = self._pipe.recv()
            self._find_tree()
            if answer is not None:
                return answer
        self.stop()
        causes = re.findall(r"\b\w+(?:Error|Exception): .+", self._log.read_text())
        raise ContenderError(causes[0][:200] if causes else f"its process died; see {self._log}")

    @contextmanager
    def _awake(self) -> Iterator[None]:
        self._signal("resume")
        yield
        self._signal("suspend")

    def _find_tree(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._tree = [self._process, *self._process.children(recursive=True)]

    def _signal(self, method: str) -> None:
        for process in self._tree:
            with suppress(psutil.NoSuchProcess):
                getattr(process, method)()


def in_turns(entries: dict[Contender, Workload], folder: Path) -> dict[Contender, tuple[float, list[Output]]]:
    """Each one's seconds and outputs. In short turns, all meet the same drift in the machine's speed."""
    if torch.cuda.is_available():  # A stopped process's kernels would run on.
        return {contender: contender.run(workload, folder) for contender, workload in entries.items()}
    for contender, workload in entries.items():
        contender._begin(workload, folder, {})
    seconds, waiting = dict.fromkeys(entries, 0.0), deque(entries)
    while waiting:
        contender = waiting.popleft()
        taken, done = contender._turn()
        seconds[contender] += taken
        if done:
            contender._answer()
        else:
            waiting.append(contender)
    return {contender: (seconds[contender], contender._outputs()) for contender in entries}


def _serve(pipe: Connection) -> None:
    kind, arguments = pipe.recv()
    module, name = kind.split(".")
    contender = getattr(importlib.import_module(f"benchmarks.speed.{module}"), name)(**arguments)
    while True:
        pipe.send(True)
        workload, folder, attributes = pipe.recv()
        vars(contender).update(attributes)
        whole_job = hasattr(contender, "run_folder")
        images = (
            [] if whole_job else [PIL.Image.open(path).convert("RGB") for path in sorted(folder.iterdir())]
        )
        pipe.send(True)
        pipe.recv()
        if whole_job:
            seconds, outputs = contender.run_folder(workload, folder)
        else:
            started = time.perf_counter()
            outputs = contender.run(workload, images)
            seconds = time.perf_counter() - started
        pipe.send(seconds)
        torch.save([tuple(output) for output in outputs], pipe.recv())


if __name__ == "__main__":
    parent = Connection(int(sys.argv[1]))
    os.set_inheritable(parent.fileno(), False)
    try:
        _serve(parent)
    except Exception:
        traceback.print_exc()
        parent.send(None)
