"""Time a shard's upload to SeaweedFS through a proxy that makes it as slow to reach as a real S3."""

import argparse
import os
import socket
import socketserver
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

import torch

from tests.seaweed import BUCKET, seaweed
from vlmtap.patching import environment, replaced
from vlmtap.store import Manifest, ShardTarget, ShardWriter, WriteSession, open_store
from vlmtap.store.backends import s3_upload
from vlmtap.types.record import Column, Record

COLUMN = Column("tokens", "layer.8:all", 4096, "bfloat16", one_row=False, per_token=True)
TOKENS = 256


class SlowLink(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, port: int, delay: float, bytes_a_second: float) -> None:
        super().__init__(("127.0.0.1", 0), Connection)
        self.port, self.delay, self.bytes_a_second = port, delay, bytes_a_second


class Connection(socketserver.BaseRequestHandler):
    server: SlowLink

    def handle(self) -> None:
        with socket.create_connection(("127.0.0.1", self.server.port)) as upstream, suppress(OSError):
            for end in (upstream, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self.pass_answers, args=(upstream,), daemon=True).start()
            due = 0.0
            while data := self.request.recv(1 << 20):
                if data.startswith((b"GET /", b"HEAD /", b"PUT /", b"POST /", b"DELETE /")):
                    due = time.monotonic() + self.server.delay
                due += len(data) / self.server.bytes_a_second
                time.sleep(max(due - time.monotonic(), 0))
                upstream.sendall(data)

    def pass_answers(self, upstream: socket.socket) -> None:
        with suppress(OSError):
            while data := upstream.recv(1 << 20):
                self.request.sendall(data)


def write_shard(target: ShardTarget, name: str, values: torch.Tensor, rows: int) -> float:
    """Megabytes a second, from the first row to the commit."""
    positions = torch.arange(TOKENS, dtype=torch.int32)
    taps = ({"tokens": values}, {"tokens": positions}, {"tokens": positions[:, None].repeat(1, 4)})
    ids = [f"{name}/{row}" for row in range(rows)]
    started, writer = time.perf_counter(), ShardWriter(target, ids)
    for row_id in ids:
        writer.write(Record(row_id, {}, *taps, [], [], ""))
    return writer.commit() / 1e6 / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=256, help="in a shard")
    parser.add_argument("--delay-ms", type=float, default=50, help="added to each request")
    parser.add_argument("--cap", type=float, default=25, help="megabytes a second for each connection")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    values = torch.randn(TOKENS, COLUMN.width).bfloat16()
    rows = (args.megabytes << 20) // values.nbytes
    speeds: dict[int, list[float]] = {1: [], s3_upload.PARTS_IN_FLIGHT: []}
    url = f"s3://{BUCKET}/upload"

    with tempfile.TemporaryDirectory() as folder, seaweed(Path(folder, "server")):
        link = SlowLink(urlsplit(os.environ["AWS_ENDPOINT_URL"]).port, args.delay_ms / 1e3, args.cap * 1e6)
        threading.Thread(target=link.serve_forever, daemon=True).start()
        with (
            environment({"AWS_ENDPOINT_URL": f"http://127.0.0.1:{link.server_address[1]}"}),
            WriteSession(url, Manifest({}, (COLUMN,))) as session,
        ):
            for number in range(args.rounds):
                for parts, found in speeds.items():
                    with replaced(s3_upload, "PARTS_IN_FLIGHT", parts):
                        found.append(write_shard(session.target, f"{number}-{parts}", values, rows))
        same = [torch.equal(record.features["tokens"], values) for record in open_store(url)]
    assert same == [True] * (rows * args.rounds * len(speeds))
    for parts, found in speeds.items():
        print(f"{parts} at a time: {median(found):6.1f} MB/s ({min(found):.1f} to {max(found):.1f})")
    serial, parallel = map(median, speeds.values())
    print(f"Parallel over serial: {parallel / serial:.1f}")


if __name__ == "__main__":
    main()
