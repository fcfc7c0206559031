import subprocess
import sys

import pytest
import torch

import vlmtap
from tests.store.stores import RECORDS, write_features, write_mixed
from tests.streaming.backend import features_of
from vlmtap.errors import UsageError
from vlmtap.tools import statistics as module

COUNTS = [3, 9, 0, 14, -1, 6, 1]


def assert_describes(count, mean, variance, covariance, rows):
    rows = rows.double()
    assert count == len(rows)
    for found, expected in ((mean, rows.mean(0)), (variance, rows.var(0)), (covariance, rows.T.cov())):
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)


def assert_by_label(stats, rows_by_label):
    assert stats.count.keys() == rows_by_label.keys()
    for label, rows in rows_by_label.items():
        assert_describes(*(field[label] for field in vars(stats).values()), rows)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(module, "_BLOCK_BYTES", 100)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("name", ["pooled", "tokens"])
def test_a_store_s_statistics_are_those_of_its_rows(tmp_path, name):
    store, by_label = vlmtap.open(write_mixed(tmp_path)), {}
    for record in RECORDS.values():
        if (rows := record.features[name]) is not None and len(rows):
            by_label.setdefault(record.meta["label"], []).append(rows.view(-1, 4))
    by_label = {label: torch.cat(rows) for label, rows in by_label.items()}
    stats = vlmtap.statistics(store, name, covariance=True)
    assert_describes(*vars(stats).values(), torch.cat(list(by_label.values())))
    plain = vlmtap.statistics(store, name, by="label")
    assert plain.covariance is None and plain.count == {label: len(x) for label, x in by_label.items()}
    expected = {label: rows.double().var(0) for label, rows in by_label.items()}
    torch.testing.assert_close(plain.variance, expected, equal_nan=True)


def test_a_huge_mean_does_not_cost_the_variance(tmp_path):
    rows = 1e7 + torch.randint(3, (200, 4), generator=torch.Generator().manual_seed(0)).float()
    store = vlmtap.open(write_features(tmp_path, {str(n): {"h": x} for n, x in enumerate(rows.split(5))}))
    assert_describes(*vars(vlmtap.statistics(store, covariance=True)).values(), rows)


def rows_by_label():
    rows = [features_of(number, max(count, 0)) for number, count in enumerate(COUNTS)]
    return {"a": torch.cat(rows[::2]), "b": torch.cat(rows[1::2])}


@pytest.mark.parametrize("options", [{}, {"rank": 1, "world_size": 2, "unit": "request"}])
def test_a_stream_s_statistics_cover_its_whole_corpus(stream_of, options):
    stream = stream_of(COUNTS, **options)
    assert_by_label(vlmtap.statistics(stream, "h", by="label", covariance=True), rows_by_label())
    assert stream.failed == 1


def test_a_stream_s_strongest_examples(stream_of):
    (examples,) = stream_of(COUNTS).top_examples(latents=[1], k=2).values()
    assert (examples.ids, examples.positions.tolist()) == (["3", "1"], [13, 8])


RANK = """
import sys, torch, vlmtap
from tests.streaming.backend import TAP, corpus
url, folder, rank = sys.argv[1:]
torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=int(rank), world_size=2)
stream = vlmtap.stream(corpus(%s), url, tap=TAP)
stats = vlmtap.statistics(stream, by="label", covariance=True)
torch.save((stats, stream.top_examples(latents=[1], k=2)[1].ids), f"{folder}/{rank}.pt")
torch.distributed.destroy_process_group()
"""


@pytest.mark.full
def test_ranks_join_their_results(stream_of, server, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ranks = [subprocess.Popen([sys.executable, "-c", RANK % COUNTS, server.url, tmp_path, n]) for n in "01"]
    assert [rank.wait() for rank in ranks] == [0, 0]
    for rank in "01":
        stats, ids = torch.load(tmp_path / f"{rank}.pt", weights_only=False)
        assert_by_label(stats, rows_by_label())
        assert ids == ["3", "1"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"column": "pooled", "by": "class"}, "no column 'class'; it has label, captions"),
        ({"column": "pooled", "by": "captions"}, "single values"),
        ({}, "several columns"),
    ],
)
def test_wrong_arguments_are_refused(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        vlmtap.statistics(vlmtap.open(write_mixed(tmp_path)), **options)
