"""Finds checkpoints, and converts those whose layout transformers and vLLM do not load.

A `Checkpoint` can be imported without transformers, so that a replica starts its engine's process sooner.
"""

from vlmtap.actors.checkpoints.checkpoint import Checkpoint

__all__ = ["Checkpoint"]
