"""Rows a second of a job whose images are URLs on a slow local server, against the same images as files."""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks.host.hollow import hollow
from benchmarks.speed.inputs import fresh_images

_SHARD_ROWS = 100
"""Small shards, because the times at which they are written give the rate."""
_WARM_UP_SHARDS = 2


@contextmanager
def slow_server(folder: Path, delay: float) -> Iterator[str]:
    """Serves the folder, and waits `delay` seconds before each answer. Yields its URL."""

    class Handler(SimpleHTTPRequestHandler):
        protocol_version = "HTTP/1.1"  # It keeps connections open, as real servers do.
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            time.sleep(delay)
            super().do_GET()

        def log_message(self, *_: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), partial(Handler, directory=str(folder))) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def rows_a_second(images: list[str], model: Path, folder: Path, flags: list[str]) -> float:
    """Runs a whole job. Its start is left out of the rate."""
    folder.mkdir()
    manifest, store = folder / "images.csv", folder / "store"
    manifest.write_text("id,image\n" + "".join(f"{n},{image}\n" for n, image in enumerate(images)))
    command = [sys.executable, "-m", "vlmtap", "extract", manifest, store, "--model", model]
    environment = os.environ | {"RAY_ADDRESS": "local", "no_proxy": "127.0.0.1"}
    subprocess.run([*command, f"--batch-size={_SHARD_ROWS}", *flags], env=environment, check=True)
    shards = sorted(
        (file.stat().st_mtime, pq.read_metadata(file).num_rows) for file in store.glob("*.parquet")
    )
    times, rows = np.array(shards).T
    if rows.sum() != len(images):
        sys.exit(f"the job stored {rows.sum():.0f} of {len(images)} rows")
    return np.polyfit((times - times[0])[_WARM_UP_SHARDS:], rows.cumsum()[_WARM_UP_SHARDS:], 1)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to vlmtap extract.")
    parser.add_argument("--images", type=int, default=2000)
    parser.add_argument("--delay", type=float, default=0.1, help="seconds before the server answers")
    args, flags = parser.parse_known_args()
    if args.images < (fewest := _SHARD_ROWS * (_WARM_UP_SHARDS + 4)):
        parser.error(f"a rate needs at least {fewest} images")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        model = hollow("llava", folder / "model")
        files = sorted(fresh_images(folder / "images", args.images).iterdir())
        local = rows_a_second(list(map(str, files)), model, folder / "files", flags)
        with slow_server(folder / "images", args.delay) as url:
            remote = rows_a_second([f"{url}/{file.name}" for file in files], model, folder / "urls", flags)
    print("| Images from | Rows a second | ÷ local files |\n|---|---|---|")
    for name, rate in (("local files", local), (f"URLs, {1000 * args.delay:g} ms", remote)):
        print(f"| {name} | {rate:.1f} | {rate / local:.2f} |")


if __name__ == "__main__":
    main()
