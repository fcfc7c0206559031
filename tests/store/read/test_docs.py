"""The docs' lines, run on a store that has errors and an index."""

import re
from dataclasses import replace
from pathlib import Path

import datasets
import pytest

import vlmtap
from tests.store.records import COLUMNS, MANIFEST
from tests.store.stores import IDS, RECORDS, write
from vlmtap.store import WriteSession, write_failures
from vlmtap.types.record import Failure

DOCS = Path(__file__).parents[3] / "docs"
VECTORS = {row_id: x.tolist() for row_id in IDS if (x := RECORDS[row_id].features["pooled"]) is not None}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    manifest = replace(MANIFEST, columns=(replace(COLUMNS[0], name="final_last"), COLUMNS[1]))
    records = [
        replace(r, features={"final_last": r.features["pooled"], **r.features}) for r in RECORDS.values()
    ]
    write(folder / "run", manifest, [records[20:], records[:20][::-1]], finish=False)
    with WriteSession(folder / "run", manifest) as session:
        write_failures(session.target, [Failure("z", "decode", "truncated")])
        session.finish()
    (folder / "labelled").symlink_to("run")
    return folder


def run_block(page, word):
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    (code,) = (block for block in blocks if word in block)
    names = {"vlmtap": vlmtap}
    exec(code, names)
    return names


def test_plain_readers(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", folder / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    names = run_block("store.md", "polars")
    for pairs in (
        names["frame"].to_numpy(),
        names["lazy"].collect().rows(),
        [tuple(row.values()) for row in names["dataset"]],
        names["rows"].fetchall(),
    ):
        assert len(pairs) == len(IDS)
        assert {row_id: list(vector) for row_id, vector in pairs if vector is not None} == VECTORS
    assert names["failed"].fetchall() == [("decode", 1)]
    assert names["tokens"].tolist() == RECORDS[names["table"]["id"][0].as_py()].features["tokens"].tolist()


def test_the_probe(folder, monkeypatch):
    monkeypatch.chdir(folder)
    names = run_block("features.md", "LogisticRegression")
    assert names["vectors"].tolist() == list(VECTORS.values())
    assert names["labels"].to_pylist() == [RECORDS[row_id].meta["label"] for row_id in VECTORS]
