"""The speed of `vlmtap.stream` from a service against the same engine's `map`, and the trainer's memory."""

import argparse
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

import vlmtap

TAP = "h=layer.0:image"
_WARM_UP_ROWS = 8
_TOKENS_PER_ROW = 576


def map_speed(model: Path, warm_up: Path, corpus: Path) -> float:
    with vlmtap.load(model, taps=TAP) as engine:
        list(engine.map(sorted(warm_up.iterdir())))
        started = time.perf_counter()
        tokens = sum(len(record.features["h"]) for record in engine.map(sorted(corpus.iterdir())))
        return tokens / (time.perf_counter() - started)


def read_stream(url: str, corpus: Path, rows: int, buffer_bytes: int) -> tuple[float, float, float]:
    """Read an epoch in this process. Return token rows a second, peak MiB, and CPU seconds for each row."""
    stream = vlmtap.stream(corpus, url, tap=TAP, limit=rows, batch_size=1024, buffer_bytes=buffer_bytes)
    process, tokens, peak = psutil.Process(), 0, 0
    started, cpu = time.perf_counter(), time.process_time()
    for batch in stream:
        tokens, peak = tokens + len(batch["ids"]), max(peak, process.memory_info().rss)
    assert tokens == rows * _TOKENS_PER_ROW and not stream.failed
    return tokens / (time.perf_counter() - started), peak / 2**20, (time.process_time() - cpu) / rows


@contextmanager
def service(model: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "vlmtap", "serve", f"--model={model}", f"--tap={TAP}", f"--port={port}"]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(command, env=os.environ | {"RAY_ADDRESS": "local"}) as server:
        try:
            while not is_ready(url):
                if server.poll() is not None:
                    sys.exit("the service did not start")
                time.sleep(0.5)
            yield url
        finally:
            server.terminate()


def is_ready(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/healthz").is_success
    return False


def main() -> None:
    # Imported here, so that the trainer's processes do not hold transformers.
    from benchmarks.host.hollow import hollow
    from benchmarks.speed.inputs import fresh_images

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument(
        "--rows", type=int, default=16, help="of the short run; the long one has ten times more"
    )
    parser.add_argument("--buffer-mib", type=int, default=48, help="less than the short run's features")
    args = parser.parse_args()
    rows, buffer_bytes = args.rows, args.buffer_mib << 20
    processes = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as temporary, processes:
        folder = Path(temporary)
        model = hollow("llava", folder / "model", args.width)
        counts = {"warm-up": _WARM_UP_ROWS, "map": 4 * rows, "short": rows, "long": 10 * rows}
        corpora = {name: fresh_images(folder / name, count) for name, count in counts.items()}
        mapped = map_speed(model, corpora["warm-up"], corpora["map"])
        with service(model) as url:
            (_, short_mib, _), (streamed, long_mib, cpu) = (
                processes.submit(read_stream, url, corpora[name], counts[name], buffer_bytes).result()
                for name in ("short", "long")
            )
    print(f"Token rows a second: map {mapped:,.0f}, stream {streamed:,.0f}, ratio {streamed / mapped:.2f}")
    print(
        f"The trainer's peak MiB: {short_mib:,.0f} for {rows} rows, {long_mib:,.0f} for {10 * rows}, "
        f"ratio {long_mib / short_mib:.2f}"
    )
    print(f"The trainer's CPU time for each row: {1000 * cpu:.1f} ms")


if __name__ == "__main__":
    main()
