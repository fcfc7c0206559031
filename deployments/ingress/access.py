"""Who may call the service: its key, and the checks that keep other sites' pages out."""

import hmac
import ipaddress
import socket
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from fastapi import Request
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from vlmtap.deployments.service_settings import ServiceSettings
from vlmtap.io.addresses import DEFAULT_PORTS, is_loopback


def check_caller(http: Request, settings: ServiceSettings) -> None:
    if _is_from_another_site(http, settings):
        raise HTTPException(403, "pages of other sites may not call the service; use its own page, at /")
    if settings.api_key is None:
        _check_host(http.headers, settings)
    else:
        _check_key(http.headers, settings.api_key)


def _is_from_another_site(http: Request, settings: ServiceSettings) -> bool:
    """Whether a page of another site made the browser send this request.

    Any page can make its visitor's browser post a form to an address that only the visitor can reach.
    """
    # This header stays right behind a proxy, but browsers send it only over HTTPS and to localhost.
    site, origin = http.headers.get("sec-fetch-site"), http.headers.get("origin")
    if site in ("cross-site", "same-site") and http.method == "POST":
        return True
    if site == "same-origin" or origin is None:
        return False
    name, port = _name_and_port(origin)
    own = _name_and_port(f"{origin.partition(':')[0]}://{http.headers.get('host', '')}")
    return not name or not ((name, port) == own or _is_listed(name, settings))


def _check_host(headers: Headers, settings: ServiceSettings) -> None:
    """A site can point its own name at the service's address, and its pages then pass for the service's.

    Such a page has no key, so only a service without one needs this check.
    """
    if (host := headers.get("host")) is None:  # A browser always sends it.
        return
    name, _ = _name_and_port(f"http://{host}")
    own = (settings.host.lower(), socket.gethostname().lower())
    if not (_is_address(name) or is_loopback(name) or name in own or _is_listed(name, settings)):
        raise HTTPException(
            403,
            f"a service without an API key does not answer to the name {name[:200]!r}; "
            "use its address, or start it with a key or with --server-name",
        )


def _check_key(headers: Headers, api_key: str) -> None:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(token.encode("latin-1"), api_key.encode()):
        raise HTTPException(
            401,
            "the API key is missing or wrong; send it as `Authorization: Bearer KEY`",
            {"WWW-Authenticate": "Bearer"},
        )


def _name_and_port(url: str) -> tuple[str, int | None]:
    """Returns a URL's host and port. The host is empty if the URL is malformed, like the origin `null`."""
    try:
        parts = urlsplit(url)
        return (parts.hostname or "").removesuffix("."), parts.port or DEFAULT_PORTS.get(parts.scheme)
    except ValueError:
        return "", None


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _is_listed(name: str, settings: ServiceSettings) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in settings.server_names)
