"""CPU time a row in each kind of process of a running job."""

import os
import pty
import re
import sys
import termios
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

ENGINE, REPLICA, REST = "engine", "replica", "driver and Ray"
_ROLES = {
    "ray::ServeReplica": REPLICA,
    "VLLM::": ENGINE,
    "vlmtap::Preparer": "preparers",
    "Feeder": "feeders",
}
ROLES = (REPLICA, "preparers", "feeders", REST, ENGINE)
_PROGRESS = re.compile(r"([\d,]+)/[\d,]+ rows")
_WARM_UP_S, _SETTLE_S, _IDLE_S = 10, 8, 10


def measure(
    corpus: Path, model: Path, store: Path, seconds: float
) -> tuple[dict[str, float], dict[str, float]]:
    """CPU seconds a row by role: in all, and less what the job spends while its engine is stopped."""
    ours, theirs = pty.openpty()  # On a terminal, the progress line changes every two seconds.
    termios.tcsetwinsize(theirs, (24, 160))
    command = [sys.executable, "-m", "vlmtap", "extract", corpus, store, "--model", model]
    driver = psutil.Popen(command, stdout=theirs, stderr=theirs, env=os.environ | {"RAY_ADDRESS": "local"})
    os.close(theirs)
    try:
        rows, times, usages = zip(*_samples(driver, ours, seconds), strict=True)
        idle = _idle_rates(driver)
    finally:
        driver.terminate()
        driver.wait()
        os.close(ours)
    wall = np.polyfit(rows, times, 1)[0]
    busy = {role: np.polyfit(rows, [usage[role] for usage in usages], 1)[0] for role in ROLES}
    return busy, {role: busy[role] - idle[role] * wall for role in ROLES}


def _samples(
    driver: psutil.Process, terminal: int, seconds: float
) -> Iterator[tuple[int, float, Counter[str]]]:
    done, began, said = 0, None, ""
    while began is None or time.monotonic() < began + seconds:
        try:
            said = said[-2000:] + os.read(terminal, 1 << 16).decode(errors="replace")
        except OSError:
            sys.exit(f"the job ended before it was measured; give it more --images\n{said}")
        rows = max((int(count.replace(",", "")) for count in _PROGRESS.findall(said)), default=0)
        if rows > done:
            done, began = rows, began or time.monotonic() + _WARM_UP_S
            if time.monotonic() > began:
                yield rows, time.monotonic(), _usage(driver)


def _idle_rates(driver: psutil.Process) -> dict[str, float]:
    engines = [process for role, process in _processes(driver) if role == ENGINE]
    if not engines:
        sys.exit("the job has no engine process to stop, so its idle cost is unknown")
    for process in engines:
        process.suspend()
    time.sleep(_SETTLE_S)
    before = _usage(driver)
    time.sleep(_IDLE_S)
    after = _usage(driver)
    for process in engines:
        process.resume()
    return {role: (after[role] - before[role]) / _IDLE_S for role in ROLES}


def _usage(driver: psutil.Process) -> Counter[str]:
    seconds: Counter[str] = Counter()
    for role, process in _processes(driver):
        with suppress(psutil.NoSuchProcess):
            seconds[role] += sum(process.cpu_times()[:4])
    return seconds


def _processes(driver: psutil.Process) -> Iterator[tuple[str, psutil.Process]]:
    for process in [driver, *driver.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            title = " ".join(process.cmdline())
            yield next((role for mark, role in _ROLES.items() if mark in title), REST), process
