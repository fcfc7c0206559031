"""The example, with two real torchrun ranks."""

import json
import socket
import subprocess
import sys
import threading

import psutil
import pytest
import torch

from tests.docs.pages import ROOT
from tests.streaming.backend import TAP, CountingBackend, corpus

COUNTS = [3, 19, 0, 14, -1, 6, 11, 30, 5, 12, 8]


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, *map(str, arguments)]
    return psutil.Popen(command, stdout=subprocess.PIPE, text=True)


@pytest.mark.full
def test_a_killed_run_resumes_to_the_same_weights(server, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (manifest := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, corpus(COUNTS))))

    def start(name):
        options = ["--tap", TAP, "--batch-size=8", "--latents=16", "--epochs=3", "--save-every=5"]
        example = ROOT / "examples/stream_autoencoder.py"
        return torchrun(example, manifest, server.url, *options, "--checkpoint", tmp_path / name)

    server.configure(CountingBackend(), max_requests=64)
    with start("whole.pt") as run:
        assert "Finished" in run.stdout.read() and run.wait() == 0

    killed = threading.Event()

    def kill_in_the_third_epoch(request):
        # Each rank's sample runs every row, and so does each epoch.
        if sum(one.id == "4" for one in server.backend.requests) > 4:
            for process in [] if killed.is_set() else [*run.children(recursive=True), run]:
                process.kill()
            killed.set()

    server.configure(CountingBackend(kill_in_the_third_epoch), max_requests=64)
    with start("parts.pt") as run:
        assert "Finished" not in run.stdout.read() and killed.is_set()
    with start("parts.pt") as run:
        assert run.stdout.read().startswith("Resuming epoch 1") and run.wait() == 0
    whole, parts = (torch.load(tmp_path / name) for name in ("whole.pt", "parts.pt"))
    assert whole["step"] == parts["step"]
    torch.testing.assert_close(parts["model"], whole["model"], rtol=0, atol=0)
