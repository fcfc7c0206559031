"""A job's arguments, checked as far as they can be without Ray or weights."""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import metadata
from typing import TYPE_CHECKING, Any

from vlmtap.corpus import Corpus, CorpusSettings, CorpusSource, find_corpus
from vlmtap.corpus.answer_use import AnswerUse
from vlmtap.errors import UsageError
from vlmtap.jobs.add_taps import see_only_the_prompt
from vlmtap.jobs.resume.earlier_stores import ID_RULES, check_resumable
from vlmtap.jobs.rows import rows_to_requests
from vlmtap.jobs.settings import JobSettings
from vlmtap.store import Manifest, open_location
from vlmtap.store.backends.urls import absolute_url
from vlmtap.store.format.manifest import read_manifest
from vlmtap.store.write.new_manifest import build_manifest
from vlmtap.taps.parser import DEFAULT_TAP, parse_tap
from vlmtap.types.engine_info import EngineInfo
from vlmtap.types.identity import compare
from vlmtap.types.recipe import recipe_points
from vlmtap.types.record import Column
from vlmtap.types.settings import (
    EditSettings,
    EngineSettings,
    FrameSettings,
    ModelSettings,
    PromptSettings,
    SamplingSettings,
    check_keywords,
    take_settings,
)

if TYPE_CHECKING:
    from vlmtap.actors.planning.plan import EnginePlan
    from vlmtap.jobs.digests import Loader

_SETTINGS_CLASSES = (
    JobSettings,
    CorpusSettings,
    PromptSettings,
    SamplingSettings,
    FrameSettings,
    EditSettings,
    EngineSettings,
)
SETTING_NAMES = tuple(name for kind in _SETTINGS_CLASSES for name in kind.model_fields)

_RECORDED_PACKAGES = ("vlmtap", "vllm", "transformers", "torch", "pillow", "pypdfium2")
_MODEL_CHANGING_ARGS = ("quantization", "quantization_config", "kv_cache_dtype", "disable_sliding_window")
_ROWS_THAT_REPAY_COMPILING = 5000


@dataclass(frozen=True)
class Job:
    corpus: Corpus
    output: str
    taps: tuple[str, ...]
    settings: JobSettings
    prompt_settings: PromptSettings
    sampling: SamplingSettings
    engine: EngineSettings | None
    """None when the job takes whichever model its service runs."""
    recorded: dict[str, Any] | None = None
    """The recorded settings of the job's store or service. The job keeps their hub commits."""
    bfloat16: bool = True
    """Whether the engines' devices support bfloat16."""
    edit_settings: EditSettings = field(default_factory=EditSettings)
    ungenerated: int = 0
    """The store's `max_new_tokens`, if the job adds taps that need no generated tokens."""
    named_taps: bool = True
    """False if the user named no tap. The model's default tap then replaces `taps`."""
    frame_settings: FrameSettings | None = None
    """Set if the corpus is one of videos."""

    @classmethod
    def check(
        cls,
        source: CorpusSource,
        output: str | os.PathLike[str],
        taps: Sequence[str] | None,
        values: dict[str, Any],
    ) -> "Job":
        check_keywords(values, SETTING_NAMES)
        values = {name: value for name, value in values.items() if value is not None}
        if values.get("add_taps") and (not taps or values.get("redo_changed")):
            raise UsageError(
                "--add-taps needs the new taps, each with --tap, and cannot go with --redo-changed"
            )
        named_taps = bool(taps)
        taps = (taps,) if isinstance(taps, str) else tuple(taps or [DEFAULT_TAP])
        for tap in taps:
            parse_tap(tap)
        settings = take_settings(JobSettings, values)
        prompt_settings, sampling = (
            take_settings(PromptSettings, values),
            take_settings(SamplingSettings, values),
        )
        edit_settings, frame_settings = (
            take_settings(EditSettings, values).loaded(),
            take_settings(FrameSettings, values),
        )
        engine = _engine_settings(values, settings.service)
        if isinstance(source, os.PathLike):
            source = os.fspath(source)
        answer_use = AnswerUse.of(taps if named_taps else (), edit_settings.edits)
        reading = take_settings(CorpusSettings, values).with_answer_use(answer_use)
        corpus = find_corpus(source, reading, prompt_settings)
        if prompt_settings.prefill is not None and (answers := corpus.layout.columns.answer):
            raise UsageError(
                f"--prefill opens an answer, and column {answers!r} has one; add --answer-column none"
            )
        has_video = corpus.layout.columns.are_videos
        if frame_settings != FrameSettings() and not has_video:
            raise UsageError("--fps and --frames apply to videos; drop them, or add --video-column")
        job = cls(corpus, absolute_url(output), taps, settings, prompt_settings, sampling, engine)
        return replace(
            job,
            edit_settings=edit_settings,
            named_taps=named_taps,
            frame_settings=frame_settings if has_video else None,
        )

    def fitted(self, info: EngineInfo) -> "Job":
        return self if self.named_taps else replace(self, taps=(info.catalog.default_tap,))

    def continuing(self) -> "Job":
        """Returns the job adapted to the store that an earlier run left, if there is one."""
        if (stored := read_manifest(open_location(self.output))) is None:
            if self.settings.add_taps:
                raise UsageError(f"{self.output} is not a store to add taps to; drop --add-taps to make one")
            return self
        if self.settings.add_taps and bool(recipe_points(self.taps)) != ("embedding" in stored.settings):
            raise UsageError(
                "embedding and score change the prompt, which a store's taps share; use a new output"
            )
        check_resumable(self.output, stored, self.corpus)
        layout = self.corpus.layout.continuing(stored.meta_type)
        job = replace(self, corpus=replace(self.corpus, layout=layout))
        if self.settings.add_taps and see_only_the_prompt(self.taps):
            sampling = self.sampling.model_copy(update={"max_new_tokens": 0})
            job = replace(job, sampling=sampling, ungenerated=self.sampling.max_new_tokens)
        return job if self.settings.service else job.following(stored.settings | {"branch": stored.branch})

    def following(self, recorded: dict[str, Any]) -> "Job":
        """Returns the job with the dtype and hub commits of `recorded`, where the user chose none."""
        engine = self.engine
        if engine is not None and engine.dtype == "auto":
            engine = engine.model_copy(update={"dtype": recorded.get("dtype", "auto")})
        return replace(self, engine=engine, recorded=recorded)

    def plan(self, gpu: bool) -> "EnginePlan":
        from vlmtap.actors.planning.plan import plan_engine  # loads transformers, which takes seconds

        assert self.engine is not None
        generate = self.sampling.max_new_tokens > 0
        plan = plan_engine(
            self.engine,
            self.taps if self.named_taps else (),
            generate,
            gpu=gpu,
            bfloat16=self.bfloat16,
            recorded=self.recorded,
            edit_settings=self.edit_settings,
        )
        self.check_edits(plan.info)
        return plan

    def check_edits(self, info: EngineInfo) -> None:
        """Refuse a wrong edit now, since it would fail every row for the same reason."""
        info.catalog.bind_edits(
            self.edit_settings.edits, self.edit_settings.tensors, self.sampling.max_new_tokens
        )

    def compiled_if_worthwhile(self, plan: "EnginePlan", rows: int) -> "EnginePlan":
        """Returns a plan for a compiled engine if a CPU job is long enough to gain from it.

        Compiling takes minutes on a CPU. It gains a third in bfloat16, and nothing in float32.
        """
        args = plan.settings.engine_args
        repaid = rows >= _ROWS_THAT_REPAY_COMPILING and plan.info.catalog.dtype == "bfloat16"
        if plan.gpu or "enforce_eager" in args or not repaid:
            return plan
        if not plan.info.catalog.can_compile(self.edit_settings.edits, self.edit_settings.tensors):
            return plan
        if not (shutil.which(os.environ.get("CXX", "g++")) and plan.load_family().table.known):
            return plan
        engine = plan.settings.model_copy(update={"engine_args": args | {"enforce_eager": False}})
        return replace(self, engine=engine).following(plan.info.identity).plan(gpu=False)

    def check_model(self, service: EngineInfo, gpu: bool) -> None:
        """Refuse a service that does not run the model that this job names."""
        assert self.engine is not None
        # A job cannot give engine arguments, so only those that alter the model itself set a service apart.
        running_args = service.identity.get("engine_args", {})
        args = {name: value for name, value in running_args.items() if not _changes_the_model(name, value)}
        unverified = service.identity.get("unverified", False)
        engine = self.engine.model_copy(update={"engine_args": args, "unverified": unverified})
        job = replace(self, engine=engine, taps=(DEFAULT_TAP,), edit_settings=EditSettings())
        wanted = job.following(service.identity).plan(gpu).info
        files, settings = compare(service.identity, service.model_files, wanted.identity, wanted.model_files)
        causes = [f"runs another model: {change}" for change in files]
        causes += [f"runs with {name} {running!r}, not {named!r}" for name, running, named in settings]
        if causes:
            raise UsageError(
                f"service {self.settings.service!r} {causes[0]}; "
                "match it, or drop --model to take the service's"
            )

    def loader(self) -> "Loader":
        """Returns the function that turns rows into requests.

        A service gets each file's bytes instead of its path, because it may not be able to reach the corpus.
        """
        return partial(
            rows_to_requests,
            refer=self.settings.service is None,
            prompt_settings=self.prompt_settings,
            sampling=self.sampling,
            taps=self.taps,
            edit_settings=self.edit_settings,
            frame_settings=self.frame_settings,
            dpi=self.corpus.layout.settings.dpi,
        )

    def columns(self, info: EngineInfo) -> tuple[Column, ...]:
        return tuple(bound.column for bound in info.catalog.bind(self.taps))

    def manifest(self, info: EngineInfo) -> Manifest:
        new_tokens = self.sampling.max_new_tokens or self.ungenerated
        settings = {
            **self.prompt_settings.model_dump(mode="json"),
            **self.sampling.model_dump(mode="json"),
            "max_new_tokens": new_tokens,
            "corpus": self.corpus.layout.reading(),
        }
        if generation := info.generation.in_effect(new_tokens, self.sampling.temperature):
            settings["generation_config"] = generation
        manifest = build_manifest(
            info,
            self.taps,
            self.columns(info),
            self.edit_settings,
            writer_settings=settings,
            video_settings=self.frame_settings.model_dump() if self.frame_settings else None,
            meta_type=self.corpus.meta_type,
        )
        return replace(manifest, versions=_versions(), branch=self.engine.revision if self.engine else None)


def _engine_settings(values: dict[str, Any], service: str | None) -> EngineSettings | None:
    if service is None and "model" not in values:
        raise UsageError("name a model with --model, or a running service with --service")
    if service is not None:
        for name in values.keys() & EngineSettings.model_fields.keys():
            if name not in ModelSettings.model_fields:
                raise UsageError(f"{name} is set by whoever starts the service; drop it, or drop --service")
            if "model" not in values:
                raise UsageError(f"{name} can be checked against the service only together with --model")
    return take_settings(EngineSettings, values) if "model" in values else None


def _changes_the_model(name: str, value: object) -> bool:
    """Whether an engine with this argument runs another model than the checkpoint as it was published."""
    return name in _MODEL_CHANGING_ARGS or (name, value) == ("load_format", "dummy")


def _versions() -> dict[str, str]:
    found = dict(ID_RULES)
    for package in _RECORDED_PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found
