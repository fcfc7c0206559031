"""From a user's model settings to a checkpoint that transformers and vLLM can load."""

from typing import Any

from transformers import CONFIG_MAPPING

from vlmtap.actors.checkpoints.cache import Conversion, cache_folder, write_metadata
from vlmtap.actors.checkpoints.checkpoint import Checkpoint
from vlmtap.actors.checkpoints.internvl import OriginalInternVL
from vlmtap.actors.checkpoints.joined import Joined
from vlmtap.actors.checkpoints.new_projector import MODEL_TYPES, NewProjector
from vlmtap.actors.checkpoints.original_llava import DECODERS, OriginalLlava
from vlmtap.actors.checkpoints.projector import ProjectorFile
from vlmtap.actors.checkpoints.source import Source
from vlmtap.actors.checkpoints.tarsier import Tarsier
from vlmtap.errors import UsageError
from vlmtap.settings import ModelSettings


def resolve_checkpoint(settings: ModelSettings) -> Checkpoint:
    """Pin the checkpoint and, if it needs converting, write all but its weights to the cache."""
    model = Source.find(settings.model, settings.revision)
    config = model.json("config.json")
    tower = _find_tower(settings, config)
    projector = None if settings.projector is None else ProjectorFile.find(settings.projector)
    identity = {"model": model.name, "revision": model.version()}
    if tower is not None:
        identity["vision_tower"] = tower.version()
    if projector is not None:
        identity["projector"] = projector.digest

    conversion = _conversion(model, config, tower, projector)
    if conversion is None:
        needs_code = "auto_map" in config and config.get("model_type") not in CONFIG_MAPPING
        if needs_code and not settings.trust_remote_code:
            raise UsageError(f"{model.name!r} runs its own Python code; allow that with --trust-remote-code")
        return Checkpoint(model.name, model.commit, identity)

    folder = cache_folder(identity, model.stamp(), tower and tower.stamp())
    write_metadata(conversion, folder)
    suppressed = Source(str(folder), None).json("generation_config.json").get("suppress_tokens") or ()
    return Checkpoint(str(folder), None, identity, tuple(suppressed), conversion)


def _architecture(config: dict[str, Any]) -> str:
    return (config.get("architectures") or [""])[0]


def _find_tower(settings: ModelSettings, config: dict[str, Any]) -> Source | None:
    if settings.vision_tower is not None:
        return Source.find(settings.vision_tower, role="vision tower")
    if _architecture(config) not in DECODERS:
        return None
    try:
        return Source.find(config["mm_vision_tower"], role="vision tower")
    except (KeyError, UsageError) as error:
        raise UsageError(
            f"cannot find mm_vision_tower={config.get('mm_vision_tower')!r} of {settings.model!r}; "
            "say where it is with --vision-tower"
        ) from error


def _conversion(
    model: Source, config: dict[str, Any], tower: Source | None, projector: ProjectorFile | None
) -> Conversion | None:
    architecture = _architecture(config)
    if tower is not None:
        if architecture in DECODERS:
            return OriginalLlava(model, tower, projector)
        if "vision_config" in config:
            raise UsageError(f"{model.name!r} has its own vision tower; drop --vision-tower")
        if projector is None:
            raise UsageError("--vision-tower needs --projector, which maps its features to the model's width")
        return Joined(model, tower, projector)
    if architecture == "TarsierForConditionalGeneration":
        return Tarsier(model, projector)
    if "mm_vision_tower" in config and "vision_config" not in config and "auto_map" not in config:
        raise UsageError(f"{architecture} cannot be converted; the LLaVAs that can are {', '.join(DECODERS)}")
    if projector is None:
        return OriginalInternVL(model) if architecture == "InternVLChatModel" else None
    if config.get("model_type") not in MODEL_TYPES:
        raise UsageError(
            f"--projector needs a LLaVA, or a language model and --vision-tower, not {architecture} alone"
        )
    return NewProjector(model, projector)
