"""The replica's side of an engine: it admits requests, plans their capture and builds their records.

Importing this package does not import vLLM.
"""

from vlmtap.actors.engine.engine import Engine

__all__ = ["Engine"]
