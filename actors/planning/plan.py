"""Plans an engine: decides or refuses all that it can without loading weights or importing vLLM."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from vlmtap.actors.checkpoints import Checkpoint
from vlmtap.actors.checkpoints.source import ModelSource
from vlmtap.actors.families import Family, VisionFamily, find_family
from vlmtap.actors.planning.catalog import build_catalog, refuse_attention, with_recipe
from vlmtap.actors.planning.context_length import choose_context_length, rope_identity
from vlmtap.actors.planning.engine_args import (
    check_engine_args,
    check_engine_version,
    is_quantised,
    numeric_engine_args,
)
from vlmtap.actors.planning.hardware import runs_bfloat16
from vlmtap.actors.planning.load_scope import (
    LoadScope,
    choose_load_scope,
    restrict_catalog,
    with_edit_capacity,
)
from vlmtap.actors.planning.token_names import names_tokens, with_token_ids
from vlmtap.actors.planning.two_way_attention import check_attention
from vlmtap.errors import UsageError
from vlmtap.taps.heads import read_head
from vlmtap.types.engine_info import EngineInfo
from vlmtap.types.generation import TRANSFORMERS_DEFAULTS, GenerationConfig
from vlmtap.types.settings import DType, EditSettings, EngineSettings

_DEFAULT_BATCH_SIZE = {"gpu": 128, "cpu": 16}
_STEP_TOKENS = {"gpu": 8192, "cpu": 2048}


@dataclass(frozen=True)
class EnginePlan:
    """Everything that is needed to start an engine. It is made once and sent to each replica."""

    settings: EngineSettings
    gpu: bool
    info: EngineInfo
    source: Checkpoint
    load_scope: LoadScope
    quantised: bool = False
    """Its weights, activations or cache are rounded to fewer bits than its dtype has."""
    needs_verification: bool = False
    """The model has no family file, so it is compared with transformers before its first use."""
    shares_gpu: bool = False
    """The caller has other uses for the GPU, so the engine takes only the memory that it needs."""

    @property
    def ranks(self) -> int:
        return self.settings.tensor_parallel * self.settings.pipeline_parallel

    @property
    def step_tokens(self) -> int:
        """How many tokens of one prompt are sure to fit in a single step."""
        args = self.settings.engine_args
        budget = args.get("max_num_batched_tokens") or _STEP_TOKENS["gpu" if self.gpu else "cpu"]
        return min(budget, args.get("long_prefill_token_threshold") or budget)

    @property
    def checkpoint(self) -> str:
        return self.source.path

    def load_family(self) -> Family:
        return _load_family(self.source, self.settings)

    def load_processor(self, family: Family) -> Any:
        from transformers import AutoProcessor, AutoTokenizer

        return _load(AutoProcessor if family.takes_images else AutoTokenizer, self.source, self.settings)


def plan_engine(
    settings: EngineSettings,
    taps: Sequence[str] | None,
    generate: bool,
    *,
    gpu: bool,
    bfloat16: bool | None = None,
    recorded: dict[str, Any] | None = None,
    edit_settings: EditSettings | None = None,
    open_to_edits: bool = False,
) -> EnginePlan:
    """Plan an engine for these taps, or for any tap if `taps` is None.

    `recorded` holds the settings of a store that is being resumed, whose hub commits are then used.
    `bfloat16` says whether the engine's devices support it natively, for devices on another machine. With
    `open_to_edits`, requests may bring other edits than those in `edit_settings`.
    """
    from vlmtap.actors.checkpoints.resolve import resolve_checkpoint
    from vlmtap.actors.checkpoints.vocabulary import check_vocabulary

    edit_settings = (edit_settings or EditSettings()).loaded()
    paths = {name: path.expanduser().absolute() for name, path in settings.heads.items()}
    heads = {name: read_head(name, str(path)).shape() for name, path in paths.items()}
    check_engine_version()
    check_engine_args(settings.engine_args)
    source = resolve_checkpoint(settings, recorded)
    for name, path in source.pooler.heads.items():
        paths[name], heads[name] = Path(path), read_head(name, path).shape()
    settings = settings.model_copy(update={"heads": paths})
    family = _load_family(source, settings)
    check_attention(family)
    _check_ranks(family, settings)
    family.check(settings.tensor_parallel)
    check_vocabulary(source.path, source.revision, settings.trust_remote_code)
    _check_processor_args(family, source, settings)

    dtype = _choose_dtype(family, settings, gpu, bfloat16)
    catalog = build_catalog(family, settings.model, source.revision, dtype, heads)
    catalog = with_recipe(catalog, source.pooler, family)
    if settings.engine_args.get("kv_cache_dtype", "auto") not in ("auto", dtype):
        refuse_attention(catalog)
    bound = None if taps is None else catalog.bind(taps or [catalog.default_tap])
    if bound and names_tokens(bound):
        with_token_ids(bound, _load_tokenizer(source, settings), catalog.op_sizes.vocabulary)
    source = replace(
        source, needs_head=bound is not None and (generate or any(tap.reads_head for tap in bound))
    )
    edits = catalog.bind_edits(edit_settings.edits, edit_settings.tensors)
    load_scope = choose_load_scope(family, settings, bound, edits, edit_settings.tensors, generate, gpu)
    load_scope = with_edit_capacity(load_scope, catalog, edits, edit_settings.tensors, open_to_edits)
    catalog = restrict_catalog(catalog, load_scope)

    device = "gpu" if gpu else "cpu"
    max_tokens = choose_context_length(family.text_config, settings.engine_args.get("max_model_len"), gpu)
    needs_verification = not _has_family_file(family)
    generation = _generation_config(source, settings.engine_args)
    if generate and taps is not None:
        generation.check(max_new_tokens=1, temperature=0)
    identity = {
        **source.identity,
        "dtype": dtype,
        "processor_args": settings.processor_args,
        "engine_args": numeric_engine_args(settings.engine_args),
        **rope_identity(family.text_config, max_tokens),
    }
    if settings.white_level:
        identity["white_level"] = settings.white_level
    if needs_verification and settings.unverified:
        identity["unverified"] = True
    info = EngineInfo(
        catalog,
        identity,
        default_taps=tuple(taps or [catalog.default_tap]),
        max_tokens=max_tokens,
        can_generate=load_scope.decoder_blocks == catalog.block_counts["layer"],
        batch_size=settings.engine_args.get("max_num_seqs", _DEFAULT_BATCH_SIZE[device]),
        replicas=settings.max_replicas or settings.replicas,
        model_files=source.files,
        default_edit_settings=edit_settings,
        generation=generation,
    )
    quantised = is_quantised(family.config, settings.engine_args, dtype)
    return EnginePlan(settings, gpu, info, source, load_scope, quantised, needs_verification)


def _load(loader: Any, source: Checkpoint, settings: EngineSettings) -> Any:
    try:
        return loader.from_pretrained(
            source.path, revision=source.revision, trust_remote_code=settings.trust_remote_code
        )
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot load {settings.model}: {str(error).strip().splitlines()[0]}") from error


def _load_tokenizer(source: Checkpoint, settings: EngineSettings) -> Any:
    from transformers import AutoTokenizer

    return _load(AutoTokenizer, source, settings)


def _load_family(source: Checkpoint, settings: EngineSettings) -> Family:
    from transformers import AutoConfig

    return find_family(_load(AutoConfig, source, settings))


def _has_family_file(family: Family) -> bool:
    return type(family) is not Family or (family.table.known and not family.takes_images)


def _generation_config(source: Checkpoint, engine_args: dict[str, Any]) -> GenerationConfig:
    """Read the generation settings, applying the two engine arguments as vLLM's own server does."""
    config: dict[str, Any] = {}
    if (where := engine_args.get("generation_config", "auto")) != "vllm":
        files = (
            ModelSource(source.path, source.revision) if where == "auto" else ModelSource(str(where), None)
        )
        config = TRANSFORMERS_DEFAULTS | (files.json("generation_config.json") or files.json("config.json"))
    if source.suppress_tokens:
        config["suppress_tokens"] = source.suppress_tokens
    return GenerationConfig.from_dict(config | (engine_args.get("override_generation_config") or {}))


def _check_ranks(family: Family, settings: EngineSettings) -> None:
    """Refuse a tensor-parallel or pipeline-parallel size that does not fit the model."""
    text, ranks, stages = family.text_config, settings.tensor_parallel, settings.pipeline_parallel
    if not all(hasattr(text, size) for size in ("num_attention_heads", "num_hidden_layers", "hidden_size")):
        raise UsageError(f"{settings.model} is not a language model with a transformer decoder")
    heads = text.num_attention_heads
    shared = sorted({family.table.key_shape(index)[0] for index in range(text.num_hidden_layers)})
    tower = family.vision_heads if isinstance(family, VisionFamily) and family.splits_tower_heads else None
    valid = [
        count
        for count in range(1, heads + 1)
        if heads % count == 0
        and all(some % count == 0 or count % some == 0 for some in shared)
        and (tower or count) % count == 0
    ]
    if ranks not in valid:
        raise UsageError(
            f"{settings.model} has {heads} query heads and {' or '.join(map(str, shared))} KV heads"
            + (f", and {tower} in its tower" if tower else "")
            + f", which {ranks} tensor-parallel ranks cannot share; use {' or '.join(map(str, valid))}"
        )
    # vLLM gives the first stage a leftover block only if every stage but the last gets one.
    if stages > text.num_hidden_layers or (text.num_hidden_layers + 1) // stages < family.first_stage_blocks:
        raise UsageError(f"{settings.model} has {text.num_hidden_layers} layers, too few for {stages} stages")
    if stages > 1 and not family.table.splits_into_stages:
        raise UsageError(f"capture cannot follow a {text.model_type} decoder over pipeline stages; use one")


def _check_processor_args(family: Family, source: Checkpoint, settings: EngineSettings) -> None:
    """Refuse an argument that the image processor does not know, since it would silently ignore it."""
    if not settings.processor_args:
        return
    from transformers import AutoProcessor

    known: list[str] = []
    if family.takes_images:
        known = sorted(_load(AutoProcessor, source, settings).image_processor.valid_kwargs.__annotations__)
    if unknown := sorted(set(settings.processor_args) - set(known)):
        raise UsageError(
            f"the image processor has no argument {unknown[0]}; it has {', '.join(known) or 'none'}"
        )


def _choose_dtype(family: Family, settings: EngineSettings, gpu: bool, bfloat16: bool | None) -> DType:
    possible = family.table.dtypes(gpu)
    if settings.dtype == "auto":
        natural = _natural_dtype(family.config, gpu, bfloat16)
        return natural if natural in possible else possible[0]
    if settings.dtype not in possible:
        raise UsageError(
            f"on a {'GPU' if gpu else 'CPU'}, {family.text_config.model_type} runs only in "
            f"{' or '.join(possible)}; drop --dtype {settings.dtype}"
        )
    return settings.dtype


def _natural_dtype(config: Any, gpu: bool, bfloat16: bool | None) -> DType:
    """Return the dtype closest to the checkpoint's own that the device runs efficiently."""
    saved = config.dtype or config.get_text_config().dtype
    if saved not in (torch.bfloat16, torch.float16):
        return "float32"
    if bfloat16 is None:
        bfloat16 = runs_bfloat16(gpu)
    if gpu:
        return "bfloat16" if bfloat16 and saved == torch.bfloat16 else "float16"
    return "bfloat16" if bfloat16 else "float32"
