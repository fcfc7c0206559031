"""Resolves a user's model settings to a checkpoint that transformers and vLLM can load."""

import hashlib
import json
from dataclasses import replace
from typing import Any

from transformers import CONFIG_MAPPING

from vlmtap.actors.checkpoints.cache import Conversion, cache_folder, write_metadata
from vlmtap.actors.checkpoints.checkpoint import Checkpoint, Pooler
from vlmtap.actors.checkpoints.completeness import uses_default_loader
from vlmtap.actors.checkpoints.convert import chat_templates
from vlmtap.actors.checkpoints.convert.internvl import OriginalInternVL
from vlmtap.actors.checkpoints.convert.joined import JoinedLlava
from vlmtap.actors.checkpoints.convert.new_projector import MODEL_TYPES, NewProjector
from vlmtap.actors.checkpoints.convert.original_llava import DECODERS, OriginalLlava
from vlmtap.actors.checkpoints.convert.own_head import CLASSIFIER_HEAD
from vlmtap.actors.checkpoints.convert.projector import ProjectorFile
from vlmtap.actors.checkpoints.convert.tarsier import TarsierCheckpoint
from vlmtap.actors.checkpoints.convert.unwrapped import CLASSIFIER_SUFFIX, UnwrappedModel, find_wrapped
from vlmtap.actors.checkpoints.embedding.detect import find_embedder
from vlmtap.actors.checkpoints.fingerprint import (
    FileFingerprint,
    adapter_files,
    argument_files,
    fetch_optional_files,
    model_files,
    single_file,
    tower_files,
)
from vlmtap.actors.checkpoints.lora.adapter import MERGE_IT_YOURSELF, NO_ADAPTER, Adapter, is_adapter
from vlmtap.actors.checkpoints.lora.merged import MergedAdapter
from vlmtap.actors.checkpoints.lora.without_adapter import WithoutAdapter
from vlmtap.actors.checkpoints.score.detect import find_scorer
from vlmtap.actors.checkpoints.source import ADAPTER_CONFIG, ModelSource
from vlmtap.errors import UsageError
from vlmtap.types.settings import EngineSettings, ModelSettings


def resolve_checkpoint(settings: ModelSettings, recorded: dict[str, Any] | None = None) -> Checkpoint:
    """Pin the checkpoint's revision and, if it needs converting, cache everything but its weights.

    `recorded` is the identity of an existing store or service, whose hub commits are reused. Its `branch` is
    the revision that was asked for then. Asking for any other revision but the default one means another
    model.
    """
    recorded = recorded or {}
    model, adapter = _find_model(settings, recorded)
    config = model.json("config.json")
    fetch_optional_files(model)
    tower = _find_tower(settings, config, recorded.get("vision_tower"))
    projector = None if settings.projector is None else ProjectorFile.find(settings.projector)

    runs_own_code = "auto_map" in config and (settings.trust_remote_code or _needs_own_code(config))
    conversion = _conversion(model, config, tower, projector)
    unwrapped = conversion if isinstance(conversion, UnwrappedModel) else None
    if adapter is not None:
        if conversion is not unwrapped:
            raise UsageError(
                f"an adapter's base must load unconverted, and {model.name!r} as given here does not; "
                f"{MERGE_IT_YOURSELF}"
            )
        has_head = _architecture(config).endswith(CLASSIFIER_SUFFIX) or (unwrapped and unwrapped.head_layers)
        if adapter.config.get("task_type") == "SEQ_CLS" and not has_head:  # The adapter brings the head.
            unwrapped = UnwrappedModel(model, CLASSIFIER_HEAD)
        conversion = MergedAdapter(model, adapter, unwrapped)
    elif conversion is None and model.has(ADAPTER_CONFIG):
        if runs_own_code:
            raise UsageError(
                f"{model.name!r} runs its own Python code, so it is loaded together with the adapter beside "
                "it; copy the folder without its adapter_* files, and pass the copy as --model"
            )
        conversion = WithoutAdapter(model)
    sources = _local_files(settings, model, tower, projector, converted=conversion is not None)
    identity: dict[str, Any] = {"model": model.name, "revision": model.commit or _digest(sources["model"])}
    if tower is not None:
        identity["vision_tower"] = tower.commit or _digest(sources["vision_tower"])
    if projector is not None:
        identity["projector"] = projector.digest
    if _has_revised_conversation(conversion):
        identity["conversation_version"] = chat_templates.VERSION
    if adapter is not None:
        if adapter.source.commit is None:
            sources["adapter"] = adapter_files(adapter.source.name)
        version = adapter.source.commit or _digest(sources["adapter"])
        identity |= {"adapter": adapter.source.name, "adapter_revision": version}
    plain = uses_default_loader(_engine_args(settings))
    published = list(dict.fromkeys([adapter.source, model] if adapter else [model]))
    if conversion is None:
        if _needs_own_code(config) and not settings.trust_remote_code:
            raise UsageError(f"{model.name!r} runs its own Python code; allow that with --trust-remote-code")
        return Checkpoint(
            model.name,
            model.commit,
            identity,
            sources=sources,
            checks_weights=plain and not runs_own_code,
            pooler=_find_pooler(published, config, model, None),
        )

    folder = cache_folder(
        identity, _stamp(model, sources.get("model")), _stamp(tower, sources.get("vision_tower"))
    )
    checkpoint = Checkpoint(
        str(folder),
        None,
        identity,
        conversion=conversion,
        sources=sources,
        checks_weights=plain
        and not (runs_own_code and isinstance(conversion, MergedAdapter) and not unwrapped),
    )
    write_metadata(conversion, folder, checkpoint.check_unchanged)
    converted = ModelSource(str(folder), None)
    checkpoint = replace(checkpoint, pooler=_find_pooler(published, config, converted, unwrapped))
    if isinstance(conversion, MergedAdapter | WithoutAdapter):  # It samples as the model itself does.
        return checkpoint
    suppressed = converted.json("generation_config.json").get("suppress_tokens") or ()
    return replace(checkpoint, suppress_tokens=tuple(suppressed))


def _find_pooler(
    published: list[ModelSource],
    config: dict[str, Any],
    loaded: ModelSource,
    unwrapped: UnwrappedModel | None,
) -> Pooler:
    """Find the score or the embedding that the files of the adapter or the model, `published`, define."""
    scorer = find_scorer(published, config, loaded, unwrapped.head_layers if unwrapped else ())
    return scorer or find_embedder(published, config, loaded.name)


def _find_model(settings: ModelSettings, recorded: dict[str, Any]) -> tuple[ModelSource, Adapter | None]:
    """Find the base model and any adapter. `revision` applies to `model`, which may name an adapter."""
    kept = recorded if settings.revision in (None, "main", recorded.get("branch")) else {}
    if settings.adapter not in (None, NO_ADAPTER):
        source = ModelSource.find(
            str(settings.adapter),
            settings.revision if settings.adapter == settings.model else None,
            role="adapter",
            recorded=recorded.get("adapter_revision"),
        )
        adapter = Adapter.read(source)
        revision = settings.revision or adapter.revision_of(settings.model)
        model = ModelSource.find(settings.model, revision, recorded=kept.get("revision"))
        if is_adapter(model):
            raise UsageError(f"{settings.model!r} is an adapter too; with --adapter, --model names the base")
        return model, adapter
    commit = kept.get("adapter_revision" if settings.model == recorded.get("adapter") else "revision")
    model = ModelSource.find(settings.model, settings.revision, recorded=commit)
    if is_adapter(model):
        if settings.adapter == NO_ADAPTER:
            raise UsageError(f"{settings.model!r} is an adapter alone; for its base, name that with --model")
        adapter = Adapter.read(model)
        base = adapter.find_base(recorded.get("revision"))
        if base.has(ADAPTER_CONFIG) and recorded.get("adapter") != model.name:
            raise UsageError(
                f"{base.name!r}, the base of {settings.model!r}, holds another adapter; to leave that one "
                f"out, use --model {base.name} --adapter {settings.model}, or else {MERGE_IT_YOURSELF}"
            )
        return base, adapter
    recorded_alone = recorded.get("model") == model.name and "adapter" not in recorded
    if model.has(ADAPTER_CONFIG) and settings.adapter is None and not recorded_alone:
        raise UsageError(
            f"{settings.model!r} holds both a whole model and an adapter; add --adapter {settings.model} "
            f"to merge the adapter into that model, or --adapter {NO_ADAPTER} if it is merged already "
            "or not wanted"
        )
    return model, None


def _needs_own_code(config: dict[str, Any]) -> bool:
    return "auto_map" in config and config.get("model_type") not in CONFIG_MAPPING


def _has_revised_conversation(conversion: Conversion | None) -> bool:
    """Whether the model's chat template has had several versions, so that its stores must record one."""
    if isinstance(conversion, JoinedLlava):
        return not conversion.has_own_template()
    if isinstance(conversion, OriginalInternVL):
        return conversion.has_own_system_message()
    return isinstance(conversion, OriginalLlava | TarsierCheckpoint)


def _engine_args(settings: ModelSettings) -> dict[str, Any]:
    return settings.engine_args if isinstance(settings, EngineSettings) else {}


def _digest(files: FileFingerprint) -> str:
    return hashlib.sha256(json.dumps(files.digests).encode()).hexdigest()[:40]


def _local_files(
    settings: ModelSettings,
    model: ModelSource,
    tower: ModelSource | None,
    projector: ProjectorFile | None,
    converted: bool,
) -> dict[str, FileFingerprint]:
    engine_args = _engine_args(settings)
    sources = argument_files(engine_args)
    if model.commit is None:
        sources["model"] = model_files(
            model.name,
            converted=converted,
            load_format=str(engine_args.get("load_format", "auto")).lower(),
        )
    if tower is not None and tower.commit is None:
        sources["vision_tower"] = tower_files(tower.name)
    if projector is not None:
        sources["projector"] = single_file(projector.path)
    return sources


def _stamp(source: ModelSource | None, files: FileFingerprint | None) -> object:
    return source and (source.name, source.commit, list(files.digests.items()) if files else [])


def _architecture(config: dict[str, Any]) -> str:
    return (config.get("architectures") or [""])[0]


def _find_tower(settings: ModelSettings, config: dict[str, Any], recorded: str | None) -> ModelSource | None:
    if settings.vision_tower is not None:
        return ModelSource.find(settings.vision_tower, role="vision tower", recorded=recorded)
    if _architecture(config) not in DECODERS:
        return None
    try:
        return ModelSource.find(config["mm_vision_tower"], role="vision tower", recorded=recorded)
    except (KeyError, UsageError) as error:
        raise UsageError(
            f"cannot find mm_vision_tower={config.get('mm_vision_tower')!r} of {settings.model!r}; "
            "say where it is with --vision-tower"
        ) from error


def _conversion(
    model: ModelSource, config: dict[str, Any], tower: ModelSource | None, projector: ProjectorFile | None
) -> Conversion | None:
    architecture = _architecture(config)
    if tower is not None:
        if architecture in DECODERS:
            return OriginalLlava(model, tower, projector)
        if "vision_config" in config:
            raise UsageError(f"{model.name!r} has its own vision tower; drop --vision-tower")
        if projector is None:
            raise UsageError("--vision-tower needs --projector, which maps its features to the model's width")
        return JoinedLlava(model, tower, projector)
    if architecture == "TarsierForConditionalGeneration":
        return TarsierCheckpoint(model, projector)
    if "mm_vision_tower" in config and "vision_config" not in config and "auto_map" not in config:
        raise UsageError(f"{architecture} cannot be converted; the LLaVAs that can are {', '.join(DECODERS)}")
    if projector is None and (unwrapped := find_wrapped(model, config)):
        return unwrapped
    if projector is None:
        return OriginalInternVL(model) if architecture == "InternVLChatModel" else None
    if config.get("model_type") not in MODEL_TYPES:
        raise UsageError(
            f"--projector needs a LLaVA, or a language model and --vision-tower, not {architecture} alone"
        )
    return NewProjector(model, projector)
