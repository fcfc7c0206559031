"""Each contender lives in a process tree of its own, which is suspended while another one runs."""

import importlib
import os
import re
import subprocess
import sys
import time
import traceback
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


class ContenderError(Exception):
    pass


class Contender:
    def __init__(self, kind: str, log: Path, python: str = sys.executable, **arguments: Any) -> None:
        """`kind` is `module.Class` in this package."""
        self._log = log
        self._pipe, theirs = Pipe()
        with theirs, open(log, "w") as file:
            command = [python, "-m", __name__, str(theirs.fileno())]
            self._process = psutil.Popen(
                command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )
        self._ask(kind, arguments)

    def run(self, workload: Workload, folder: Path, **attributes: Any) -> tuple[float, list[Output]]:
        file = self._log.with_suffix(".pt")
        seconds = self._ask(workload, folder, file, attributes)
        outputs = [Output(*fields) for fields in torch.load(file)]
        file.unlink()
        return seconds, outputs

    def stop(self) -> None:
        self._signal("kill")
        self._process.wait()

    def _ask(self, *message: Any) -> Any:
        with self._awake():
            self._pipe.send(message)
            with suppress(EOFError):
                if (answer := self._pipe.recv()) is not None:
                    return answer
        self.stop()
        causes = re.findall(r"\b\w+(?:Error|Exception): .+", self._log.read_text())
        raise ContenderError(causes[0][:200] if causes else "its process died")

    @contextmanager
    def _awake(self) -> Iterator[None]:
        self._signal("resume")
        yield
        self._signal("suspend")

    def _signal(self, method: str) -> None:
        with suppress(psutil.NoSuchProcess):
            for process in [self._process, *self._process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    getattr(process, method)()


def _serve(pipe: Connection) -> None:
    kind, arguments = pipe.recv()
    module, name = kind.split(".")
    contender = getattr(importlib.import_module(f"benchmarks.speed.{module}"), name)(**arguments)
    pipe.send(True)
    while True:
        workload, folder, file, attributes = pipe.recv()
        vars(contender).update(attributes)
        if hasattr(contender, "run_folder"):
            seconds, outputs = contender.run_folder(workload, folder)
        else:
            images = [PIL.Image.open(path).convert("RGB") for path in sorted(folder.iterdir())]
            started = time.perf_counter()
            outputs = contender.run(workload, images)
            seconds = time.perf_counter() - started
        torch.save([tuple(output) for output in outputs], file)
        pipe.send(seconds)


if __name__ == "__main__":
    parent = Connection(int(sys.argv[1]))
    os.set_inheritable(parent.fileno(), False)
    try:
        _serve(parent)
    except Exception:
        traceback.print_exc()
        parent.send(None)
