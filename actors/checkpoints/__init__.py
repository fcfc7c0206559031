"""Finds checkpoints, and converts those whose layout transformers and vLLM do not load."""

from vlmtap.actors.checkpoints.checkpoint import Checkpoint
from vlmtap.actors.checkpoints.resolve import resolve_checkpoint
from vlmtap.actors.checkpoints.vocabulary import check_vocabulary

__all__ = ["Checkpoint", "check_vocabulary", "resolve_checkpoint"]
