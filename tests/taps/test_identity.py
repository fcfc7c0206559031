"""Heads, edits and tensors belong to a store by their content, wherever their files lie."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import vlmtap
from vlmtap.cli import main
from vlmtap.errors import UsageError
from vlmtap.jobs.add_taps import write_session
from vlmtap.jobs.job import Job
from vlmtap.store import ShardWriter
from vlmtap.types.record import Record

TAPS = ["p=final+head[h]"]
MADE = {"heads": {"h": "probe.safetensors"}, "edits": ["layer.*+add[T]"], "tensors": {"T": "ones.npy"}}


@pytest.fixture
def start(model, files):
    """Takes a job as far as its store, and gives that a row."""

    def start(taps=TAPS, **settings):
        job = Job.check("photos", "store", taps, {"model": model, **MADE, **settings}).continuing()
        manifest = job.manifest(job.plan(gpu=False).info)
        with write_session(job.output, manifest, job.settings.add_taps) as session:
            features = {column.name: torch.ones(column.width) for column in manifest.columns}
            writer = ShardWriter(session.target, ["a.png"])
            writer.write(Record("a.png", {}, features, {}, {}, [1], [], ""))
            writer.commit()

    return start


def test_a_job_resumes_with_the_same_content_under_other_names(start, files):
    start()
    (files / "moved").mkdir()
    shutil.move("probe.safetensors", "moved/head.safetensors")
    save_file({"T": torch.ones(1, 256, dtype=torch.bfloat16), "U": torch.ones(3)}, "vectors.safetensors")
    start(
        heads={"h": "moved", "unused": "other.safetensors"},
        edits=["layer.0:all+add[T,1]", "layer.1+add[T]"],
        tensors={"T": "vectors.safetensors", "unused": "nan.npy"},
    )
    assert str(files) not in json.dumps(vlmtap.open("store").settings)


@pytest.mark.parametrize("adding", [{}, {"taps": ["q=layer.0"], "add_taps": True}])
def test_other_edits_or_tensors_are_refused(start, adding):
    start()
    for edits in ([], ["layer.*+add[T,2]"], ["layer.*:text+add[T]"], ["layer.1,0+add[T]"]):
        with pytest.raises(UsageError, match="edits was"):
            start(edits=edits, **adding)
    np.save("ones.npy", np.full(256, 1.0001))
    with pytest.raises(UsageError, match="tensors T was"):
        start(**adding)


def test_a_head_that_changed_in_its_place_is_refused(start):
    added = {"taps": ["q=layer.0+head[g]"], "heads": {"g": "other.safetensors"}, "add_taps": True}
    start()
    start(**added)
    start(**added)
    for name in ("probe", "other"):
        save_file({"weight": torch.ones(7, 256)}, f"{name}.safetensors")
    with pytest.raises(UsageError, match="heads h was"):
        start()
    with pytest.raises(UsageError, match="heads g was"):
        start(**added)


def test_a_store_that_records_no_edits_resumes_unedited_only(start, files):
    start(["final"], edits=[])
    path = files / "store/_vlmtap.json"
    content = json.loads(path.read_text())
    assert content["settings"].keys().isdisjoint(MADE)
    del content["branch"], content["added"]
    path.write_text(json.dumps(content))
    with pytest.raises(UsageError, match="edits was absent"):
        start(["final"])
    start(["final"], edits=[])


def test_a_search_needs_the_columns_head_and_makes_the_stores_edits(start, monkeypatch, capfd):
    asked = []

    class Engine:
        def __init__(self, plan):
            self.catalog = plan.info.catalog

        def close(self):
            pass

        def extract(self, request):
            asked.append(request.edit_settings)
            (bound,) = self.catalog.bind(request.taps)
            return Record(
                "query", {}, {bound.column.name: torch.ones(bound.column.width)}, {}, {}, [1], [], ""
            )

    def search(column, flags):
        status = main(["search", "store", "--text", "cat", "-v", "--column", column, *flags.split()])
        return capfd.readouterr().err if status else None

    monkeypatch.setattr("vlmtap.tools.search.local_engine.EngineThread", Engine)
    start([*TAPS, "plain=final"])
    start(["added=final+head[h]"], heads={"h": "other.safetensors"}, add_taps=True)
    assert "--tensor T=FILE" in search("plain", "")
    assert "the tensor T is not the store's" in search("plain", "--tensor T=twos.npy")
    assert "--head h=PATH" in search("p", "--tensor T=ones.npy")
    assert "another head 'h'" in search("p", "--tensor T=ones.npy --head h=other.safetensors")
    assert "another head 'h'" in search("added", "--tensor T=ones.npy --head h=probe.safetensors")
    assert not asked
    assert search("plain", "--tensor T=ones.npy") is None
    assert search("p", "--tensor T=ones.npy --head h=probe.safetensors") is None
    assert search("added", "--tensor T=ones.npy --head h=other.safetensors") is None
    for edit_settings in asked:
        assert edit_settings.edits == ("layer.0:all+add[T,1.0]", "layer.1:all+add[T,1.0]")
        assert edit_settings.tensors["T"].tolist() == [[1] * 256]
