"""Measure a running service's capacity, offer it ten times that, and check every answer.

Exits with 1 unless each request got its unloaded answer or a clean refusal. Reads VLMTAP_API_KEY.
"""

import argparse
import asyncio
import base64
import io
import itertools
import json
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import aiohttp
import numpy as np
import psutil
from PIL import Image

# Which requests share a batch changes the rounding, so equal means within this relative error.
TOLERANCE = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 5e-2}
SAMPLE_SECONDS = 5


def make_body(number: int, side: int) -> bytes:
    """A request whose image and prompt are its own, so that a mixed-up answer shows."""
    body = {"id": str(number), "prompt": f"Describe picture {number}.", "taps": ["vector=final:prompt:mean"]}
    if side:
        colors = np.random.default_rng(number).integers(0, 256, (4, 4, 3), np.uint8)
        Image.fromarray(colors).resize((side, side)).save(file := io.BytesIO(), "JPEG")
        body["images"] = [base64.b64encode(file.getvalue()).decode()]
    return json.dumps(body).encode()


def vector_of(reply: dict) -> np.ndarray:
    return np.frombuffer(base64.b64decode(reply["features"]["vector"]["data"]), "<f4")


@dataclass
class Load:
    """Sends requests and judges their answers."""

    http: aiohttp.ClientSession
    bodies: list[bytes]
    expected: np.ndarray
    tolerance: float
    outcomes: Counter[str] = field(default_factory=Counter)
    seconds: dict[str, list[float]] = field(default_factory=dict)
    worst_error: float = 0

    async def send(self, turn: int) -> None:
        number, started = turn % len(self.bodies), time.monotonic()
        try:
            async with self.http.post("/v1/features", data=self.bodies[number]) as response:
                content = await response.read()
            if response.status == 200:
                outcome = "correct" if self._is_correct(number, json.loads(content)) else "WRONG ANSWER"
            elif response.status in (429, 503) and response.headers.get("Retry-After", "").isdecimal():
                outcome = "refused"
            else:
                outcome = f"STATUS {response.status}"
        except (aiohttp.ClientError, TimeoutError) as error:
            outcome = type(error).__name__
        self.outcomes[outcome] += 1
        self.seconds.setdefault(outcome, []).append(time.monotonic() - started)

    def _is_correct(self, number: int, reply: dict) -> bool:
        distances = np.linalg.norm(self.expected - vector_of(reply), axis=1)
        error = float(distances[number] / np.linalg.norm(self.expected[number]))
        self.worst_error = max(self.worst_error, error)
        return reply["id"] == str(number) and distances.argmin() == number and error <= self.tolerance


async def unloaded_answer(http: aiohttp.ClientSession, body: bytes) -> np.ndarray:
    async with http.post("/v1/features", data=body) as response:
        if response.status != 200:
            sys.exit(f"the idle service answered {response.status}: {await response.text()}")
        return vector_of(await response.json())


async def measure_capacity(load: Load, concurrency: int, seconds: float) -> float:
    """Correct answers a second, with the service kept just full."""
    turns, started = itertools.count(), time.monotonic()

    async def keep_busy() -> None:
        while time.monotonic() - started < seconds:
            await load.send(next(turns))

    await asyncio.gather(*(keep_busy() for _ in range(concurrency)))
    return load.outcomes["correct"] / (time.monotonic() - started)


async def offer(load: Load, rate: float, seconds: float) -> float:
    """Send on a schedule, whatever comes back. Returns the rate that this machine managed."""
    count, started = max(round(rate * seconds), 1), time.monotonic()
    async with asyncio.TaskGroup() as group:
        for turn in range(count):
            group.create_task(load.send(turn))
            await asyncio.sleep(started + (turn + 1) / rate - time.monotonic())
        return count / (time.monotonic() - started)


def service_root(url: str) -> psutil.Process | None:
    """The raylet above whatever listens at `url`, if that is on this machine."""
    address = urlsplit(url)
    if address.hostname not in ("127.0.0.1", "localhost", "::1"):
        return None
    for connection in psutil.net_connections("tcp"):
        if connection.status == "LISTEN" and connection.laddr.port == address.port and connection.pid:
            listener = psutil.Process(connection.pid)
            return next((parent for parent in listener.parents() if parent.name() == "raylet"), listener)
    return None


def resident_megabytes(root: psutil.Process) -> Iterator[tuple[str, int]]:
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.Error):
            title = " ".join(process.cmdline()[:1])
            role = next((role for role in ("proxy", "ingress", "engine") if role in title.lower()), "other")
            yield role, process.memory_info().rss // 1_000_000


async def report_progress(load: Load, root: psutil.Process | None) -> None:
    roles = ("proxy", "ingress", "engine", "other") if root else ()
    print("".join(f"{name:>12}" for name in ("seconds", "correct", "refused", *(f"{r} MB" for r in roles))))
    started = time.monotonic()
    while True:
        memory: Counter[str] = Counter()
        for role, size in await asyncio.to_thread(list, resident_megabytes(root)) if root else ():
            memory[role] += size
        counts = (round(time.monotonic() - started), load.outcomes["correct"], load.outcomes["refused"])
        print("".join(f"{value:>12}" for value in (*counts, *(memory[role] for role in roles))), flush=True)
        await asyncio.sleep(SAMPLE_SECONDS)


async def run(args: argparse.Namespace) -> bool:
    key = os.environ.get("VLMTAP_API_KEY")
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    connector, timeout = aiohttp.TCPConnector(limit=0, keepalive_timeout=2), aiohttp.ClientTimeout(600)
    async with aiohttp.ClientSession(args.url, headers=headers, connector=connector, timeout=timeout) as http:
        bodies = [make_body(number, args.image_side) for number in range(args.distinct)]
        expected = np.stack([await unloaded_answer(http, body) for body in bodies])
        about = await (await http.get("/v1/taps")).json()
        full, overload = (Load(http, bodies, expected, TOLERANCE[about["dtype"]]) for _ in range(2))

        capacity = await measure_capacity(full, about["limits"]["max_requests"], args.seconds / 3)
        print(f"{about['model']}: capacity {capacity:.2f} requests/s, from {dict(full.outcomes)}")
        if not capacity:
            return False
        if (root := service_root(args.url)) is None:
            print("The service's processes are not visible from here, so their memory is left out.")
        reporting = asyncio.create_task(report_progress(overload, root))
        offered = await offer(overload, args.factor * capacity, args.seconds)
        reporting.cancel()

    print(f"offered {offered:.1f} requests/s, {offered / capacity:.1f} times the capacity")
    for outcome, seconds in overload.seconds.items():
        median, tail = np.percentile(seconds, [50, 99])
        print(f"{outcome}: {len(seconds)}, median {median:.3f} s, 99th percentile {tail:.3f} s")
    print(f"largest relative error {max(full.worst_error, overload.worst_error):.1e}")
    return set(full.outcomes + overload.outcomes) <= {"correct", "refused"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="such as http://127.0.0.1:8000")
    parser.add_argument("--factor", type=float, default=10, help="the load, as a multiple of the capacity")
    parser.add_argument("--seconds", type=float, default=60, help="how long the overload lasts")
    parser.add_argument("--distinct", type=int, default=16, help="different requests, sent in turn")
    parser.add_argument("--image-side", type=int, default=224, help="in pixels; 0 sends text alone")
    sys.exit(0 if asyncio.run(run(parser.parse_args())) else 1)


if __name__ == "__main__":
    main()
