"""The unit that an epoch permutes: consecutive row groups of one shard."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from vlmtap.errors import StoreError
from vlmtap.store.folder import Folder
from vlmtap.store.scan import Scan
from vlmtap.store.shards import open_shard
from vlmtap.store.token_group import Rows, TokenGroup
from vlmtap.store.urls import open_location

_COUNTING_THREADS = 16


@dataclass(slots=True)
class Stretch:
    shard: str
    first_group: int
    checksums: list[int]
    """One for each row group, since a running job may rewrite a shard under the same name."""
    rows: int = 0


def find_stretches(scan: Scan, most_rows: int) -> list[Stretch]:
    """Count every shard's rows, fetching no features. Only a lone row group may exceed `most_rows`."""
    with ThreadPoolExecutor(_COUNTING_THREADS) as pool:
        by_shard = pool.map(partial(_cut_shard, scan, most_rows), scan.shards)
        return [stretch for stretches in by_shard for stretch in stretches]


def _cut_shard(scan: Scan, most_rows: int, shard: str) -> list[Stretch]:
    stretches: list[Stretch] = []
    with open_shard(open_location(scan.url), scan.manifest, shard) as file:
        for number in range(file.num_row_groups):
            group = TokenGroup(file, number, scan.column, scan.shards[shard])
            if not stretches or stretches[-1].rows + group.rows > most_rows:
                stretches.append(Stretch(shard, number, []))
            stretches[-1].checksums.append(group.checksum)
            stretches[-1].rows += group.rows
    return stretches


def read_stretch(scan: Scan, stretch: Stretch, wanted: slice) -> Iterator[Rows]:
    passed = 0
    for piece in _pieces(scan, stretch):
        kept = slice(max(wanted.start - passed, 0), wanted.stop - passed)
        yield {name: array[kept] for name, array in piece.items()}
        passed += len(piece["ids"])
        if passed >= wanted.stop:
            return


def _pieces(scan: Scan, stretch: Stretch) -> Iterator[Rows]:
    changed = StoreError(f"{scan.url}/{stretch.shard} changed while in use; open the store again")
    location = open_location(scan.url)
    # A folder is read page by page, which stays in the CPU's cache. On S3 that would be a request each.
    buffer_size = 1 << 16 if isinstance(location, Folder) else 0
    with open_shard(location, scan.manifest, stretch.shard, buffer_size) as file:
        for number, checksum in enumerate(stretch.checksums, stretch.first_group):
            if number >= file.num_row_groups:
                raise changed
            group = TokenGroup(file, number, scan.column, scan.shards[stretch.shard])
            if group.checksum != checksum:
                raise changed
            yield from group
