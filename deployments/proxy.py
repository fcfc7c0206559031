"""Reads and sets the addresses on which Serve listens, where its public interface cannot."""

from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil
import ray
from ray._common.network_utils import build_address
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica
from ray.serve.context import _get_global_client


def proxy_host() -> str | None:
    """The address on which this cluster's Serve takes HTTP requests, or None if Serve is not running."""
    if not ray.is_initialized() or not (client := _get_global_client(raise_if_no_controller_running=False)):
        return None
    return client.http_config.host or "0.0.0.0"


def cluster_started_by_serve_run() -> bool:
    """Whether `serve run` started this worker's cluster, which then has that shell's environment."""
    for parent in psutil.Process().parents():
        with suppress(psutil.Error):  # It has ended, or is another user's.
            if ("serve", "run") in pairwise(Path(word).name for word in parent.cmdline()[:3]):
                return True
    return False


def keep_to_loopback() -> None:
    """Keeps a replica's gRPC port on loopback in a private cluster. Call it from the constructor.

    Serve would otherwise open the port on every interface.
    """
    address = ray.util.get_node_ip_address()
    if address in ("127.0.0.1", "::1"):
        local = build_address(address, 0)
        replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(server, local)
