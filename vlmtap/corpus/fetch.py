"""Import these from `vlmtap.io.fetch`."""

from vlmtap.io.fetch import fetch, known_size, needs_request

__all__ = ["fetch", "known_size", "needs_request"]
