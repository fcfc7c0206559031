"""The only code that touches vLLM. Importing this package does not import it."""

from vlmtap.actors.engine.engine import Engine

__all__ = ["Engine"]
