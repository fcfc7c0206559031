"""Builds `meta`, the Arrow struct of a corpus's own columns. Its type is fixed before the job starts."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from vlmtap.corpus.schema import unicode_text

EXTRA = "_extra"
"""The field for values that do not fit the type, as JSON. Only a partly sampled corpus has it."""

_SCALARS = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}


def infer_type(values: Sequence[Any]) -> pa.DataType:
    """The scalar or list type that holds all of these JSON values exactly; failing that, text."""
    if values and all(isinstance(value, list) for value in values):
        items = [item for value in values for item in value if item is not None]
        return pa.list_(infer_type(items))
    for kind in _SCALARS.values():
        if values and all(_fits(value, kind) for value in values):
            return kind
    return pa.string()


def _fits(value: Any, kind: pa.DataType) -> bool:
    if type(value) is int:
        return (
            abs(value) < 2**63 if kind == _SCALARS[int] else kind == _SCALARS[float] and abs(value) <= 2**53
        )
    return _SCALARS.get(type(value)) == kind


def _convert(value: Any, kind: pa.DataType) -> Any:
    if value is None:
        return None
    if pa.types.is_string(kind):
        return unicode_text(value if isinstance(value, str) else _json(value))
    if pa.types.is_list(kind) and isinstance(value, list):
        return [_convert(item, kind.value_type) for item in value]
    if _fits(value, kind):
        return value
    raise TypeError(f"{value!r} is not {kind}")


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=lambda _: None)  # an archive's other images are null


def from_values(rows: Iterable[Mapping[str, Any]], meta_type: pa.StructType, used: set[str]) -> pa.Array:
    """The struct for rows from a text format, leaving out the `used` columns."""
    kinds = {field.name: field.type for field in meta_type}
    converted = []
    for values in rows:
        row, extra = fit(values, kinds, used)
        if extra:
            row[EXTRA] = unicode_text(_json(extra))
        converted.append(row)
    return pa.array(converted, meta_type)


def fit(
    values: Mapping[str, Any], kinds: Mapping[str, pa.DataType], used: set[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a row into the values that fit `kinds`, converted, and those that do not."""
    row, extra = {}, {}
    for name, value in values.items():
        if name in kinds:
            try:
                row[name] = _convert(value, kinds[name])
            except TypeError:
                extra[name] = value
        elif name not in used and value is not None:
            extra[name] = value
    return row, extra


def with_field(struct: pa.StructArray, name: str, values: Sequence[Any]) -> pa.Array:
    """The struct with other values in one of its fields."""
    fields = list(struct.type)
    arrays = [pa.array(values, x.type) if x.name == name else struct.field(x.name) for x in fields]
    return pa.StructArray.from_arrays(arrays, fields=fields)


def wider_type(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    """The type that holds both, if there is one. Otherwise the first, to which later files are cast."""
    schemas = [pa.schema({"value": kind}) for kind in (first, second)]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        return first


def plain_type(kind: pa.DataType) -> pa.DataType:
    """Return the nearest type whose values survive conversion to Python objects and then to Parquet."""
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return kind.value_type
    return pa.string() if pa.types.is_null(kind) else kind


def from_table(table: pa.Table, meta_type: pa.StructType) -> pa.Array:
    """The struct for rows that are Arrow already. A column that this table lacks is null."""
    arrays = [
        table[field.name].cast(field.type).combine_chunks()
        if field.name in table.column_names
        else pa.nulls(len(table), field.type)
        for field in meta_type
    ]
    return pa.StructArray.from_arrays(arrays, fields=list(meta_type))
