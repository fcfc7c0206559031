"""A corpus, recognised but not yet read."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import pyarrow as pa

from vlmtap.corpus.layout import Layout, Origin
from vlmtap.corpus.parts import Part
from vlmtap.corpus.schema import BLOCK_ROWS
from vlmtap.corpus.tables import columns_for_ids, convert_table

if TYPE_CHECKING:
    from ray.data import Dataset


@dataclass(frozen=True)
class Corpus(ABC):
    layout: Layout
    head: pa.Table
    """Its first few rows."""

    @property
    def meta_type(self) -> pa.StructType | None:
        """The corpus's own columns."""
        return self.layout.meta_type

    def dataset(self) -> "Dataset":
        """Rows for `draft_rows`. No image is read that the format lets a row refer to."""
        # Ray merges a task's output up to 128 MB, which is most of a million lazy rows.
        return self._read(ids_only=False).repartition(target_num_rows_per_block=BLOCK_ROWS)

    def ids(self) -> "Dataset":
        """The `id` column of `dataset()`, in the same order."""
        return self._read(ids_only=True)

    def count_skipped(self, rows: int) -> int:
        """How many rows there are besides the `rows` that `ids()` gives."""
        if not self.layout.skips_undownloaded:
            return 0
        return replace(self, layout=replace(self.layout, skips_undownloaded=False)).ids().count() - rows

    @abstractmethod
    def _read(self, ids_only: bool) -> "Dataset": ...


@dataclass(frozen=True)
class FileCorpus(Corpus):
    parts: Sequence[Part]
    ignored: tuple[str, ...] = ()
    """Manifests and archives that lie among loose images."""

    def tables(self, ids_only: bool = False) -> Iterator[pa.Table]:
        """The rows, read in this process."""
        for part in self.parts:
            yield from part.tables(self.layout, ids_only)

    def _read(self, ids_only: bool) -> "Dataset":
        from vlmtap.corpus.datasource import read_parts

        return read_parts(self.parts, self.layout, ids_only)


@dataclass(frozen=True)
class DatasetCorpus(Corpus):
    source: "Dataset"

    def _read(self, ids_only: bool) -> "Dataset":
        origin = Origin(name="", location="")
        source = self.source.select_columns(columns_for_ids(self.layout, origin)) if ids_only else self.source
        convert = partial(convert_table, layout=self.layout, origin=origin, ids_only=ids_only)
        return source.map_batches(convert, batch_size=None, batch_format="pyarrow")


@dataclass(frozen=True)
class MemoryCorpus(Corpus):
    convert: Callable[[Layout], Iterator[pa.Table]]

    @cached_property
    def _rows(self) -> "Dataset":
        """The caller's objects are converted once, a block at a time, into Ray's object store."""
        import ray.data

        return ray.data.from_arrow_refs([ray.put(table) for table in self.convert(self.layout)])

    def _read(self, ids_only: bool) -> "Dataset":
        return self._rows.select_columns(["id"]) if ids_only else self._rows
