"""Every token comes once, and every rank takes as many steps. No service is needed to show that."""

import json
from collections import Counter
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.streaming.backend import TAP, corpus, counting_record, expected_tokens, tokens_of
from vlmtap.corpus import CorpusSettings, find_corpus
from vlmtap.errors import UsageError
from vlmtap.streaming import corpus_rows
from vlmtap.streaming.corpus_rows import CorpusRows
from vlmtap.streaming.partition import Partition
from vlmtap.streaming.state import Progress, load_state, save_state
from vlmtap.streaming.token_batches import TokenShuffler
from vlmtap.types.record import Failure
from vlmtap.types.request import Message, Request


def result_of(number, count):
    if count < 0:
        return Failure(str(number), "decode", "damaged")
    return counting_record(Request(str(number), (Message("user", (str(count),)),), taps=(TAP,)))


def worker_batches(counts, share, batch_size, capacity, estimate, progress, failures):
    sample = result_of(0, 1)
    shuffler = TokenShuffler(sample.columns["h"], sample, batch_size, capacity, estimate)
    results = (result_of(number, counts[number]) for number in share.rows[progress.row :])
    return shuffler.batches(results, len(share.rows), [0], progress, failures.append)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    counts=st.lists(st.integers(-1, 30), min_size=3, max_size=40),
    world_size=st.integers(1, 3),
    workers=st.integers(1, 3),
    batch_size=st.integers(1, 20),
    spare=st.integers(0, 60),
    estimate=st.floats(0, 40),
    stop=st.integers(0, 12),
)
def test_any_corpus_and_estimate_give_each_token_once_and_resume_exactly(
    counts, world_size, workers, batch_size, spare, estimate, stop
):
    tokens, failures = [], []
    for rank in range(world_size):
        partition, taken = Partition(len(counts), rank, world_size), 0
        steps = partition.batches(estimate, batch_size) if world_size > 1 else None
        for worker in range(workers):
            share = partition.share(worker, workers, steps)
            run = (counts, share, batch_size, batch_size + spare, estimate)
            whole = list(worker_batches(*run, Progress(0, worker, workers, share.steps), []))
            progress = Progress(0, worker, workers, share.steps)
            parts = list(islice(worker_batches(*run, progress, failures), stop))
            saved = load_state(json.loads(json.dumps(save_state(progress, {}))), {})
            parts += worker_batches(*run, saved, failures)
            assert [tokens_of([batch]) for batch in parts] == [tokens_of([batch]) for batch in whole]
            tokens, taken = tokens + tokens_of(whole), taken + len(whole)
            if steps is None:
                assert all(len(batch["ids"]) == batch_size for batch in whole[:-1])
        assert steps in (None, taken)
    assert Counter(tokens) == expected_tokens(counts)
    assert sorted(int(failure.id) for failure in failures) == [n for n, x in enumerate(counts) if x < 0]


def sizes_of_rank(counts, rank, estimate):
    partition = Partition(len(counts), rank, 2)
    share = partition.share(0, 1, partition.batches(estimate, 16))
    batches = worker_batches(counts, share, 16, 128, estimate, Progress(0, 0, 1, share.steps), [])
    return [len(batch["ids"]) for batch in batches]


@pytest.mark.parametrize("rank", [0, 1])
def test_rows_of_one_length_give_full_batches_until_the_last_few(rank):
    sizes = sizes_of_rank([10] * 201, rank, 10)
    assert set(sizes[:-3]) == {16} and 8 <= min(sizes) <= max(sizes) == 16


def test_no_batch_is_empty_when_the_rest_of_a_share_fails():
    assert min(sizes_of_rank([10] * 16 + [-1] * 4 + [10] * 20, 0, 10)) > 0


def test_a_row_that_fails_only_after_resuming_costs_no_other_token():
    counts, failures = [5] * 8, []
    share, progress = Partition(8, 0, 1).share(0, 1, None), Progress(0, 0, 1, None)
    before = tokens_of(islice(worker_batches(counts, share, 4, 20, 5, progress, failures), 2))
    after = tokens_of(worker_batches([5, -1, 7, *counts[3:]], share, 4, 20, 5, progress, failures))
    lost = expected_tokens(counts) - Counter(before + after)
    assert len(set(before + after)) == len(before + after) == 40 - lost.total()
    assert {row_id for row_id, _ in lost} == {failure.id for failure in failures} == {"1", "2"}


@pytest.fixture
def manifests(tmp_path):
    rows = corpus([1] * 50)
    for name, part in {"a": rows[:3], "b": rows[3:30], "c": rows[30:31], "d": rows[31:]}.items():
        (tmp_path / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in part))
    return tmp_path


def ids_of(rows, *arguments):
    return [int(row["id"][0].as_py()) for row in rows.shuffled(0, *arguments)]


@pytest.mark.parametrize("limit", [None, 20, 30])
@pytest.mark.parametrize("block_bytes", [1 << 20, 2000])
def test_shares_of_a_corpus_in_several_files_cover_it(manifests, monkeypatch, block_bytes, limit):
    monkeypatch.setattr(corpus_rows, "BLOCK_BYTES", block_bytes)
    rows = CorpusRows(find_corpus(f"{manifests}/*.jsonl", CorpusSettings()), limit)
    shares = [range(11), range(11, rows.count)]
    epochs = [[number for share in shares for number in ids_of(rows, epoch, share)] for epoch in (0, 1)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(limit or 50)) != epochs[0] != epochs[1]
    for skip in (1, 7, 8, 39):
        assert ids_of(rows, 0, shares[1], skip) == epochs[0][11 + skip :]


@pytest.mark.parametrize("lines", [0, 2])
def test_a_corpus_that_changes_is_refused(manifests, lines):
    rows = CorpusRows(find_corpus(f"{manifests}/*.jsonl", CorpusSettings()), None)
    (manifests / "c.jsonl").write_text((manifests / "c.jsonl").read_text() * lines)
    with pytest.raises(UsageError, match="gained or lost rows"):
        ids_of(rows, 0, range(50))
