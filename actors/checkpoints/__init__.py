"""Finds checkpoints, and converts those whose layout transformers and vLLM do not load."""

from vlmtap.actors.checkpoints.checkpoint import Checkpoint
from vlmtap.actors.checkpoints.resolve import resolve_checkpoint

__all__ = ["Checkpoint", "resolve_checkpoint"]
