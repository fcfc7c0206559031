"""From a user's model settings to a checkpoint that transformers and vLLM can load."""

from vlmtap.actors.checkpoints.checkpoint import Checkpoint
from vlmtap.actors.checkpoints.source import Source
from vlmtap.settings import ModelSettings


def resolve_checkpoint(settings: ModelSettings) -> Checkpoint:
    source = Source.find(settings.model, settings.revision)
    return Checkpoint(source.name, source.commit, {"model": source.name, "revision": source.commit})
