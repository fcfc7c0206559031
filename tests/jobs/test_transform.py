"""`vlmtap.transform` on a two-CPU Ray cluster: a real plan of a tiny model, and the mock engine."""

import asyncio
import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray

import vlmtap
from tests.documents import encrypted_pdf, pdf, tiff
from tests.jobs.mock_engine import INFO, MockEngine, color, png
from tests.tiny import build
from vlmtap.deployments.cluster import connect
from vlmtap.deployments.placement import Node, place
from vlmtap.errors import UsageError, VlmtapError
from vlmtap.jobs import extraction
from vlmtap.jobs.job import Job
from vlmtap.jobs.stage import transform as stage
from vlmtap.jobs.stage.outputs import OutputColumns
from vlmtap.jobs.stage.worker import TransformActor
from vlmtap.patching import replaced

TAP = "v=final:last+cols[..3]"


class NotedEngine(MockEngine):
    """A row's output is its id and prompt, and the row "patient" waits for the row "late"."""

    def __init__(self, note):
        super().__init__()
        self._note = note
        note.write_text("started")

    async def _run(self, request):
        async with asyncio.timeout(120):
            while request.id == "patient" and "late" not in self.ran:
                await asyncio.sleep(0.01)
        record = await super()._run(replace(request, taps=("v=final:last",)))
        record.output_text = f"{request.id} {request.prompt[0].content[-1]}"
        return record

    def shutdown(self):
        self._note.write_text("ended")


async def start_mock(folder, plan, verbose):
    gpus = ray.get_gpu_ids() if ray.is_initialized() else []  # Asking would start a cluster.
    return NotedEngine(folder / "".join([str(os.getpid()), *(f".gpu{gpu}" for gpu in gpus)]))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    # The two GPUs are only numbers that Ray hands out. Engines are planned for the CPU.
    with (
        replaced(ray, "init", partial(ray.init, num_gpus=2)),
        replaced(extraction, "cluster_has_gpus", lambda: False),
        connect(new=True),
    ):
        yield build("llava", tmp_path_factory.mktemp("model"), layers=2)


@pytest.fixture
def engines(tmp_path_factory, monkeypatch):
    """A file for each engine that has started, named after its process and its GPUs."""
    folder = tmp_path_factory.mktemp("engines")
    monkeypatch.setattr(stage, "start_engine", partial(start_mock, folder))
    return folder


def photos(ids, **columns):
    numbers = range(len(ids))
    return ray.data.from_arrow(
        pa.table({"id": ids, "image": list(map(png, numbers)), "n": numbers} | columns)
    )


@pytest.mark.cluster
def test_each_page_of_a_document_is_a_row(model, engines):
    files = [pdf(3), png(9), encrypted_pdf(), tiff(2)]
    features = vlmtap.transform(photos([*"abcd"], image=files), model=model, taps=TAP, batch_size=2, dpi=20)
    rows = pa.concat_tables(ray.get(features.to_arrow_refs())).sort_by(
        [("n", "ascending"), ("page", "ascending")]
    )
    assert rows.column_names == ["id", "image", "n", "page", "v", "error"]
    assert rows["id"].to_pylist() == [*"aaabcdd"] and rows["page"].to_pylist() == [1, 2, 3, None, None, 1, 2]
    assert rows["v"].to_pylist() == [*map(color, (1, 2, 3, 9)), None, color(1), color(2)]
    assert rows["image"].drop_null().to_pylist() == files and "encrypted" in rows["error"][4].as_py()


@pytest.mark.cluster
def test_a_pipeline_keeps_every_row_and_frees_its_engine(model, engines, tmp_path, capsys):
    # One block, whose first row ends only after a row of its third batch has begun.
    ids = ["patient", "twice", "skipped", "twice", "broken", "bad", "late", "no image"]
    images = [{"broken": b"<html>", "no image": None}.get(name, png(n)) for n, name in enumerate(ids)]
    questions = [None if name == "no image" else f"Is it {n}?" for n, name in enumerate(ids)]
    source = photos(ids, image=images, question=questions).filter(lambda row: row["n"] != 2)
    features = vlmtap.transform(source, model=model, taps=TAP, batch_size=2, max_new_tokens=1)
    said = capsys.readouterr().err
    assert "prompt: column 'question'" in said and "Is it 0?" in said
    assert not list(engines.iterdir())

    features.map_batches(lambda batch: batch, batch_format="pyarrow").write_parquet(str(tmp_path))
    table = pq.read_table(tmp_path).sort_by("n")
    assert table.column_names == [
        "id",
        "image",
        "n",
        "question",
        "v",
        "output_token_ids",
        "output_text",
        "error",
    ]
    assert table["n"].to_pylist() == [0, 1, 3, 4, 5, 6, 7]
    for row in table.to_pylist():
        n = row["n"]
        assert (row["id"], row["image"]) == (ids[n], images[n])
        if stage_name := {"broken": "decode", "bad": "request", "no image": "read"}.get(ids[n]):
            assert row["error"].startswith(f"{stage_name}: ") and row["v"] is None
        else:
            assert (row["v"], row["output_text"], row["error"]) == (color(n), f"{ids[n]} Is it {n}?", None)
    (note,) = engines.iterdir()
    with suppress(psutil.NoSuchProcess):
        psutil.Process(int(note.name)).wait(120)
    assert note.read_text() == "ended"


@pytest.mark.cluster
def test_a_limit_and_the_users_order_hold(model, engines):
    source = photos(["patient", "a", "b", "c", "late", "d", "past the limit"])
    source.context.execution_options.preserve_order = True
    features = vlmtap.transform(source, model=model, taps=TAP, batch_size=2, limit=6)
    assert [list(row["v"]) for row in features.take_all()] == list(map(color, range(6)))


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"promt": "?"}, "did you mean prompt"),
        ({"taps": "layer.2"}, "layer.2"),
        ({"tensor_parallel": 3}, "3 tensor-parallel ranks"),
        ({"prompt_column": "q"}, "no column 'q'"),
        ({"taps": "n=final:last"}, "has a column 'n'"),
        ({"service": "s"}, "drop service"),
    ],
)
def test_a_wrong_setting_is_refused_by_the_call(model, settings, cause):
    with pytest.raises(UsageError, match=cause):
        vlmtap.transform(photos(["a"]), model=model, **settings)


@pytest.mark.cluster
def test_first_rows_that_all_fail_are_reported_and_kept(model, engines, capsys):
    """img2dataset's failed downloads, which a job skips."""
    status = ["failed_to_download"] * 32 + ["success"]
    rows = {"key": list(map(str, range(33))), "status": status, "error_message": status}
    source = ray.data.from_arrow(pa.table(rows | {"jpg": [None] * 32 + [png(1)]}))
    features = vlmtap.transform(source, model=model, taps=TAP)
    assert "The first rows will fail" in capsys.readouterr().err
    assert sorted(row["error"] is None for row in features.take_all()) == [False] * 32 + [True]


@pytest.mark.cluster
def test_the_stage_runs_on_the_clusters_gpus(model, engines, monkeypatch):
    monkeypatch.setattr(stage, "place", lambda plan, nodes: place(replace(plan, gpu=True), nodes))
    features = vlmtap.transform(photos(list("abcde")), model=model, taps=TAP, batch_size=2, tensor_parallel=2)
    rows = sorted(features.take_all(), key=lambda row: row["n"])
    assert [list(row["v"]) for row in rows] == list(map(color, range(5)))
    (note,) = engines.iterdir()
    assert sorted(note.suffixes) == [".gpu0", ".gpu1"]


@pytest.mark.cluster
def test_large_features_make_small_batches(model, monkeypatch):
    sizes = []
    repartition = ray.data.Dataset.repartition

    def noted(dataset, **options):
        sizes.append(options["target_num_rows_per_block"])
        return repartition(dataset, **options)

    monkeypatch.setattr(ray.data.Dataset, "repartition", noted)
    monkeypatch.setattr(stage, "SHARD_BYTES", 20 * 256 * 4)
    for tap in ("final:last", "final:prompt/-5..", "layer.*:all"):
        vlmtap.transform(photos(["a"]), model=model, taps=tap)
    assert sizes == [16, 4, 1]


def test_only_a_ray_dataset_is_taken():
    with pytest.raises(UsageError, match="not list"):
        vlmtap.transform([{"image": "a.png"}], model="m")


def test_an_engine_gets_its_gpus_on_one_node_and_no_cpu(monkeypatch):
    def options(gpus, ranks, replicas):
        settings = SimpleNamespace(replicas=replicas, max_replicas=None)
        nodes = [Node(str(number), 8, count) for number, count in enumerate(gpus)]
        return stage.actor_options(SimpleNamespace(gpu=True, ranks=ranks, settings=settings), nodes)

    monkeypatch.setenv("HF_TOKEN", "made up")
    placed = options([2, 4], ranks=2, replicas=3)
    assert (placed["num_gpus"], placed["num_cpus"]) == (2, 0)
    assert placed["runtime_env"] == {"env_vars": {"HF_TOKEN": "made up"}}
    with pytest.raises(UsageError, match="on one node"):
        options([3, 3], ranks=2, replicas=3)
    with pytest.raises(UsageError, match="cluster has 6"):
        options([2, 4], ranks=2, replicas=4)


def test_too_many_failures_stop_the_stage(tmp_path):
    batch = pa.table({"id": ["bad"] * 100, "image": [png(0)] * 100})
    job = Job.check(batch, tmp_path, None, {"model": "mock"})
    start, outputs = (
        partial(start_mock, tmp_path, None, False),
        OutputColumns(job.columns(INFO), generates=False),
    )
    actor = TransformActor(start, job.corpus.layout, job.loader(), outputs, job.settings.max_failed_share)
    assert actor(batch)["error"].null_count == 0
    with pytest.raises(VlmtapError, match="200 of 200 rows failed, such as 'bad'"):
        actor(batch)
