"""Recognise a corpus from a sample of it, so that a mistake shows before any model loads."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from vlmtap.corpus import files, meta, s3, stored
from vlmtap.corpus.archives import read_tar
from vlmtap.corpus.columns import KEY, choose_columns, unseen_names
from vlmtap.corpus.corpus import Corpus, DatasetCorpus, FileCorpus
from vlmtap.corpus.layout import Layout
from vlmtap.corpus.locate import locate
from vlmtap.corpus.parts import FilePart, weight
from vlmtap.corpus.schema import BLOCK_BYTES, DamagedFileError, Entry
from vlmtap.corpus.settings import CorpusSettings
from vlmtap.corpus.tables import SAMPLE_ROWS, column_values, sample_parquet
from vlmtap.errors import UsageError

if TYPE_CHECKING:
    from ray.data import Dataset

SAMPLE_ENTRIES = 50_000
_SAMPLE_MANIFESTS = 32
_SAMPLE_TABLES = 4
_PROBES = 16


def find_corpus(source: "str | os.PathLike[str] | Dataset", settings: CorpusSettings) -> Corpus:
    """Recognise a path, a glob or a Dataset. Only a Dataset needs Ray to be running."""
    if settings.image_root is not None:
        settings = settings.model_copy(update={"image_root": files.absolute(settings.image_root)})
    if not isinstance(source, str | os.PathLike):
        return _find_dataset(source, settings)
    with s3.impatient():
        return _find_files(os.fspath(source), settings)


def _find_files(path: str, settings: CorpusSettings) -> Corpus:
    if not path:
        raise UsageError("the corpus's path is empty")
    parts = locate(path)
    file_parts = [part for part in parts if isinstance(part, FilePart) and part.kind != "images"]
    if not file_parts:
        return FileCorpus(_folder_layout(path, settings), parts)
    if file_parts[0].kind == "parquet":
        layout, sample = _table_layout(path, _sample_tables(file_parts), settings)
    else:
        layout, sample = _entry_layout(path, file_parts, settings)
    return FileCorpus(_find_images(layout, sample, file_parts), parts)


def _folder_layout(path: str, settings: CorpusSettings) -> Layout:
    for name, value in settings:
        if value != CorpusSettings.model_fields[name].default:
            raise UsageError(f"--{name.replace('_', '-')} applies to a manifest, but {path} is plain images")
    return Layout(choose_columns({KEY: [], "image": [b""]}, settings), None, settings)


def _find_dataset(source: "Dataset", settings: CorpusSettings) -> Corpus:
    if not hasattr(source, "map_batches"):
        raise UsageError(f"a corpus is a path or a Ray Dataset, not {type(source).__name__}")
    if settings.number_rows:
        raise UsageError("a Dataset's rows have no fixed order to number; give it an id column")
    head = source.limit(SAMPLE_ROWS).iter_batches(batch_size=None, batch_format="pyarrow")
    tables = [stored.as_corpus(table) for table in head]
    settings = settings.model_copy(update={"image_root": settings.image_root or os.getcwd()})
    layout, _ = _table_layout("the Dataset", tables, settings)
    columns = layout.columns
    # With include_paths, Ray's read_images and read_binary_files name each row well.
    if "path" in columns.own and not (columns.id or settings.id_column or columns.by_path or columns.texts):
        layout, _ = _table_layout("the Dataset", tables, settings.model_copy(update={"id_column": "path"}))
    return DatasetCorpus(layout, source)


def _sample_tables(parts: Sequence[FilePart]) -> list[pa.Table]:
    tables, damage = [], None
    for part in [parts[0], *parts[:0:-1]]:  # files that were added last are the likeliest to have new columns
        try:
            tables.append(sample_parquet(part.origin.location))
        except DamagedFileError as error:
            damage = damage or error
        if sum(len(table) > 0 for table in tables) == _SAMPLE_TABLES:
            break
    if damage and not tables:
        raise damage
    return tables


def _table_layout(
    path: str, tables: list[pa.Table], settings: CorpusSettings
) -> tuple[Layout, dict[str, list[Any]]]:
    if not any(map(len, tables)):
        raise UsageError(f"{path} has no rows")
    sample: dict[str, list[Any]] = defaultdict(list)
    types: dict[str, pa.DataType] = {}
    for table in tables:
        for field in table.schema:
            sample[field.name] += [value for value in column_values(table, field.name) if value is not None]
            types[field.name] = meta.wider_type(types.get(field.name, pa.null()), field.type)
    if stored.is_store(tables[0].schema):
        columns = stored.choose_store_columns(tables[0].schema, sample, settings)
    else:
        columns = choose_columns(sample, settings)
    own = {name: meta.plain_type(types[name]) for name in columns.own}
    return Layout(columns, pa.struct(own) if own else None, settings, unseen_names(sample, settings)), sample


def _entry_layout(
    path: str, parts: Sequence[FilePart], settings: CorpusSettings
) -> tuple[Layout, dict[str, list[Any]]]:
    entries, whole = _sample_entries(parts, settings)
    if not entries:
        raise UsageError(f"{path} has no {'images' if parts[0].kind in ('tar', 'zip') else 'rows'}")
    if all(entry.error for entry in entries):
        raise UsageError(f"{path}: {entries[0].error}")
    sample: dict[str, list[Any]] = defaultdict(list)
    for entry in entries:
        for name, value in entry.values.items():
            sample[name].extend(() if value is None else (value,))
    columns = choose_columns(sample, settings)
    own = {name: meta.infer_type(sample[name]) for name in columns.own if name != meta.EXTRA or whole}
    unseen = unseen_names(sample, settings)
    if not whole and parts[0].kind != "zip" and (len(parts) > 1 or parts[0].kind not in ("csv", "txt")):
        meta_type = pa.struct(own | {meta.EXTRA: pa.string()})
        return Layout(columns, meta_type, settings, unseen, misfits="kept"), sample
    return Layout(columns, pa.struct(own) if own else None, settings, unseen), sample


def _sample_entries(parts: Sequence[FilePart], settings: CorpusSettings) -> tuple[list[Entry], bool]:
    """The first entries, and whether they are all that there are."""
    entries: list[Entry] = []
    size, damage = 0, None
    for count, part in enumerate(parts, 1):
        is_tar = part.kind == "tar"
        try:
            for entry in (
                read_tar(part.origin.location, settings, sample=True) if is_tar else part.entries(settings)
            ):
                entries.append(entry)
                size += weight(entry)
                if len(entries) == SAMPLE_ENTRIES or size > BLOCK_BYTES:
                    return entries, False
        except DamagedFileError as error:
            if len(parts) == 1 and not is_tar:
                raise
            damage = damage or error
        if entries and count < len(parts) and (part.kind in ("tar", "zip") or count >= _SAMPLE_MANIFESTS):
            return entries, False
    if damage and not entries:
        raise damage
    return entries, parts[0].kind != "tar"


def _find_images(layout: Layout, sample: dict[str, list[Any]], parts: Sequence[FilePart]) -> Layout:
    """Check that some of the sample's paths exist, looking where COCO keeps its images too."""
    values = sample.get(layout.columns.media or "", []) if layout.columns.by_path else []
    paths = [value.strip() for value in values if isinstance(value, str) and value.strip()]
    if not paths:
        return layout
    paths = paths[:_PROBES] + paths[_PROBES :: len(paths) // _PROBES + 1]

    def holds_any(root: str) -> bool:
        locations = [files.resolve(root, path) for path in paths]
        return any(map(files.is_url, locations)) or any(map(files.is_file, locations))

    folders = dict.fromkeys(posixpath.dirname(part.origin.location) for part in (parts[0], parts[-1]))
    roots = [layout.settings.image_root] if layout.settings.image_root else list(folders)
    if any(map(holds_any, roots)):
        return layout
    split = re.search(r"_([a-z]+\d{4})\.json$", parts[0].origin.name)
    if split and len(parts) == 1 and not layout.settings.image_root:
        for root in (f"{roots[0]}/{split[1]}", f"{posixpath.dirname(roots[0])}/{split[1]}"):
            if holds_any(root):
                return replace(layout, settings=layout.settings.model_copy(update={"image_root": root}))
    example = files.resolve(roots[0], paths[0])
    raise UsageError(
        f"the corpus's files are missing, such as {example}; give their folder with --image-root"
    )
