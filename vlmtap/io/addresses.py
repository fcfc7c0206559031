"""Which hosts and network addresses a download may reach."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from urllib3.util import Url

DEFAULT_PORTS = {"http": 80, "https": 443}

# Clouds hand out a machine's credentials on link-local addresses, and on these: AWS's and Google's over
# IPv6, Alibaba's, and Azure's.
_METADATA_SERVICES = tuple(
    map(ip_network, ("fd00:ec2::/32", "fd20:ce::254", "100.100.100.200", "168.63.129.16"))
)
_NAT64 = ip_network("64:ff9b::/96")


def is_allowed_host(url: Url, hosts: Sequence[str]) -> bool:
    """Whether the URL matches a HOST[:PORT] or *.DOMAIN pattern. No port means the scheme's default."""
    if url.scheme not in DEFAULT_PORTS:
        return False
    port = DEFAULT_PORTS[url.scheme] if url.port is None else url.port
    spellings = [f"{url.host}:{port}", *([str(url.host)] if port == DEFAULT_PORTS[url.scheme] else [])]
    # The brackets of an IPv6 address would be read as a set of characters.
    patterns = [host.replace("[", "[[]") for host in hosts]
    return any(fnmatchcase(spelling, pattern) for spelling in spellings for pattern in patterns)


def is_loopback(host: str) -> bool:
    """Whether a name or address always means this machine. No name is looked up."""
    try:
        return _parsed(host.strip("[]")).is_loopback
    except ValueError:
        return f".{host.lower().removesuffix('.')}".endswith(".localhost")


def is_public(address: str) -> bool:
    return _parsed(address).is_global


def refusal(address: str, redirected_from_public: bool) -> str | None:
    """Why a download must not connect to this address, or None if it may."""
    parsed = _parsed(address)
    if parsed.is_link_local or any(parsed in network for network in _METADATA_SERVICES):
        return f"{address} is a link-local or metadata address, where clouds serve a machine's credentials"
    if redirected_from_public and not is_public(address):
        return f"a public server redirects to the private address {address}"
    return None


def _parsed(address: str) -> IPv4Address | IPv6Address:
    """Parse an address, and unwrap an IPv4 address that is written as IPv6."""
    parsed = ip_address(address)
    if isinstance(parsed, IPv4Address):
        return parsed
    if parsed in _NAT64:
        return IPv4Address(parsed.packed[-4:])
    return parsed.ipv4_mapped or parsed
