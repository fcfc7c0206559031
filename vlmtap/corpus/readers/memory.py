"""Reads rows from memory: a list, a pandas DataFrame, an Arrow table or a Hugging Face dataset."""

import json
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import PIL.Image
import pyarrow as pa

from vlmtap.corpus.readers import stored_features
from vlmtap.corpus.readers.arrow import SAMPLE_ROWS, convert_table
from vlmtap.corpus.readers.sample import CorpusSample, sample_entries, sample_tables
from vlmtap.corpus.rows import meta
from vlmtap.corpus.rows.layout import CorpusLayout, Origin
from vlmtap.corpus.schema import BLOCK_BYTES, BLOCK_ROWS, Entry, unicode_text
from vlmtap.errors import UsageError
from vlmtap.io.images import to_file

_ROWS_AT_ONCE = 256  # small, since each row may hold image data


@dataclass(frozen=True)
class MemoryRows:
    """A sample of the rows, and a function that converts all of them with a given layout."""

    sample: CorpusSample
    tables: Callable[[CorpusLayout], Iterator[pa.Table]]


def memory_rows(source: Any, numbered: bool) -> MemoryRows:
    """Wrap rows in memory. Default ids come from their content, or from their numbers if `numbered`."""
    origin = Origin("row" if numbered else "", "")
    if isinstance(source, pa.Table):
        return _from_tables(lambda size: map(pa.table, source.to_batches(size)), origin)
    if _is_instance(source, "datasets", "Dataset", "IterableDataset"):
        if getattr(source, "format", {}).get("type") == "custom":
            raise UsageError("the dataset's with_transform would be passed over; apply it with map instead")
        return _from_tables(source.with_format("arrow").iter, origin)
    if _is_instance(source, "datasets", "DatasetDict", "IterableDatasetDict"):
        raise UsageError(f"the dataset has splits ({', '.join(map(str, source))}); pass one of them")
    if _is_instance(source, "pandas", "DataFrame"):
        if not source.columns.is_unique:
            raise UsageError("the DataFrame has two columns of one name; rename either")
        named = [name for name in source.index.names if name is not None and name not in source.columns]
        frame = source.reset_index(named) if named else source
        return _from_objects(frame.astype(object).where(frame.notna(), None).to_dict("records"), origin)
    if isinstance(source, list | tuple):
        return _from_objects(source, origin)
    raise UsageError(
        "a corpus is a path, a list of dicts, a DataFrame, a Hugging Face dataset or a Ray Dataset, "
        f"not {type(source).__name__}"
    )


def _is_instance(value: object, package: str, *classes: str) -> bool:
    """Like `isinstance`, but without importing a package that the caller does not use."""
    module = sys.modules.get(package)
    return any(isinstance(value, getattr(module, name, ())) for name in classes)


def _from_tables(read: Callable[[int], Iterator[pa.Table]], origin: Origin) -> MemoryRows:
    first = next((table for table in read(SAMPLE_ROWS) if len(table)), None)
    sample = sample_tables("the dataset", [(stored_features.as_corpus(first), origin)] if first else [])

    def tables(layout: CorpusLayout) -> Iterator[pa.Table]:
        assert first is not None
        number = 1
        for table in read(max(1, min(BLOCK_ROWS, BLOCK_BYTES * len(first) // max(first.nbytes, 1)))):
            yield convert_table(table, layout, origin, ids_only=False, first=number)
            number += len(table)

    return MemoryRows(sample, tables)


def _from_objects(rows: Sequence[Any], origin: Origin) -> MemoryRows:
    if not rows:
        raise UsageError("the corpus has no rows")
    entries = [Entry(number, _as_row(row)) for number, row in enumerate(rows, 1)]
    sample = sample_entries([(entry, origin) for entry in entries])

    def type_of(name: str) -> pa.DataType:
        return _column(entries, name).type

    def tables(layout: CorpusLayout) -> Iterator[pa.Table]:
        fields = list(layout.meta_type or ())
        columns = [_column(entries, field.name) for field in fields]
        own = pa.StructArray.from_arrays(columns, fields=fields) if fields else None
        for start in range(0, len(entries), _ROWS_AT_ONCE):
            block = slice(start, start + _ROWS_AT_ONCE)
            yield layout.rows(entries[block], origin, own and own[block])

    return MemoryRows(replace(sample, type_of=type_of, head=lambda layout: next(tables(layout))), tables)


def _as_row(row: Any) -> dict[str, Any]:
    fields = row if isinstance(row, Mapping) else {"image": row}
    return {str(name): _plain(value) for name, value in fields.items()}


def _plain(value: Any) -> Any:
    """Convert a value to JSON types, except for PIL images and arrays of pixels or embeddings."""
    if _is_instance(value, "torch", "Tensor"):
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)
    match value:
        case np.ndarray() if value.ndim > 1:
            return value
        case np.ndarray() | np.generic():
            return _plain(value.tolist())
        case float() if math.isnan(value):
            return None
        case os.PathLike():
            return os.fspath(value)
        case list() | tuple():
            return [_plain(item) for item in value]
        case Mapping():
            return {str(name): _plain(item) for name, item in value.items()}
    return value


def _column(entries: list[Entry], name: str) -> pa.Array:
    """Return a column in the type that Arrow infers. Objects and mixed values become JSON text."""
    values = [_storable(entry.values.get(name)) for entry in entries]
    try:
        column = pa.array(values)
        if "struct" not in str(column.type):
            return column.cast(meta.plain_type(column.type))
    except (pa.ArrowException, OverflowError, TypeError, UnicodeError):
        pass
    as_json = partial(json.dumps, ensure_ascii=False, default=str)
    texts = (value if value is None or isinstance(value, str) else as_json(value) for value in values)
    return pa.array([text and unicode_text(text) for text in texts], pa.string())


def _storable(value: Any) -> Any:
    if isinstance(value, PIL.Image.Image):
        return to_file(value)
    return value.tolist() if isinstance(value, np.ndarray) else value
