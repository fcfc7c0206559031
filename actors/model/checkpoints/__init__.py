"""Finds checkpoints, and converts those whose layout transformers and vLLM do not load."""

from vlmtap.actors.model.checkpoints.checkpoint import Checkpoint
from vlmtap.actors.model.checkpoints.resolve import resolve_checkpoint
from vlmtap.actors.model.checkpoints.vocabulary import check_vocabulary

__all__ = ["Checkpoint", "check_vocabulary", "resolve_checkpoint"]
