"""Files that rot, go missing or come from elsewhere."""

import pickle
import shutil
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tests.store.records import COLUMNS, MANIFEST, assert_same, make_record, write_shard
from vlmtap.cli import main
from vlmtap.errors import StoreError
from vlmtap.store import ShardWriter, Store, Totals, WriteSession, open_store, read_shard_ids, write_failures
from vlmtap.store.format.shards import shard_name
from vlmtap.types.record import Failure

SHARD = shard_name("ab")
READERS = {
    "iteration": (list, "tokens"),
    "look-up": (lambda store: store["a"], "tokens"),
    "matrix": (lambda store: store.matrix(), "pooled"),
    "shuffled": (lambda store: list(store.shuffled()), "tokens"),
}


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    folder = tmp_path_factory.mktemp("intact")
    with WriteSession(folder, MANIFEST) as session:
        write_shard(session.target, ["a", "b"])
        write_shard(session.target, ["c"])
        write_failures(session.target, [Failure("z", "read", "no such file")])
        session.finish()
    return folder


@pytest.fixture
def run(intact, folder):
    return shutil.copytree(intact, folder)


def flip(path, data):
    """Change one bit of the first `data` in a file."""
    content = bytearray(path.read_bytes())
    content[content.index(data)] ^= 1
    path.write_bytes(content)


def flip_feature(run, column):
    flip(run / SHARD, make_record("a").features[column].view(torch.uint8).numpy().tobytes())


def export(run):
    return main(["export", str(run), str(run.parent / "out.npy"), "--column", "pooled"])


@pytest.mark.parametrize("reader", READERS)
def test_a_changed_bit_stops_each_reader(run, reader):
    read, column = READERS[reader]
    flip_feature(run, column)
    with pytest.raises(StoreError, match=f"{SHARD}.*checksum"):
        read(open_store(run))


def test_a_changed_bit_stops_export(run, capsys):
    flip_feature(run, "pooled")
    assert export(run) == 1 and SHARD in capsys.readouterr().err


def test_a_changed_id_or_cause_is_seen(run):
    flip(run / SHARD, b"a\x01\x00\x00\x00b")
    with pytest.raises(StoreError, match=SHARD):
        read_shard_ids(str(run), SHARD)
    (errors,) = run.glob("_errors/*")
    flip(errors, b"no such file")
    with pytest.raises(StoreError, match=errors.name):
        open_store(run).errors()


def test_reconciling_does_not_give_damage_a_new_checksum(run):
    shutil.rmtree(run / "_index")
    shutil.copy(run / shard_name("c"), run / "part-0.parquet")
    with WriteSession(run, MANIFEST) as session:
        write_shard(session.target, ["c", "d"])
        damaged = run / shard_name("cd")
        flip(damaged, make_record("d").features["pooled"].numpy().tobytes())
        with pytest.raises(StoreError, match=damaged.name):
            session.finish()


def narrower(record):
    record.features["pooled"] = record.features["pooled"][:2]
    return record


STRANGERS = {
    "width": ({"columns": (replace(COLUMNS[0], width=2), COLUMNS[1])}, narrower),
    "tap": ({"columns": (replace(COLUMNS[0], tap="final:last"), COLUMNS[1])}, lambda record: record),
    "model": ({"settings": {**MANIFEST.settings, "model": "other"}}, lambda record: record),
    "meta": ({"meta_type": None}, lambda record: replace(record, meta={})),
}


@pytest.mark.parametrize("kind", STRANGERS)
def test_a_shard_of_another_store_stops_each_reader(run, tmp_path, capsys, kind):
    change, fit = STRANGERS[kind]
    with WriteSession(tmp_path / "other", replace(MANIFEST, **change)) as session:
        writer = ShardWriter(session.target, ["a", "b"])
        for row_id in "ab":
            writer.write(fit(make_record(row_id)))
        writer.commit()
    shutil.copy(tmp_path / "other" / SHARD, run)
    for read, _ in READERS.values():
        with pytest.raises(StoreError, match=f"{SHARD} is not of this store"):
            read(open_store(run))
    assert export(run) == 1 and SHARD in capsys.readouterr().err


def test_any_other_parquet_file_is_named(run):
    pq.write_table(pa.table({"x": [1]}), run / "part-0.parquet")
    with pytest.raises(StoreError, match=r"part-0\.parquet is not of this store"):
        len(open_store(run))


def test_tokens_of_another_width_are_seen_without_a_label_that_says_so(run):
    table = pq.read_table(run / SHARD)
    doubled = pa.array([data * 2 for data in table["tokens"].to_pylist()], pa.large_binary())
    pq.write_table(table.set_column(table.column_names.index("tokens"), "tokens", doubled), run / SHARD)
    for reader in ("iteration", "look-up", "shuffled"):
        with pytest.raises(StoreError, match=f"{SHARD}.*one row for each position"):
            READERS[reader][0](open_store(run))


def test_a_shard_without_checksums_is_read(run):
    pq.write_table(pq.read_table(run / SHARD).replace_schema_metadata(), run / SHARD)
    assert_same(open_store(run)["a"], make_record("a"))
    assert open_store(run).matrix()[0] == ["a", "b", "c"]


def test_a_missing_shard_stops_export_until_its_rows_are_stored_again(run, capsys, caplog):
    (run / SHARD).unlink()
    assert export(run) == 1 and SHARD in capsys.readouterr().err
    assert not caplog.text and not (run.parent / "out.npy").exists()

    with WriteSession(run, MANIFEST) as session:
        write_shard(session.target, ["a", "b", "d"])
        assert export(run) == 2 and SHARD not in capsys.readouterr().err  # unfinished, but no row is lost
        session.finish()
    assert open_store(run).ids() == list("abcd") and not caplog.text


@pytest.mark.parametrize("read", [len, Store.ids, Store.table, *(read for read, _ in READERS.values())])
def test_a_missing_shard_stops_every_reader(run, read):
    (run / SHARD).unlink()
    with pytest.raises(StoreError, match=rf"lost 2 of its rows.*{SHARD}.*partial=True"):
        read(open_store(run))


def test_what_is_left_can_be_inspected_and_read_on_request(run, caplog):
    (run / SHARD).unlink()
    assert open_store(run).summary()["rows"] == 1 and SHARD in caplog.text
    store = pickle.loads(pickle.dumps(open_store(run, partial=True)))
    assert [record.id for record in store] == store.matrix()[0] == ["c"]


def test_a_job_that_does_not_redo_a_missing_shard_says_so(run, caplog):
    (run / SHARD).unlink()
    with WriteSession(run, MANIFEST) as session:
        assert session.finish().stored == 1
    assert SHARD in caplog.text


def damage_a_page(index):
    flip(index, b"a\x01\x00\x00\x00b")


def damage_the_bounds(index):
    index.write_bytes(index.read_bytes().replace(b"\x01c\x18\x01a", b"\x01b\x18\x01a"))


def replace_by_another_file(index):
    pq.write_table(pa.table({"x": [1]}), index)


@pytest.mark.parametrize("damage", [damage_a_page, damage_the_bounds, replace_by_another_file])
def test_a_damaged_index_is_rebuilt(run, damage):
    index = run / "_index/ids.parquet"
    sound = index.read_bytes()
    damage(index)
    assert index.read_bytes() != sound
    assert open_store(run).ids() == ["a", "b", "c"] and "c" in open_store(run)
    assert_same(open_store(run)["a"], make_record("a"))
    with WriteSession(run, MANIFEST) as session:
        assert session.finish() == Totals(stored=3, failed=1)
    assert index.read_bytes() == sound
