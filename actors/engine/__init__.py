"""The replica's side: admission, orders and assembly. Importing this package does not import vLLM."""

from vlmtap.actors.engine.engine import Engine

__all__ = ["Engine"]
