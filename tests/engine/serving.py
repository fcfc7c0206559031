"""Runs `vlmtap serve` with a real engine."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager


@contextmanager
def serving(model, *flags):
    """Yield the service's URL, and check that it ends cleanly."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "vlmtap", "serve", "--model", model, "--port", str(port), *flags]
    environment = os.environ | {"RAY_ADDRESS": "local"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as service:
        try:
            assert service.stdout.readline().startswith("Serving at")
            yield f"http://127.0.0.1:{port}"
        finally:
            service.terminate()
    assert service.returncode == 0
