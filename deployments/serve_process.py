"""A correction to the process in which Serve runs a replica. Its constructor applies it."""

import ray
from ray._common.network_utils import build_address
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica


def keep_to_loopback() -> None:
    """After the constructor, Serve opens a gRPC port on every interface. It has no setting for that."""
    address = ray.util.get_node_ip_address()
    if address in ("127.0.0.1", "::1"):
        local = build_address(address, 0)
        replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(server, local)
