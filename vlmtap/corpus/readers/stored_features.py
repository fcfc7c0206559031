"""Reads a vlmtap store as a corpus, with one of its `[rows, width]` taps as image embeddings."""

from dataclasses import replace
from itertools import groupby
from typing import Any

import pyarrow as pa

from vlmtap.corpus.columns.guess import choose_columns
from vlmtap.corpus.columns.roles import Columns, FirstRows
from vlmtap.corpus.schema import Blob, BlobValue
from vlmtap.corpus.settings import CorpusSettings
from vlmtap.errors import UsageError
from vlmtap.types.settings import PromptSettings

_OUTPUTS = ("prompt_token_ids", "output_token_ids", "output_text")
_PACKED = (b"scaled_int8", b"sign_bits")


def holds_features(field: pa.Field) -> bool:
    return pa.types.is_large_binary(field.type) and {b"dtype", b"width"} <= (field.metadata or {}).keys()


def is_store(schema: pa.Schema) -> bool:
    return any(_point(field) for field in schema)


def needed_columns(schema: pa.Schema, embeddings: str | None) -> list[str]:
    """Return every column except the other taps, which may be most of the file."""
    wanted = (embeddings, f"_patches_{embeddings}", "prompt_token_ids")
    return [field.name for field in schema if field.name in wanted or not _is_output(field)]


def as_corpus(table: pa.Table) -> pa.Table:
    """Unpack a store's `meta` into top-level columns. Return any other table unchanged."""
    if not is_store(table.schema) or "meta" not in table.column_names:
        return table
    own = table.select(["meta"]).flatten()
    table = table.drop_columns("meta")
    for name, column in zip(own.column_names, own.columns, strict=True):
        short = name.removeprefix("meta.")
        table = table.append_column(name if short in table.column_names else short, column)
    return table


def choose_store_columns(
    schema: pa.Schema, sample: FirstRows, settings: CorpusSettings, prompt_settings: PromptSettings
) -> Columns:
    taps = [field for field in schema if holds_features(field)]
    if "frame_times" in schema.names and "frame_times" not in (field.name for field in taps):
        raise UsageError("the embeddings of videos cannot be fed back; give the videos themselves")
    name = settings.embeddings_column
    if name is None:
        candidates = [field.name for field in taps if _point(field) == "image_embeds"]
        if len(candidates) != 1:
            names = ", ".join(field.name for field in taps) or "none"
            raise UsageError(
                "the input is a vlmtap store without exactly one image_embeds tap; "
                f"name a [rows, width] column with --embeddings-column (it has {names})"
            )
        name = candidates[0]
    if any(field.name == name and field.metadata[b"dtype"] in _PACKED for field in taps):
        raise UsageError(
            f"{name} is stored as +int8 or +bits, which cannot be fed back; extract it without that"
        )
    # Do not append a stored answer: it belongs to a prompt that the store does not keep.
    settings = settings.with_answer_use(replace(settings.answer_use, selected=False))
    columns = choose_columns(sample, settings.model_copy(update={"embeddings_column": name}), prompt_settings)
    outputs = {field.name for field in schema if _is_output(field)}
    return replace(columns, own=tuple(own for own in columns.own if own not in outputs))


def feature_cells(table: pa.Table, name: str) -> list[Any]:
    """For each row, one blob for each of its images."""
    field = table.schema.field(name)
    beside = [
        table[other].to_pylist() if other in table.column_names else [None] * len(table)
        for other in (f"_patches_{name}", "prompt_token_ids")
    ]
    cells = zip(table[name].to_pylist(), *beside, strict=True)
    return [_by_image(data, patches, prompt, field) if data else None for data, patches, prompt in cells]


def _by_image(
    data: bytes, patches: list[list[int]] | None, prompt: list[int] | None, field: pa.Field
) -> list[BlobValue]:
    about: Blob = {"dtype": field.metadata[b"dtype"].decode(), "shape": [-1, int(field.metadata[b"width"])]}
    if _point(field) == "image_embeds":
        about["embeddings"] = "after_projector"
    if not patches:
        return [BlobValue({**about, "data": data})]
    blobs, start = [], 0
    for image, group in groupby(patches, key=lambda patch: patch[0]):
        places = list(group)
        end = start + len(places) * (len(data) // len(patches))
        blob: Blob = {**about, "data": data[start:end]}
        if prompt:
            blob["prompt_token_ids"], blob["image_index"] = prompt, image
        rows, columns = (max(place[axis] for place in places) + 1 for axis in (2, 3))
        if rows * columns == len(places):
            blob["grid"] = [rows, columns]
        blobs.append(BlobValue(blob))
        start = end
    return blobs


def _point(field: pa.Field) -> str:
    return (field.metadata or {}).get(b"tap", b"").decode().partition(":")[0]


def _is_output(field: pa.Field) -> bool:
    return (
        bool(_point(field)) or field.name in _OUTPUTS or field.name.startswith(("_positions_", "_patches_"))
    )
