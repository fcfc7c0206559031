"""The settings as Python keywords, so that editors can complete them. None always means the default.

The settings classes hold the defaults and the checks. A test keeps these names the same as theirs.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict


class EngineKeywords(TypedDict, total=False):
    """The fields of `EngineSettings`, except for the model itself."""

    revision: str | None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] | None
    processor_args: Mapping[str, Any] | None
    white_level: int | None
    adapter: str | None
    projector: str | None
    vision_tower: str | None
    trust_remote_code: bool | None
    tensor_parallel: int | None
    pipeline_parallel: int | None
    replicas: int | None
    max_replicas: int | None
    preparers: int | None
    engine_args: Mapping[str, Any] | None
    heads: Mapping[str, str | os.PathLike[str]] | None
    unverified: bool | None


class EditKeywords(TypedDict, total=False):
    """The fields of `EditSettings`."""

    edits: str | Sequence[str] | None
    tensors: Mapping[str, Any] | None


class RowKeywords(EditKeywords, total=False):
    """The prompt, video, page, sampling and edit settings, which both a job and a single request take."""

    prompt: str | None
    raw_prompt: bool | None
    system: str | None
    prefill: str | None
    fps: float | None
    frames: int | None
    dpi: int | None
    max_new_tokens: int | None
    temperature: float | None
    stop: str | Sequence[str] | None
    seed: int | None


class CorpusKeywords(TypedDict, total=False):
    """The fields of `CorpusSettings`."""

    id_column: str | None
    image_column: str | Sequence[str] | None
    image_template: str | None
    video_column: str | None
    prompt_column: str | None
    prompt_template: str | None
    system_column: str | None
    messages_column: str | None
    history_column: str | None
    answer_column: str | None
    start_column: str | None
    end_column: str | None
    embeddings_column: str | None
    embeddings_stage: Literal["auto", "before_projector", "after_projector"] | None
    image_root: str | None
    number_rows: bool | None
    encoding: str | None
    dpi: int | None
    pages: int | str | None


class LoadKeywords(EngineKeywords, EditKeywords, total=False):
    """The settings of `vlmtap.load`."""


class TransformKeywords(EngineKeywords, RowKeywords, CorpusKeywords, total=False):
    """The settings of `vlmtap.transform`."""

    max_failed_share: float | None


class ExtractKeywords(TransformKeywords, total=False):
    """The settings of `vlmtap.extract`."""

    redo_changed: bool | None
    add_taps: bool | None
