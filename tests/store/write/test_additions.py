"""Taps that are added to a store later."""

import pickle
import shutil
from dataclasses import replace

import pyarrow.parquet as pq
import pytest
import torch

from tests.store.records import COLUMNS, MANIFEST, assert_same, make_record
from vlmtap.cli import main
from vlmtap.errors import UsageError
from vlmtap.jobs.add_taps import see_only_the_prompt, write_session
from vlmtap.store import ShardWriter, WriteSession, open_store

FIRST = replace(MANIFEST, columns=(replace(COLUMNS[0], name="first"),))
IDS = list("abcdef")


def whole(row_id):
    record = make_record(row_id)
    record.features["first"] = -record.features["pooled"]
    return replace(record, columns={column.name: column for column in (*FIRST.columns, *COLUMNS)})


def fill(session, batches, change=lambda record: record):
    for ids in batches:
        writer = ShardWriter(session.target, list(ids))
        for row_id in ids:
            writer.write(change(whole(row_id)))
        writer.commit()


def begin(url):
    with WriteSession(url, FIRST) as session:
        fill(session, ["abc", "fed"])
        session.finish()
    return url


def adding(url, manifest=MANIFEST):
    return write_session(str(url), manifest, adding=True)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return begin(tmp_path_factory.mktemp("first"))


@pytest.fixture
def run(first, folder):
    return shutil.copytree(first, folder)


def test_readers_see_one_store(url):
    with adding(begin(url)) as session:
        fill(session, ["fa", "bed", "cb"])
    store = pickle.loads(pickle.dumps(open_store(url)))
    assert list(store.columns) == ["first", "pooled", "tokens"]
    assert sorted(record.id for record in store) == IDS
    for record in (*store, store["e"]):
        assert_same(record, whole(record.id))
    ids, values = store.matrix(["first", "pooled"], ids=IDS[::-1])
    assert torch.equal(values[:, 1], torch.stack([whole(row_id).features["pooled"] for row_id in ids]))
    assert torch.equal(values[:, 0], -values[:, 1])


def test_tables_batches_and_exports_have_the_added_taps(run, tmp_path):
    with adding(run) as session:
        fill(session, ["fa", "bed", "cb"])
        session.finish()
    store = open_store(run)
    assert store.table()["pooled"].to_pylist() == [whole(x).features["pooled"].tolist() for x in IDS]
    assert torch.equal(store.dataset(["first", "tokens"])[4]["tokens"], whole("e").features["tokens"])
    assert sorted(next(iter(store.shuffled()))["ids"]) == sorted(IDS * 3)
    assert main(["export", str(run), str(tmp_path / "x.npy"), "--column", "pooled"]) == 0
    assert len(pq.read_table(tmp_path / "x.npy.ids.parquet")) == len(pq.read_table(run)) == 6

    shutil.rmtree(run / "_added")
    assert list(open_store(run).columns) == ["first"]


def test_rows_that_lack_the_taps_are_announced(run, caplog, capsys):
    with adding(run) as session:
        fill(session, ["ab"])
    store = open_store(run)
    assert store.matrix("first")[0] == IDS and not caplog.text
    assert store.matrix("pooled")[0] == ["a", "b"] and "4 of 6 rows" in caplog.text
    assert list(store["c"].features) == list(store["c"].columns) == ["first"]
    assert store.table()["pooled"].null_count == 4 and len(store.dataset("tokens")) == 2
    assert main(["inspect", str(run)]) == 0 and "--add-taps job again" in capsys.readouterr().out


def test_a_row_that_was_made_from_other_tokens_is_taken_out(run):
    changes = {
        "a": {"prompt_token_ids": [1]},
        "b": {"output_token_ids": [9, 8]},
        "c": {"output_token_ids": []},
    }
    with adding(run) as session:
        fill(session, ["abc", "def"], lambda record: replace(record, **changes.get(record.id, {})))
    assert sorted(record.id for record in open_store(run) if "tokens" in record.features) == list("cdef")
    with adding(run) as session:
        session.finish()
    store = open_store(run)
    assert store.matrix("pooled")[0] == list("cdef")
    assert [(failure.id, failure.stage) for failure in store.errors()] == [("a", "request"), ("b", "capture")]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            {"settings": {**MANIFEST.settings, "model": "big"}, "columns": COLUMNS[1:]},
            "model was 'tiny', now 'big'",
        ),
        ({"columns": (replace(COLUMNS[1], name="FIRST"),)}, "already has a column 'first'"),
        ({"columns": COLUMNS[1:]}, "to resume, all that came with tokens"),
    ],
)
def test_other_settings_and_taken_names_are_refused(run, change, cause):
    with adding(run):
        pass
    with pytest.raises(UsageError, match=cause), adding(run, replace(MANIFEST, **change)):
        pass
    assert len(list(run.glob("_added/*"))) == 1


def test_which_taps_need_tokens_generated():
    assert see_only_the_prompt(
        ["vision.3", "layer.*:image:mean", "layer.1.attention:image", "final:text/-2.."]
    )
    for tap in ("final:all", "final:-2../prompt", "logprob", "layer.1.attention[generated]:image"):
        assert not see_only_the_prompt(["final:last", tap])
