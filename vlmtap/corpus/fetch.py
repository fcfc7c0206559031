"""Import this from `vlmtap.io.fetch`."""

from vlmtap.io.fetch import fetch

__all__ = ["fetch"]
