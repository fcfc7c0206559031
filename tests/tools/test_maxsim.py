"""MaxSim over the stored bytes equals a plain computation over the floats that the readers give."""

import pyarrow.parquet as pq
import pytest
import torch

import vlmtap
from tests.store.compact import FORMS, WIDTH, write_compact
from tests.store.stores import write_features
from vlmtap.store.format import token_row_group
from vlmtap.store.read.store import scan_column
from vlmtap.tools.search import maxsim


def make_queries(width):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(rows, width, generator=generator) for rows in (1, 7, 3)]


def assert_exact(store, name, count):
    queries = make_queries(store.columns[name].width)
    found = maxsim.best_by_maxsim(scan_column(store, name), [query.numpy() for query in queries], count)
    pages = {one.id: one.features[name].double() for one in store if len(one.features[name])}
    for query, hits in zip(queries, found, strict=True):
        scores = {key: (query.double() @ rows.T).amax(1).sum().item() for key, rows in pages.items()}
        best = sorted(scores, key=lambda key: -scores[key])[:count]
        assert [hit[:2] for hit in hits] == [(key, pytest.approx(scores[key], abs=1e-5)) for key in best]


@pytest.fixture(scope="module")
def unfinished(tmp_path_factory):
    return vlmtap.open(write_compact(tmp_path_factory.mktemp("maxsim"), finish=False))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("count", [3, 99])
def test_each_form_is_scored_exactly_and_each_id_once(unfinished, form, count):
    assert_exact(unfinished, form, count)


def test_bfloat16_is_scored_exactly(mixed):
    assert_exact(vlmtap.open(mixed), "tokens", 99)


def test_threads_blocks_and_runs_change_nothing(unfinished, monkeypatch):
    monkeypatch.setattr(maxsim, "_QUERY_ROWS", 4)
    monkeypatch.setattr(token_row_group, "_BATCH_BYTES", 8 * 4 * WIDTH)
    threads = torch.get_num_threads()
    torch.set_num_threads(7)
    try:
        assert_exact(unfinished, "int8", 99)
        assert torch.get_num_threads() == 7
    finally:
        torch.set_num_threads(threads)


@pytest.mark.filterwarnings("error")
def test_a_shard_that_another_tool_compressed(tmp_path):
    for shard in write_compact(tmp_path, finish=False).glob("part-*"):
        pq.write_table(pq.read_table(shard), shard, compression="zstd")
    for form in FORMS:
        assert_exact(vlmtap.open(tmp_path), form, 99)


def test_a_damaged_vector_stops_the_search(tmp_path):
    rows = torch.arange(12.0).view(6, 2)
    write_features(tmp_path, {"a": {"x": rows}}, {"x": "final:all"})
    (shard,) = tmp_path.glob("part-*")
    shard.write_bytes(shard.read_bytes().replace(rows.numpy().tobytes(), (rows + 1).numpy().tobytes()))
    with pytest.raises(vlmtap.StoreError, match="checksum"):
        maxsim.best_by_maxsim(scan_column(vlmtap.open(tmp_path), "x"), [torch.ones(1, 2).numpy()], 1)


def test_ties_go_by_id_and_odd_rows_never_match(tmp_path):
    values = {"c": 2.0, "nan": torch.nan, "b": 2.0, "inf": torch.inf, "a": 2.0}
    write_features(
        tmp_path, {key: {"x": torch.full([3, 2], x)} for key, x in values.items()}, {"x": "final:all"}
    )
    scan = scan_column(vlmtap.open(tmp_path), "x")
    assert maxsim.best_by_maxsim(scan, [torch.ones(2, 2).numpy()], 9) == [[(key, 8, None) for key in "abc"]]
    with pytest.raises(vlmtap.UsageError, match="empty"):
        maxsim.best_by_maxsim(scan, [torch.ones(0, 2).numpy()], 9)
