import subprocess
import sys
from collections import Counter

import pyarrow.parquet as pq
import pytest
import torch

import vlmtap
from tests.store.records import MANIFEST, assert_same
from tests.store.stores import IDS, RECORDS, TOKEN_KEYS, token_keys, write, write_features, write_mixed


def test_a_lookup_reads_the_features_of_one_row_group(mixed, monkeypatch):
    store, groups, real = vlmtap.open(mixed), [], pq.ParquetFile.read_row_group

    def counting(self, *args, **kwargs):
        table = real(self, *args, **kwargs)
        if "tokens" in table.column_names:
            groups.append(len(table) / self.metadata.num_rows)
        return table

    monkeypatch.setattr(pq.ParquetFile, "read_row_group", counting)
    for row_id in IDS:
        assert_same(store[row_id], RECORDS[row_id])
    assert len(groups) == len(IDS) and max(groups) < 1


def test_a_matrix_has_each_id_once_in_order_less_the_nulls(mixed):
    ids, values = vlmtap.open(mixed).matrix("pooled")
    assert ids == [row_id for row_id in IDS if RECORDS[row_id].features["pooled"] is not None]
    assert torch.equal(values, torch.stack([RECORDS[row_id].features["pooled"] for row_id in ids]))


def test_an_empty_store(tmp_path):
    store = vlmtap.open(write(tmp_path, MANIFEST, []))
    ids, values = store.matrix()
    assert (ids, values.shape, list(store.shuffled())) == ([], (0, 4), [])


def test_reading_from_s3(s3_url):
    store = vlmtap.open(write_mixed(s3_url))
    assert len(store.matrix()[0]) == 25
    assert Counter(key for batch in store.shuffled() for key in token_keys(**batch)) == TOKEN_KEYS


def test_a_wrong_column_is_refused_with_the_choices(mixed, tmp_path):
    two = vlmtap.open(write_features(tmp_path, {"x": {"a": torch.ones(2), "b": torch.ones(2)}}))
    with pytest.raises(vlmtap.UsageError, match=r"several .* a, b"):
        two.matrix()
    with pytest.raises(vlmtap.UsageError, match=r"layer\.8:all"):
        two.shuffled("a")
    with pytest.raises(vlmtap.UsageError, match=r"no \[width\] column 'tokens'; name one of pooled"):
        vlmtap.open(mixed).matrix("tokens")


def test_the_readers_load_neither_ray_nor_vllm(mixed, tmp_path):
    code = (
        "import sys, vlmtap, vlmtap.cli, vlmtap.cli.search, vlmtap.tools.search.service\n"
        "store = vlmtap.open(sys.argv[1]); store['é/01'], store.matrix(), list(store.shuffled())\n"
        "assert vlmtap.cli.main(['export', *sys.argv[1:], '--column', 'tokens', '--partial']) == 0\n"
        "print({'ray', 'vllm', 'transformers'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", code, mixed, tmp_path / "a.npy"], text=True)
    assert output.splitlines()[-1] == "set()"
