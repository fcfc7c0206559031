"""Ranges of consecutive row groups in a shard, which are the units that an epoch permutes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from vlmtap.store.format.footer import GroupCounts, footer_groups
from vlmtap.store.format.parquet import open_parquet
from vlmtap.store.format.scratch import read_each
from vlmtap.store.format.shards import open_shard
from vlmtap.store.format.token_row_group import Rows, TokenRowGroup
from vlmtap.store.read.scan import ColumnScan


@dataclass(slots=True)
class RowGroupRange:
    shard: str
    first_group: int
    checksums: list[int]
    """One for each row group, to confirm that it holds the rows that the footer counted."""
    rows: int = 0


def find_row_group_ranges(scan: ColumnScan, most_rows: int) -> list[RowGroupRange]:
    """Split the shards into ranges of at most `most_rows` token rows, without fetching features.

    Only a range of a single row group may be larger.
    """
    group_ranges: list[RowGroupRange] = []
    counted = read_each(partial(_count_groups, scan), scan.shards)
    for shard, groups in zip(scan.shards, counted, strict=True):
        for number, (rows, checksum) in enumerate(groups):
            if not number or group_ranges[-1].rows + rows > most_rows:
                group_ranges.append(RowGroupRange(shard, number, []))
            group_ranges[-1].checksums.append(checksum)
            group_ranges[-1].rows += rows
    return group_ranges


def _count_groups(scan: ColumnScan, shard: str) -> GroupCounts:
    skip = scan.shards[shard]
    with open_shard(scan.location, scan.manifest, shard) as file:
        if not skip and (noted := footer_groups(file, scan.column.name)):
            return noted
        groups = (TokenRowGroup(file, number, scan.column, skip) for number in range(file.num_row_groups))
        return [(group.rows, group.checksum) for group in groups]


def read_row_group_range(
    scan: ColumnScan, group_range: RowGroupRange, wanted: slice, run_bytes: int
) -> Iterator[Rows]:
    passed = 0
    for piece in _pieces(scan, group_range, run_bytes):
        kept = slice(max(wanted.start - passed, 0), wanted.stop - passed)
        yield {name: array[kept] for name, array in piece.items()}
        passed += len(piece["ids"])
        if passed >= wanted.stop:
            return


def _pieces(scan: ColumnScan, group_range: RowGroupRange, run_bytes: int) -> Iterator[Rows]:
    changed = scan.location.changed(group_range.shard)
    # `_count_groups` has checked the schema, and the location opens only the version that it checked.
    with open_parquet(scan.location, group_range.shard) as file:
        for number, checksum in enumerate(group_range.checksums, group_range.first_group):
            if number >= file.num_row_groups:
                raise changed
            group = TokenRowGroup(file, number, scan.column, scan.shards[group_range.shard], run_bytes)
            if group.checksum != checksum:
                raise changed
            yield from group
