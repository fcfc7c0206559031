import pickle
from collections import Counter
from contextlib import suppress
from itertools import chain, product

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import vlmtap
from tests.store.records import MANIFEST
from tests.store.stores import TOKEN_KEYS, token_keys, write_features, write_mixed
from vlmtap.store import WriteSession
from vlmtap.store.format import token_row_group
from vlmtap.store.format.pages import read_pages
from vlmtap.store.read.shuffle import buffer
from vlmtap.store.read.shuffle.buffer import shuffled_batches
from vlmtap.store.read.shuffle.partition import RankPartition

ROW_BYTES = 40


def epoch(batches):
    return [key for batch in batches for key in token_keys(**batch)]


@given(st.integers(0, 60), st.integers(1, 9), st.integers(1, 5), st.integers(1, 5))
def test_shares_tile_the_rows_and_give_every_rank_as_many_batches(rows, batch_size, ranks, workers):
    shares = [RankPartition(rows, batch_size, rank, ranks) for rank in range(ranks)]
    assume(rows // ranks >= shares[0].batches)
    line = []
    for share in shares:
        parts = [(span, list(sizes)) for span, sizes in (share.of_worker(n, workers) for n in range(workers))]
        assert all(len(span) == sum(sizes) for span, sizes in parts)
        sizes = [size for _, sizes in parts for size in sizes]
        assert len(sizes) == shares[0].batches and all(0 < size <= batch_size for size in sizes)
        assert set(sizes[:-2]) <= {batch_size}
        line += chain(*(span for span, _ in parts))
    assert line == list(range(rows))


@settings(max_examples=50)
@given(st.lists(st.integers(1, 5)), st.lists(st.integers(0, 40)), st.integers(5, 20))
def test_the_buffer_gives_back_what_it_took(sizes, cuts, capacity):
    rows = np.arange(sum(sizes))
    pieces = ({"ids": piece} for piece in np.split(rows, sorted(cuts)))
    batches = [
        b["ids"] for b in shuffled_batches(pieces, len(rows), iter(sizes), capacity, np.random.default_rng(0))
    ]
    assert list(map(len, batches)) == sizes and sorted(chain(*batches)) == list(rows)


@pytest.mark.parametrize(("ranks", "buffer_rows"), [(1, 7), (3, 20), (4, 999)])
def test_ranks_read_every_row_once(mixed, ranks, buffer_rows):
    store, seen = vlmtap.open(mixed), Counter()
    for rank in range(ranks):
        dataset = store.shuffled(
            batch_size=7, buffer_bytes=buffer_rows * ROW_BYTES, rank=rank, world_size=ranks
        )
        batches = list(dataset)
        assert len(batches) == len(dataset) == -(-len(TOKEN_KEYS) // (7 * ranks))
        assert batches[0]["features"].dtype == torch.bfloat16
        seen.update(epoch(batches))
    assert seen == TOKEN_KEYS


def test_persistent_workers_read_every_row_once_in_a_new_order(mixed):
    dataset = vlmtap.open(mixed).shuffled(batch_size=16, buffer_bytes=20 * ROW_BYTES)
    loader = DataLoader(dataset, batch_size=None, num_workers=2, persistent_workers=True)
    orders = []
    for number in (0, 1, 0):
        dataset.set_epoch(number)
        orders.append(epoch(loader))
        assert Counter(orders[-1]) == TOKEN_KEYS
    assert orders[0] == orders[2] != orders[1]


def test_the_seed_decides_the_order(mixed):
    first, other = (vlmtap.open(mixed).shuffled(batch_size=16, seed=seed) for seed in (0, 1))
    assert epoch(first) == epoch(pickle.loads(pickle.dumps(first))) != epoch(other)
    assert len(set(next(iter(first))["ids"])) > 8


def test_the_rank_comes_from_torch(mixed, monkeypatch):
    store = vlmtap.open(mixed)
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(vlmtap.UsageError, match="init_process_group"):
        store.shuffled()
    for name, value in {"is_initialized": True, "get_rank": 1, "get_world_size": 3}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    assert epoch(store.shuffled()) == epoch(store.shuffled(rank=1, world_size=3))


def test_memory_follows_the_buffer_and_not_the_store(tmp_path):
    features = {str(number): {"tokens": torch.ones(64, 512)} for number in range(32)}
    dataset = vlmtap.open(write_features(tmp_path, features)).shuffled(batch_size=16, buffer_bytes=1 << 18)
    before = pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() - before for _ in dataset]
    assert len(held) == 128 and 1 << 17 < max(held) < 1 << 20  # of 4 MiB


def test_a_shard_that_is_rewritten_meanwhile_stops_the_epoch(tmp_path):
    dataset = vlmtap.open(write_mixed(tmp_path)).shuffled()
    with WriteSession(tmp_path, MANIFEST) as session:
        session.finish()
    with pytest.raises(vlmtap.StoreError, match="changed while in use"):
        list(dataset)


def test_rows_that_do_not_match_their_positions_are_refused(tmp_path):
    write_features(tmp_path, {"a": {"x": torch.ones(1, 2)}, "b": {"x": torch.ones(2, 2)}})
    (path,) = tmp_path.glob("part-*")
    table = pq.read_table(path)
    pq.write_table(table.set_column(table.column_names.index("x"), "x", table["x"].take([1, 0])), path)
    with pytest.raises(vlmtap.StoreError, match=f"{path.name}.*one row for each position"):
        list(vlmtap.open(tmp_path).shuffled())


PLAIN = {"compression": "none", "use_dictionary": False, "write_statistics": False}


@pytest.mark.parametrize(
    "options",
    [
        {},
        PLAIN | {"data_page_version": "1.0", "write_page_checksum": True},
        PLAIN | {"data_page_version": "2.0", "max_rows_per_page": 700},
    ],
)
def test_a_shard_that_another_tool_has_rewritten(tmp_path, monkeypatch, options):
    monkeypatch.setattr(token_row_group, "_BATCH_BYTES", 1000)
    monkeypatch.setattr(buffer, "_STEP_BYTES", 100)
    rows = torch.arange(3000.0).view(1000, 3, 1)
    write_features(tmp_path, {"0": {"x": rows[0]}})
    (path,) = tmp_path.glob("part-*")
    table = pq.read_table(path).take([0] * len(rows))
    table = table.set_column(0, "id", pa.array(map(str, range(len(rows)))))
    blobs = pa.array([row.numpy().tobytes() for row in rows], pa.large_binary())
    pq.write_table(table.set_column(4, "x", blobs), path, **options)
    batches = list(vlmtap.open(tmp_path).shuffled(batch_size=200, buffer_bytes=20_000))
    features, ids, positions = (
        np.concatenate([b[key] for b in batches]) for key in ("features", "ids", "positions")
    )
    assert features[:, 0].tolist() == list(ids.astype(int) * 3 + positions)
    assert sorted(features[:, 0]) == list(range(3000))


def test_no_changed_bit_of_a_page_or_its_header_gives_other_values(tmp_path):
    write_features(tmp_path, {"a": {"x": torch.ones(1, 2)}, "b": {"x": torch.ones(2, 2)}})
    (path,) = tmp_path.glob("part-*")
    content, chunk = path.read_bytes(), pq.read_metadata(path).row_group(0).column(4)
    for byte, bit in product(range(chunk.total_compressed_size), range(8)):
        damaged = bytearray(content)
        damaged[chunk.data_page_offset + byte] ^= 1 << bit
        with suppress(pa.ArrowInvalid):
            pages = read_pages(pa.BufferReader(damaged), chunk, [8, 16])
            assert [(count, bytes(data)) for count, data in pages] == [(2, np.ones(6, "f4").tobytes())]


def test_a_compressed_shard_has_its_checksums_verified_too(tmp_path):
    write_features(tmp_path, {"a": {"x": torch.ones(1, 2)}, "b": {"x": torch.ones(2, 2)}})
    (path,) = tmp_path.glob("part-*")
    pq.write_table(pq.read_table(path), path, write_page_checksum=True, use_dictionary=False)
    content, chunk = bytearray(path.read_bytes()), pq.read_metadata(path).row_group(0).column(4)
    content[chunk.data_page_offset + chunk.total_compressed_size - 1] ^= 1
    path.write_bytes(content)
    with pytest.raises(vlmtap.StoreError, match="checksum"):
        list(vlmtap.open(tmp_path).shuffled())


def test_counting_reads_only_footers(tmp_path, monkeypatch):
    store = vlmtap.open(write_features(tmp_path, {str(n): {"x": torch.ones(n, 40)} for n in range(5)}))
    monkeypatch.delattr(pq.ParquetFile, "read_row_group")
    assert len(store.shuffled(batch_size=1)) == 10


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"seed": -1}, "seed"),
        ({"batch_size": 2, "buffer_bytes": 2 * ROW_BYTES - 1}, "raise buffer_bytes"),
        ({"rank": 0}, "world_size"),
        ({"rank": 2, "world_size": 2}, "world_size"),
        ({"rank": 0, "world_size": 1000}, "fewer ranks"),
    ],
)
def test_bad_options(mixed, options, cause):
    with pytest.raises(vlmtap.UsageError, match=cause):
        vlmtap.open(mixed).shuffled(**options)


def test_pages_that_are_read_together_are_each_verified(tmp_path):
    rows = torch.arange(12.0).view(6, 1, 2)
    write_features(tmp_path, {str(number): {"x": row} for number, row in enumerate(rows)})
    (path,) = tmp_path.glob("part-*")
    pq.write_table(pq.read_table(path), path, write_page_checksum=True, max_rows_per_page=2, **PLAIN)
    content, chunk = path.read_bytes(), pq.read_metadata(path).row_group(0).column(4)
    lengths, run_bytes = [8] * 6, chunk.total_compressed_size - 1
    runs = list(read_pages(pa.BufferReader(content), chunk, lengths, run_bytes))
    assert [count for count, _ in runs] == [4, 2]
    assert b"".join(data for _, data in runs) == rows.numpy().tobytes()
    for row in rows:
        damaged = bytearray(content)
        damaged[content.index(row.numpy().tobytes(), chunk.data_page_offset)] ^= 1
        with pytest.raises(pa.ArrowInvalid, match="checksum"):
            list(read_pages(pa.BufferReader(damaged), chunk, lengths, run_bytes))
