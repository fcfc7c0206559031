from collections import Counter

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from tests.store.records import MANIFEST
from tests.store.stores import RECORDS, TOKEN_KEYS, token_keys, write, write_features, write_mixed
from vlmtap.cli import main
from vlmtap.store.export import arrays

SUFFIXES = pytest.mark.parametrize("suffix", [".npy", ".safetensors"])


def exported(store, path, column):
    assert main(["export", str(store), str(path), "--column", column, "--partial"]) == 0
    values = torch.from_numpy(np.load(path)) if path.suffix == ".npy" else load_file(path)[column]
    return values, pq.read_table(f"{path}.ids.parquet").to_pydict()


@SUFFIXES
def test_tokens_keep_their_labels(mixed, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(arrays, "_LABELS_PER_GROUP", 20)
    values, labels = exported(mixed, tmp_path / f"new/out{suffix}", "tokens")
    assert Counter(token_keys(labels["id"], labels["position"], values, labels["is_image"])) == TOKEN_KEYS


@SUFFIXES
def test_vectors_keep_their_ids(mixed, tmp_path, capsys, suffix):
    values, labels = exported(mixed, tmp_path / f"out{suffix}", "pooled")
    assert len(set(labels["id"])) == len(values) == 25
    assert torch.equal(values, torch.stack([RECORDS[row_id].features["pooled"] for row_id in labels["id"]]))
    assert "5 of 30 ids have no row" in capsys.readouterr().out


@SUFFIXES
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_every_bit_pattern_survives(tmp_path, capsys, suffix, dtype):
    stored = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 64)
    store = write_features(tmp_path / "store", {"a": {"x": stored}})
    values, _ = exported(store, tmp_path / f"out{suffix}", "x")
    widened = (suffix, dtype) == (".npy", torch.bfloat16)
    expected = stored.float() if widened else stored
    assert values.dtype == expected.dtype and torch.equal(
        values.view(torch.uint8), expected.view(torch.uint8)
    )
    assert ("widened" in capsys.readouterr().out) == widened


@SUFFIXES
def test_an_empty_store(tmp_path, suffix):
    values, labels = exported(write(tmp_path / "store", MANIFEST, []), tmp_path / f"out{suffix}", "tokens")
    assert (values.shape, labels["id"]) == ((0, 4), [])


def test_a_failed_export_leaves_nothing(tmp_path, capsys):
    shard = max(write_mixed(tmp_path / "store", finish=True).glob("part-*"))
    shard.write_bytes(bytes(shard.stat().st_size))
    assert main(["export", str(tmp_path / "store"), str(tmp_path / "out.npy"), "--column", "tokens"]) == 1
    assert shard.name in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["store"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("out.npy", "name one of pooled, tokens"),
        ("out.csv --column pooled", ".npy or .safetensors"),
        ("taken.npy --column pooled", "exists"),
        ("{store}/out.npy --column pooled", "inside the store"),
        ("s3://bucket/out.npy --column pooled", "local file"),
    ],
)
def test_a_mistake_gets_one_line(mixed, tmp_path, monkeypatch, capsys, words, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken.npy").touch()
    assert main(["export", str(mixed), "--partial", *words.format(store=mixed).split()]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line
