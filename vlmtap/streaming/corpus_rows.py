"""Reads a corpus without Ray, in a random order that depends only on the seed and the epoch."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vlmtap.corpus.corpus import Corpus, FileCorpus, MemoryCorpus
from vlmtap.corpus.readers.parts import FilePart
from vlmtap.corpus.skipped import Skipped
from vlmtap.errors import UsageError
from vlmtap.store.format.scratch import read_each
from vlmtap.store.read.shuffle.partition import overlaps

BLOCK_BYTES = 128 << 20
"""Rows are shuffled in blocks of about this size. A row that refers to its image takes little of it."""
_REFERENCE_BYTES = 256

_ReadPart = Callable[[bool, Skipped], Iterator[pa.Table]]
"""Reads a part of the corpus, or only its ids, and counts what it skips."""


@dataclass(frozen=True)
class _Part:
    read: _ReadPart
    rows: int
    is_whole: bool
    """False if the stream's limit ends inside this part."""


class CorpusRows:
    """The rows of a corpus. Creating this reads the ids once, to count them."""

    def __init__(self, corpus: Corpus, limit: int | None) -> None:
        self._parts: list[_Part] = []
        self.count = 0
        self.skipped = corpus.passed_over if isinstance(corpus, FileCorpus) else Skipped()
        digest = hashlib.sha256()
        readers = _readers(corpus)
        for read, (rows, ids, skipped) in zip(
            readers, read_each(partial(_list_part, limit), readers), strict=True
        ):
            kept = rows if limit is None else min(rows, limit - self.count)
            self._parts.append(_Part(read, kept, is_whole=limit is None or self.count + rows < limit))
            self.count += kept
            self.skipped += skipped
            digest.update(ids + str(kept).encode())
            if self.count == limit:
                break
        if not self.count:
            raise UsageError("the corpus has no rows")
        self.digest = digest.hexdigest()[:32]
        """Identifies the ids and their order."""
        self._block_rows = max(BLOCK_BYTES // _row_bytes(corpus.head), 1)

    def shuffled(self, seed: int, epoch: int, share: range, skip: int = 0) -> Iterator[pa.Table]:
        """Yield the rows `share` of an epoch's order, each as a table, leaving out the first `skip`.

        A corpus that fits in a block is permuted as a whole. In a larger one, the parts are permuted, and
        then the rows within each block, so that nobody reads the parts of another's share.
        """
        if skip >= len(share):
            return
        rng = np.random.default_rng([seed, epoch])
        if self.count <= self._block_rows:
            rows = pa.concat_tables(_read_range(self._parts, range(self.count)))
            yield from _each(rows, rng.permutation(self.count)[share.start + skip : share.stop])
            return
        parts = [self._parts[index] for index in rng.permutation(len(self._parts))]
        first, skip = divmod(skip, self._block_rows)
        start = share.start + first * self._block_rows
        blocks = _in_blocks(_read_range(parts, range(start, share.stop)), self._block_rows)
        for number, block in zip(count(first), blocks):
            order = np.random.default_rng([seed, epoch, share.stop, number]).permutation(len(block))
            yield from _each(block, order[skip:])
            skip = 0


def _readers(corpus: Corpus) -> list[_ReadPart]:
    if isinstance(corpus, MemoryCorpus):
        return [partial(_read_memory, corpus)]
    assert isinstance(corpus, FileCorpus)
    settings = corpus.layout.settings
    pieces = [
        piece
        for part in corpus.parts
        for piece in (part.split(settings, map) if isinstance(part, FilePart) else [part])
    ]
    return [partial(piece.tables, corpus.layout) for piece in pieces]


def _read_memory(corpus: MemoryCorpus, ids_only: bool, skipped: Skipped) -> Iterator[pa.Table]:
    return corpus.convert(corpus.layout, skipped)


def _list_part(limit: int | None, read: _ReadPart) -> tuple[int, bytes, Skipped]:
    """Return a part's number of rows, a digest of their ids, and what it skips."""
    rows, digest, skipped = 0, hashlib.sha256(), Skipped()
    for table in read(True, skipped):
        ids = table["id"].to_pylist()[: None if limit is None else limit - rows]
        digest.update("".join(f"{row_id}\0" for row_id in ids).encode())
        rows += len(ids)
        if rows == limit:
            break
    return rows, digest.digest(), skipped


def _row_bytes(rows: pa.Table) -> int:
    """Estimate a row's size from its content alone, so that machines with other paths agree on it."""
    held = [pc.struct_field(pc.list_flatten(rows["images"]), "data"), rows["prompt"], rows["messages"]]
    total = sum(pc.sum(pc.binary_length(values)).as_py() or 0 for values in held)
    return _REFERENCE_BYTES + total // max(len(rows), 1)


def _read_range(parts: list[_Part], wanted: range) -> Iterator[pa.Table]:
    for index, span in overlaps((part.rows for part in parts), wanted):
        part, passed = parts[index], 0
        reads_to_the_end = part.is_whole and span.stop == part.rows
        for table in part.read(False, Skipped()):
            if len(kept := table[max(span.start - passed, 0) : max(span.stop - passed, 0)]):
                yield kept
            passed += len(table)
            if passed >= span.stop and not reads_to_the_end:
                break
        if passed < span.stop or (reads_to_the_end and passed != part.rows):
            raise UsageError(
                "the corpus has gained or lost rows since the stream counted them; "
                "leave it unchanged while it is streamed"
            )


def _in_blocks(tables: Iterator[pa.Table], size: int) -> Iterator[pa.Table]:
    held: list[pa.Table] = []
    room = size
    for table in tables:
        while len(table) >= room:
            yield pa.concat_tables([*held, table[:room]])
            held, table, room = [], table[room:], size
        held.append(table)
        room -= len(table)
    if room < size:
        yield pa.concat_tables(held)


def _each(rows: pa.Table, order: np.ndarray) -> Iterator[pa.Table]:
    return (rows.slice(index, 1) for index in order)
