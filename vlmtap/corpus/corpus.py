"""`Corpus` and its subclasses: an input whose format and columns are known, ready to be read."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from vlmtap.corpus.readers.arrow import columns_for_ids, convert_table
from vlmtap.corpus.readers.parts import CorpusPart, FilePart
from vlmtap.corpus.rows.layout import CorpusLayout, Origin
from vlmtap.corpus.rows.pages import split_pages
from vlmtap.corpus.schema import BLOCK_ROWS
from vlmtap.corpus.skipped import Skipped

if TYPE_CHECKING:
    from ray.data import Dataset

_ENOUGH_PARTS = 64


@dataclass(frozen=True)
class Corpus(ABC):
    """A job's input, which can be read as a Ray Dataset of `ROW_SCHEMA` rows."""

    layout: CorpusLayout
    head: pa.Table
    """The first few rows, already converted."""

    @property
    def meta_type(self) -> pa.StructType | None:
        """The struct type of the corpus's own columns, such as labels, or None if it has none."""
        return self.layout.stored_meta_type

    def dataset(self) -> "Dataset":
        """Return the rows as a Ray Dataset. Where the format allows, images are references, not data."""
        # Ray merges a task's output into blocks of up to 128 MB, which is nearly a million rows of
        # references.
        return self._read(ids_only=False).repartition(target_num_rows_per_block=BLOCK_ROWS)

    def ids(self) -> "Dataset":
        """The `id` column of `dataset()`, in the same order."""
        return self._read(ids_only=True)

    def skipped(self, rows: int | None) -> Skipped:
        """Count the rows and files that were skipped while `ids()` or `dataset()` was read.

        `rows` is the number of rows read. It is None if reading stopped at a limit, and then only what was
        skipped up to that point is counted.
        """
        known = Skipped()
        if rows is not None and self.layout.skips_undownloaded:
            known.rows.update(
                +Counter({"not downloaded by img2dataset": self._rows_with_failed_downloads - rows})
            )
        if "_counts" not in vars(self):  # No task has read it yet.
            return known
        import ray

        return known + ray.get(self._counts.total.remote())

    @cached_property
    def _counts(self) -> Any:
        from vlmtap.corpus.datasource import start_counts

        return start_counts()

    @cached_property
    def _rows_with_failed_downloads(self) -> int:
        return replace(self, layout=replace(self.layout, skips_undownloaded=False)).ids().count()

    @abstractmethod
    def _read(self, ids_only: bool) -> "Dataset": ...


@dataclass(frozen=True)
class FileCorpus(Corpus):
    """A corpus in local or remote files."""

    parts: Sequence[CorpusPart]
    ignored: tuple[str, ...] = ()
    """Manifests and archives that were found among loose images, and are not read."""
    passed_over: Skipped = field(default_factory=Skipped)
    """The files that belong to no part."""

    def tables(self, ids_only: bool = False, skipped: Skipped | None = None) -> Iterator[pa.Table]:
        """Read the rows in this process, without Ray. What is skipped is counted in `skipped`."""
        for part in self.parts:
            yield from part.tables(self.layout, ids_only, skipped or Skipped())

    def skipped(self, rows: int | None) -> Skipped:
        return super().skipped(rows) + self.passed_over

    @cached_property
    def _task_parts(self) -> Sequence[CorpusPart]:
        """The parts, with large manifests split if there are too few to keep a cluster busy."""
        from vlmtap.corpus.datasource import map_in_tasks

        files = [part for part in self.parts if isinstance(part, FilePart)]
        if not 0 < len(files) < _ENOUGH_PARTS:
            return self.parts
        return [piece for file in files for piece in file.split(self.layout.settings, map_in_tasks)]

    def _read(self, ids_only: bool) -> "Dataset":
        from vlmtap.corpus.datasource import read_parts

        return read_parts(self._task_parts, self.layout, ids_only, self._counts)


@dataclass(frozen=True)
class DatasetCorpus(Corpus):
    """A corpus in a user's Ray Dataset."""

    source: "Dataset"

    def _read(self, ids_only: bool) -> "Dataset":
        origin = Origin(name="", location="")
        if self.layout.splits_pages:
            counts = self._counts if self.layout.settings.pages else None
            split = partial(_split_block, layout=self.layout, ids_only=ids_only, counts=counts)
            return self.source.map_batches(split, batch_size=None, batch_format="pyarrow")
        source = self.source.select_columns(columns_for_ids(self.layout, origin)) if ids_only else self.source
        convert = partial(convert_table, layout=self.layout, origin=origin, ids_only=ids_only)
        return source.map_batches(convert, batch_size=None, batch_format="pyarrow")


@dataclass(frozen=True)
class MemoryCorpus(Corpus):
    """A corpus in the caller's memory, such as a list or a DataFrame."""

    blocks: Callable[[CorpusLayout], Iterator[pa.Table]]
    """Converts the rows, without splitting documents."""
    _unread: Skipped = field(default_factory=Skipped, init=False)

    def convert(self, layout: CorpusLayout, skipped: Skipped | None = None) -> Iterator[pa.Table]:
        """Read the rows in this process, without Ray. What is skipped is counted in `skipped`."""
        for rows in self.blocks(layout):
            yield from split_pages(rows, layout, Origin("", ""), skipped or Skipped())

    def skipped(self, rows: int | None) -> Skipped:
        return super().skipped(rows) + self._unread

    @cached_property
    def _rows(self) -> "Dataset":
        """The caller's objects are converted once, a block at a time, into Ray's object store."""
        import ray.data

        return ray.data.from_arrow_refs([ray.put(table) for table in self.convert(self.layout, self._unread)])

    def _read(self, ids_only: bool) -> "Dataset":
        return self._rows.select_columns(["id"]) if ids_only else self._rows


def _split_block(block: pa.Table, layout: CorpusLayout, ids_only: bool, counts: Any) -> Iterator[pa.Table]:
    """Convert a Dataset's block, and report the pages that it skips under the id of its first row."""
    import ray

    origin, skipped = Origin("", ""), Skipped()
    rows = convert_table(block, layout, origin, ids_only=False)
    yield from split_pages(rows, layout, origin, skipped, ids_only)
    if skipped.rows:
        ray.get(counts.report.remote(rows["id"][0].as_py(), skipped))
