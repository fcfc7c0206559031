"""Changing stored rows in place, and the reasons why an older store cannot be continued."""

from dataclasses import replace

import pytest

from tests.store.records import MANIFEST, assert_same, make_record, plain_rows, write_shard
from vlmtap.errors import StoreError, UsageError
from vlmtap.store import WriteSession, open_store
from vlmtap.store.format.row_digest import RowDigest, hash_of_labels
from vlmtap.store.format.scratch import open_scratch
from vlmtap.store.format.shards import REPLACEMENTS
from vlmtap.store.write import writer
from vlmtap.store.write.id_tables import load_rows
from vlmtap.store.write.replacing import replace_labels, replace_rows
from vlmtap.store.write.session import refuse_differences

OLD, NEW = "1" * 24, "2" * 56


def digests(session):
    with open_scratch() as scratch:
        load_rows(scratch, "stored", session.target, session.shards(), with_digests=True)
        return {row["id"]: RowDigest.parse(row["digest"]) for row in scratch.rows("FROM stored")}


def test_successors_are_hidden_until_they_replace_the_old_rows_in_one_step(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "ROW_GROUP_ROWS", 2)
    with WriteSession(tmp_path, MANIFEST) as session:
        write_shard(session.target, [*"abc"], digest=OLD)
        write_shard(session.target, ["d"], digest=OLD)
        session.finish()
        write_shard(replace(session.target, prefix=REPLACEMENTS), [*"dba"], digest=NEW, rows=5, text="new")
        (source,), before = session.shards(REPLACEMENTS), plain_rows(tmp_path)
        name = writer.shard_name("abc")
        ended = session.target
        session.shut_out_writers()
        with pytest.raises(StoreError, match="no longer holds the lease"):
            replace_rows(ended, name, {source: {"a", "b"}})
        assert plain_rows(tmp_path) == before and open_store(tmp_path)["a"].output_text == "a cat"

        replace_rows(session.target, name, {source: {"a", "b"}})
        assert [row["output_text"] for row in plain_rows(tmp_path)] == ["new", "new", "a cat", "a cat"]
        assert {key: one.text[0] for key, one in digests(session).items()} == dict(
            zip("abcd", "2211", strict=True)
        )
    store = open_store(tmp_path)
    assert_same(store["b"], make_record("b", rows=5, text="new"))
    assert_same(store["c"], make_record("c"))


def test_new_labels_leave_the_features_and_the_other_rows_alone(tmp_path):
    label = {"label": 77, "captions": None}
    with WriteSession(tmp_path, MANIFEST) as session:
        write_shard(session.target, [*"abc"], digest=OLD)
        replace_labels(session.target, *session.shards(), {"b": label})
        labels = {key: one.labels for key, one in digests(session).items()}
    expected = [make_record("a"), replace(make_record("b"), meta=label), make_record("c")]
    for record, wanted in zip(open_store(tmp_path), expected, strict=True):
        assert_same(record, wanted)
        assert labels[record.id] == hash_of_labels(wanted.meta)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ({}, {"conversation_version": 2}, "conversation format"),
        ({"embedding": "a"}, {"embedding": "b"}, "another prompt, image size"),
        ({}, {"embedding": "b"}, "--tap final:last"),
        ({}, {"generation_config": {"top_k": 1}}, "generation_config.json"),
        ({"longrope_factors": "short"}, {"longrope_factors": "long"}, "max_model_len"),
        ({"video": {"fps": 1}}, {"video": {"fps": 1, "frames_chosen": "by timestamp"}}, "their timestamps"),
        ({"model": "a"}, {"model": "b", "conversation_version": 2}, "model was 'a', now 'b'"),
    ],
)
def test_a_store_of_an_old_default_is_refused_in_plain_words(old, new, reason):
    with pytest.raises(UsageError, match=reason):
        refuse_differences("run", replace(MANIFEST, settings=old), replace(MANIFEST, settings=new))
