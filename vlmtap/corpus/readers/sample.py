"""Samples the first rows of a corpus, from which its columns are chosen."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from vlmtap.corpus.columns.roles import FirstRows
from vlmtap.corpus.readers import stored_features
from vlmtap.corpus.readers.arrow import column_values, convert_table, downloaded_column, sample_parquet
from vlmtap.corpus.readers.parts import FilePart, weight
from vlmtap.corpus.rows import meta
from vlmtap.corpus.rows.layout import CorpusLayout, Origin
from vlmtap.corpus.schema import BLOCK_BYTES, BlobValue, DamagedFileError, Entry
from vlmtap.corpus.settings import CorpusSettings
from vlmtap.errors import UsageError

HEAD_ROWS = 16
_SAMPLE_MANIFESTS = 32
_SAMPLE_TABLES = 4

PlacedEntry = tuple[Entry, Origin]


@dataclass(frozen=True)
class CorpusSample:
    """The first rows of a corpus, both by column and by row."""

    values: FirstRows
    rows: Sequence[dict[str, Any]]
    type_of: Callable[[str], pa.DataType]
    """Returns the type that a column has in `meta`."""
    head: Callable[[CorpusLayout], pa.Table]
    """Converts the very first rows with a given layout."""
    open_ended: bool = False
    """Whether later rows may have values that fit none of the sampled types."""
    store: pa.Schema | None = None
    """The schema of the shards, if the corpus is a vlmtap store."""
    downloaded: str | None = None
    """The column of images, if img2dataset wrote the corpus."""


def sample_files(path: str, parts: Sequence[FilePart], settings: CorpusSettings, most: int) -> CorpusSample:
    kind = parts[0].kind
    if kind == "parquet":
        return sample_tables(path, _first_tables(parts))
    entries, whole = _first_entries(parts, settings, most)
    if not entries and kind == "tar":
        raise UsageError(f"{path} has no images; if they have another extension, give it as --image-column")
    if not entries:
        raise UsageError(f"{path} has no {'images' if kind == 'zip' else 'rows'}")
    if all(entry.error for entry, _ in entries):
        raise UsageError(f"{path}: {entries[0][0].error}")
    return sample_entries(
        entries, not whole and kind != "zip" and (len(parts) > 1 or kind not in ("csv", "txt"))
    )


def sample_entries(entries: Sequence[PlacedEntry], open_ended: bool = False) -> CorpusSample:
    values: dict[str, list[Any]] = defaultdict(list)
    for entry, _ in entries:
        for name, value in entry.values.items():
            values[name].extend(() if value is None else (value,))

    def head(layout: CorpusLayout) -> pa.Table:
        return pa.concat_tables(layout.rows([entry], origin) for entry, origin in entries[:HEAD_ROWS])

    return CorpusSample(
        values,
        [entry.values for entry, _ in entries],
        lambda name: meta.infer_type(values[name]),
        head,
        open_ended,
    )


def sample_tables(path: str, tables: Sequence[tuple[pa.Table, Origin]]) -> CorpusSample:
    if not (filled := [(table, origin) for table, origin in tables if len(table)]):
        raise UsageError(f"{path} has no rows")
    values: dict[str, list[Any]] = defaultdict(list)
    types: dict[str, pa.DataType] = {}
    rows: list[dict[str, Any]] = []
    for table, _ in tables:
        cells = {name: column_values(table, name) for name in table.column_names}
        rows += [dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True)]
        for field in table.schema:
            values[field.name] += [value for value in cells[field.name] if value is not None]
            types[field.name] = meta.wider_type(types.get(field.name, pa.null()), field.type)
    first, origin = filled[0]
    store = tables[0][0].schema if stored_features.is_store(tables[0][0].schema) else None
    if (downloaded := downloaded_column(types)) and not values[downloaded]:
        values[downloaded].append(BlobValue({}))  # The first downloads all failed.
    head = partial(convert_table, first, origin=origin, ids_only=False)
    return CorpusSample(
        values, rows, lambda name: meta.plain_type(types[name]), head, store=store, downloaded=downloaded
    )


def _first_tables(parts: Sequence[FilePart]) -> list[tuple[pa.Table, Origin]]:
    tables, damage = [], None
    for part in [parts[0], *parts[:0:-1]]:  # files that were added last are the likeliest to have new columns
        try:
            tables.append((sample_parquet(part.origin.location), part.origin))
        except DamagedFileError as error:
            damage = damage or error
        if sum(len(table) > 0 for table, _ in tables) == _SAMPLE_TABLES:
            break
    if damage and not tables:
        raise damage
    return tables


def _first_entries(
    parts: Sequence[FilePart], settings: CorpusSettings, most: int
) -> tuple[list[PlacedEntry], bool]:
    """Return the first entries, and whether they are the whole corpus."""
    entries: list[PlacedEntry] = []
    size, damage = 0, None
    for count, part in enumerate(parts, 1):
        try:
            for entry in part.first_entries(settings):
                entries.append((entry, part.origin))
                size += weight(entry.values)
                if len(entries) == most or size > BLOCK_BYTES:
                    return entries, False
        except DamagedFileError as error:
            if len(parts) == 1 and part.kind != "tar":
                raise
            damage = damage or error
        if entries and count < len(parts) and (part.kind in ("tar", "zip") or count >= _SAMPLE_MANIFESTS):
            return entries, False
    if damage and not entries:
        raise damage
    return entries, parts[0].kind != "tar"
