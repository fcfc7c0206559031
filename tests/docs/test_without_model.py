"""The examples that need no model. Those that read a store get one with errors and an index."""

from dataclasses import replace

import datasets
import pytest

from tests.corpus.corpora import read
from tests.docs.pages import run_block, run_page
from tests.store.records import COLUMNS, MANIFEST
from tests.store.stores import IDS, RECORDS, write
from vlmtap.store import WriteSession, write_failures
from vlmtap.types.record import Failure

# The pages look up one id by name.
STORED = {"cat.jpg" if row_id == IDS[1] else row_id: RECORDS[row_id] for row_id in IDS}
VECTORS = {
    row_id: vector.tolist()
    for row_id in sorted(STORED)
    if (vector := STORED[row_id].features["pooled"]) is not None
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    manifest = replace(MANIFEST, columns=(replace(COLUMNS[0], name="final_last"), COLUMNS[1]))
    records = [
        replace(record, id=row_id, features={"final_last": record.features["pooled"], **record.features})
        for row_id, record in STORED.items()
    ]
    write(folder / "run", manifest, [records[20:], records[:20][::-1]], finish=False)
    with WriteSession(folder / "run", manifest) as session:
        write_failures(session.target, [Failure("z", "decode", "truncated")])
        session.finish()
    for name in ("labelled", "features", "pooled"):
        (folder / name).symlink_to("run")
    return folder


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


def test_the_readme():
    assert run_page("README.md")["vectors"].tolist() == list(VECTORS.values())


def test_using_stored_features():
    names = run_page("docs/how-to/features.md")
    assert names["record"].features["final_last"].tolist() == VECTORS["cat.jpg"]
    assert names["vectors"].tolist() == list(VECTORS.values())
    assert names["labels"].to_pylist() == [STORED[row_id].meta["label"] for row_id in VECTORS]
    assert names["epoch"] == 2 and 0 < len(names["image_rows"]) < len(names["batch"]["features"])


def test_listing_failed_rows(capsys):
    run_block("docs/how-to/jobs.md", ".errors()")
    assert capsys.readouterr().out == "z decode truncated\n"


def test_plain_readers(folder, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", folder / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    names = run_block("docs/reference/store.md", "polars")
    for pairs in (
        names["frame"].to_numpy(),
        names["lazy"].collect().rows(),
        [tuple(row.values()) for row in names["dataset"]],
        names["rows"].fetchall(),
    ):
        assert len(pairs) == len(IDS)
        assert {row_id: list(vector) for row_id, vector in pairs if vector is not None} == VECTORS
    assert names["failed"].fetchall() == [("decode", 1)]
    assert names["tokens"].tolist() == STORED[names["table"]["id"][0].as_py()].features["tokens"].tolist()


def test_the_tutorial_draws_a_corpus_that_a_job_can_read():
    run_block("docs/tutorial.md", "ImageDraw")
    requests, failures = read("build/shapes/labels.csv")
    assert not failures and list(requests) == [f"{number:02}.png" for number in range(32)]
    assert [request.meta["label"] for request in requests.values()] == ["circle", "triangle"] * 16


def test_the_reader_of_a_new_format(tmp_path):
    (file := tmp_path / "rows.yaml").write_text("- {image: a.png}\n- {image: b.png}\n")
    entries = run_block("docs/extending.md", "read_yaml")["read_yaml"](str(file))
    assert [entry[:2] for entry in entries] == [(1, {"image": "a.png"}), (2, {"image": "b.png"})]
