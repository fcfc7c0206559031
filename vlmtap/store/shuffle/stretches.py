"""The unit that an epoch permutes: consecutive row groups of one shard."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from vlmtap.store.footer import GroupCounts, noted_groups
from vlmtap.store.scan import Scan
from vlmtap.store.scratch import read_each
from vlmtap.store.shards import open_shard
from vlmtap.store.token_group import Rows, TokenGroup


@dataclass(slots=True)
class Stretch:
    shard: str
    first_group: int
    checksums: list[int]
    """One for each row group, to confirm that it holds the rows that the footer counted."""
    rows: int = 0


def find_stretches(scan: Scan, most_rows: int) -> list[Stretch]:
    """Count every shard's rows, fetching no features. Only a lone row group may exceed `most_rows`."""
    stretches: list[Stretch] = []
    counted = read_each(partial(_count_groups, scan), scan.shards)
    for shard, groups in zip(scan.shards, counted, strict=True):
        for number, (rows, checksum) in enumerate(groups):
            if not number or stretches[-1].rows + rows > most_rows:
                stretches.append(Stretch(shard, number, []))
            stretches[-1].checksums.append(checksum)
            stretches[-1].rows += rows
    return stretches


def _count_groups(scan: Scan, shard: str) -> GroupCounts:
    skip = scan.shards[shard]
    with open_shard(scan.location, scan.manifest, shard) as file:
        if not skip and (noted := noted_groups(file, scan.column.name)):
            return noted
        groups = (TokenGroup(file, number, scan.column, skip) for number in range(file.num_row_groups))
        return [(group.rows, group.checksum) for group in groups]


def read_stretch(scan: Scan, stretch: Stretch, wanted: slice) -> Iterator[Rows]:
    passed = 0
    for piece in _pieces(scan, stretch):
        kept = slice(max(wanted.start - passed, 0), wanted.stop - passed)
        yield {name: array[kept] for name, array in piece.items()}
        passed += len(piece["ids"])
        if passed >= wanted.stop:
            return


def _pieces(scan: Scan, stretch: Stretch) -> Iterator[Rows]:
    changed = scan.location.changed(stretch.shard)
    with open_shard(scan.location, scan.manifest, stretch.shard) as file:
        for number, checksum in enumerate(stretch.checksums, stretch.first_group):
            if number >= file.num_row_groups:
                raise changed
            group = TokenGroup(file, number, scan.column, scan.shards[stretch.shard])
            if group.checksum != checksum:
                raise changed
            yield from group
