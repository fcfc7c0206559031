"""Where Serve listens. Its public interface neither says nor sets all of that."""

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


def keep_to_loopback() -> None:
    """For a replica's constructor to call, since Serve then opens a gRPC port on every interface."""
    address = ray.util.get_node_ip_address()
    if address in ("127.0.0.1", "::1"):
        local = build_address(address, 0)
        replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(server, local)
