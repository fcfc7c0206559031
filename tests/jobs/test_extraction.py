"""Whole jobs on one two-CPU Ray cluster, against the mock engine."""

import shutil
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
from ray import serve

import vlmtap
from tests.jobs.mock_engine import INFO, color, mock_application, png
from tests.store.test_released import FORMAT_1
from vlmtap.cli import main
from vlmtap.deployments.autoscaling import scaling
from vlmtap.deployments.cluster import connect
from vlmtap.jobs import engines, extraction, listing, selection, shared_folder
from vlmtap.jobs.job import Job
from vlmtap.store import WriteSession, open_location
from vlmtap.store.format.footer import row_digests
from vlmtap.store.format.manifest import read_manifest
from vlmtap.store.write.writer import rewrite_shard
from vlmtap.types.settings import EngineSettings

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def engine():
    with connect(new=True):
        serve.start(proxy_location="Disabled")
        yield serve.run(mock_application(), name="mock", route_prefix=None)
        serve.shutdown()


@pytest.fixture
def ran(engine):
    """Returns the ids that reached the engine since it was last called."""
    engine.take_ran.remote().result()
    return lambda: engine.take_ran.remote().result()


@pytest.fixture
def own_engine(engine, monkeypatch):
    """Makes `model="mock"` start the mock engine as the job's own application."""
    plan = SimpleNamespace(gpu=extraction.cluster_has_gpus(), info=INFO, ranks=1)
    plan.settings = SimpleNamespace(model="mock", replicas=0, engine_args={})
    monkeypatch.setattr(Job, "plan", lambda job, gpu: plan)
    monkeypatch.setattr(extraction, "describe_first_prompt", lambda job, plan: "")
    monkeypatch.setattr(extraction, "build_engine", lambda plan: mock_application())
    return plan


def photos(folder, count):
    folder.mkdir(exist_ok=True)
    for number in range(count):
        (folder / f"{number:02}.png").write_bytes(png(number))
    return folder


def dataset(ids):
    numbers = range(len(ids))
    return ray.data.from_arrow(pa.table({"id": ids, "image": list(map(png, numbers)), "label": numbers}))


def stored(output):
    return duckdb.execute(
        "select id, final_last from read_parquet(?) order by id", [f"{output}/*.parquet"]
    ).fetchall()


def failed(output):
    files = [str(path) for path in output.glob("_errors/*.parquet")]
    return (
        duckdb.execute("select id, stage from read_parquet(?) order by id", [files]).fetchall()
        if files
        else []
    )


def test_a_rerun_does_only_missing_and_failed_rows(ran, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    folder = photos(tmp_path / "photos", 9)
    (folder / "04.png").write_bytes(b"<html>")
    command = ["extract", "photos", "out", "--service", "mock"]

    assert main(command) == 3
    assert "1 row failed, such as '04.png'" in capsys.readouterr().out
    assert failed(tmp_path / "out") == [("04.png", "decode")]
    assert len(ran()) == 8

    photos(folder, 11)
    assert main([*command, "--batch-size", "2"]) == 0
    assert ran() == ["04.png", "09.png", "10.png"]
    assert [(name, list(row)) for name, row in stored("out")] == [
        (f"{n:02}.png", color(n)) for n in range(11)
    ]
    assert failed(tmp_path / "out") == []

    assert main([*command, "--prompt", "Why?"]) == 2
    assert "prompt" in capsys.readouterr().err.splitlines()[-1]


def test_changed_rows_are_named_and_redone_on_request(ran, tmp_path, capsys):
    folder, output = photos(tmp_path / "photos", 6), tmp_path / "out"
    manifest = folder / "rows.csv"

    def ask(prompts):
        lines = (f"r{n},{n:02}.png,{prompt}\n" for n, prompt in enumerate(prompts))
        manifest.write_text("id,image,prompt\n" + "".join(lines))

    ask("aaaaa")
    command = ["extract", str(manifest), str(output), "--service", "mock", "--batch-size", "5"]
    assert main(command) == 0
    ask("abaaaa")
    (folder / "02.png").write_bytes(png(99) + b"longer")
    (folder / "03.png").unlink()  # a stored row needs its image no more
    ran()
    assert main(command) == 2
    assert "2 rows is not what was stored: 'r1', 'r2'; " in capsys.readouterr().err.splitlines()[-1]
    assert ran() == ["r5"]

    assert main([*command, "--redo-changed"]) == 0
    assert ran() == ["r1", "r2"]
    assert [(name, list(row)) for name, row in stored(output)] == [
        (f"r{n}", color(99 if n == 2 else n)) for n in range(6)
    ]
    ask("cbaaaa")  # r0 is in the shard that was rewritten
    with pytest.raises(vlmtap.UsageError, match="1 row is not what was stored: 'r0'; "):
        vlmtap.extract(manifest, output, service="mock")


def test_limit_means_the_same_rows_on_every_run(ran, tmp_path):
    folder = photos(tmp_path / "photos", 12)
    assert vlmtap.extract(folder, tmp_path / "out", service="mock", limit=3).stored == 3
    summary = vlmtap.extract(folder, tmp_path / "out", service="mock", limit=5)
    assert (summary.stored, summary.skipped) == (2, 3)
    assert ran() == [f"{number:02}.png" for number in range(5)]


def test_a_list_is_a_corpus_and_the_job_says_what_it_read(ran, tmp_path, capsys):
    rows = [{"image": png(n), "question": "Why?", "label": n} for n in range(3)]
    vlmtap.extract(rows[1:], tmp_path, service="mock")
    said = capsys.readouterr().err
    assert all(part in said for part in ("2 rows\n", "column 'question'", "user: <image>Why?"))
    summary = vlmtap.extract(rows, tmp_path, service="mock")
    assert (summary.stored, summary.skipped) == (1, 2)
    assert {one.meta["label"]: one.features["final_last"].tolist() for one in vlmtap.open(str(tmp_path))} == {
        n: color(n) for n in range(3)
    }


def test_a_rerun_must_read_the_same_columns(engine, tmp_path):
    rows = ray.data.from_items([{"id": "1", "image": png(1), "english": "Why?", "french": "Pourquoi ?"}])
    vlmtap.extract(rows, tmp_path, service="mock", prompt_column="english")
    with pytest.raises(vlmtap.VlmtapError, match="prompt_column was 'english', now 'french'"):
        vlmtap.extract(rows, tmp_path, service="mock", prompt_column="french")


def test_prompts_on_one_image_share_a_shard(engine, tmp_path):
    table = pa.Table.from_pylist(
        [{"id": f"{n % 3}-{n}", "image": png(n % 3), "prompt": "?"} for n in range(12)]
    )
    vlmtap.extract(ray.data.from_arrow(table), tmp_path, service="mock", batch_size=4)
    images_by_shard = duckdb.execute(
        "select count(distinct id[1]) from read_parquet(?, filename=true) group by filename",
        [f"{tmp_path}/*.parquet"],
    )
    assert images_by_shard.fetchall() == [(1,)] * 3


def test_only_the_row_that_kills_the_engine_is_blamed(engine, tmp_path):
    ids = [f"{number:02}" for number in range(12)]
    ids[2], ids[5], ids[9] = "poison:", "bad:", "lost:"
    summary = vlmtap.extract(dataset(ids), tmp_path, service="mock")
    assert (summary.stored, summary.failed) == (9, 3)
    assert failed(tmp_path) == [("bad:", "request"), ("lost:", "capture"), ("poison:", "engine")]
    assert [name for name, _ in stored(tmp_path)] == [name for name in ids if name.isdigit()]
    assert vlmtap.open(str(tmp_path))["07"].meta == {"label": 7}


def test_rows_of_a_lost_replica_run_again(engine, tmp_path):
    ids = [*"abcdefg", f"preempt:{tmp_path}/died"]
    assert vlmtap.extract(dataset(ids), tmp_path / "out", service="mock").failed == 0
    assert (tmp_path / "died").exists()
    assert [name for name, _ in stored(tmp_path / "out")] == ids


def test_a_store_error_stops_the_job_with_its_cause(engine, tmp_path):
    with pytest.raises(vlmtap.StoreError, match=r"^mock trouble: full$"):
        vlmtap.extract(dataset(["a", "full:"]), tmp_path, service="mock", batch_size=1)
    assert "full:" not in vlmtap.open(str(tmp_path)).ids()


def test_a_repeated_id_is_named(ran, tmp_path):
    with pytest.raises(vlmtap.UsageError, match="'b' appears more than once"):
        vlmtap.extract(dataset([*"abcb"]), tmp_path, service="mock")
    assert ran() == []


@pytest.mark.parametrize("room", [0, 0.25])
def test_rows_are_picked_by_keys_in_several_parts_and_read_once_if_they_fit(ran, tmp_path, monkeypatch, room):
    monkeypatch.setattr(selection, "KEYS_PER_PART", 4)
    monkeypatch.setattr(listing, "SHARE_OF_OBJECT_STORE", room)
    folder, reads = photos(tmp_path / "photos", 30), tmp_path / "reads"
    rows = [{"id": f"{n:02}", "image": f"{folder}/{n:02}.png"} for n in range(30)]

    def counted(batch):
        with reads.open("a") as log:
            log.write("x")
        return batch

    vlmtap.extract(rows[::2], tmp_path / "out", service="mock")
    source = ray.data.from_arrow(pa.Table.from_pylist(rows[4:])).map_batches(counted, batch_size=None)
    job = Job.check(source, tmp_path / "out", None, {"service": "mock", "limit": 24})
    reads.unlink()
    ran()
    summary = extraction.run_job(job, sys.stderr, verbose=False)
    assert (summary.stored, summary.skipped) == (12, 12)
    assert ran() == [row["id"] for row in rows[5:28:2]]
    assert reads.read_text() == ("x" if room else "xxx")


def labelled(folder, labels):
    lines = (f"r{n},{n:02}.png,{label}\n" for n, label in enumerate(labels))
    (folder / "rows.csv").write_text("id,image,label\n" + "".join(lines))
    return folder / "rows.csv"


def test_corrected_labels_are_stored_without_a_forward_pass(ran, tmp_path):
    folder, output = photos(tmp_path / "photos", 4), tmp_path / "out"
    vlmtap.extract(labelled(folder, "aaaa"), output, service="mock", batch_size=2)
    before = stored(output)
    ran()
    summary = vlmtap.extract(labelled(folder, "abac"), output, service="mock")
    assert (summary.stored, summary.skipped, summary.relabelled, ran()) == (0, 4, 2, [])
    assert "Updated the labels of 2 rows" in str(summary)
    assert vlmtap.open(output).table()["label"].to_pylist() == [*"abac"]
    assert stored(output) == before
    assert vlmtap.extract(folder / "rows.csv", output, service="mock").relabelled == 0


def test_rows_with_the_first_releases_digests_resume_and_take_new_labels(ran, tmp_path):
    folder, output = photos(tmp_path / "photos", 3), tmp_path / "out"
    vlmtap.extract(labelled(folder, "aa"), output, service="mock")
    with WriteSession(output, read_manifest(open_location(output))) as session:
        (name,) = session.shards()
        shard = pq.ParquetFile(output / name)
        digests = {key: digest[:24] for key, digest in row_digests(shard).items()}
        rewrite_shard(session.target, name, [shard.read()], digests)
    ran()
    summary = vlmtap.extract(labelled(folder, "abc"), output, service="mock")
    assert (summary.stored, summary.skipped, summary.relabelled, ran()) == (1, 2, 1, ["r2"])
    assert vlmtap.open(output).table()["label"].to_pylist() == [*"abc"]


def test_a_redo_keeps_the_old_row_until_its_successor_is_stored(ran, tmp_path, monkeypatch):
    folder, output = photos(tmp_path / "photos", 3), tmp_path / "out"
    redo = partial(vlmtap.extract, folder, output, service="mock", redo_changed=True)
    redo()
    before = stored(output)
    assert len(png(8)) == len(png(1))
    (folder / "01.png").write_bytes(png(8))
    (folder / "02.png").write_bytes(b"<html>")

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(extraction, "apply_replacements", Mock(side_effect=KeyboardInterrupt))
        redo()
    assert stored(output) == before and len(vlmtap.open(output)) == 3
    assert not vlmtap.open(output).summary()["reconciled"]

    ran()
    with pytest.raises(vlmtap.UsageError, match=r"could not be redone, such as '02.png'.* keeps the old"):
        redo()
    assert ran() == []  # The successor that the interrupted job stored is not computed again.
    assert [list(row) for _, row in stored(output)] == [color(0), color(8), color(2)]
    assert not list(output.glob("_redo/*"))


def test_a_resumed_job_refuses_other_tokens_or_pixels(engine, ran, tmp_path):
    folder, output = photos(tmp_path / "photos", 1), tmp_path / "out"
    vlmtap.extract(folder, output, service="mock")
    (folder / "new.png").write_bytes(png(5))
    ran()
    try:
        for change, difference in [
            ({"prompts": {"00.png": [1, 3]}}, "token ids"),
            ({"brightness": 1}, "pixels"),
        ]:
            engine.change_processor.remote(**change).result()
            with pytest.raises(vlmtap.UsageError, match=f"'00.png' has not changed, .* other {difference}"):
                vlmtap.extract(folder, output, service="mock")
    finally:
        engine.change_processor.remote().result()
    assert ran() == [] and vlmtap.open(output).summary()["reconciled"]


def test_the_summary_accounts_for_the_input_and_failed_rows_are_logged(engine, tmp_path, caplog):
    folder = photos(tmp_path / "photos", 3)
    (folder / "02.png").write_bytes(b"<html>")
    for name in ("a.docx", "b.docx", "c.psd"):
        (folder / name).write_bytes(b"other")
    summary = vlmtap.extract(folder, tmp_path / "out", service="mock")
    assert (summary.stored, summary.failed, summary.skipped) == (2, 1, 0)
    assert "Files passed over: 2 .docx, 1 .psd" in str(summary)
    assert any(one.levelname == "WARNING" and "1 row failed" in one.message for one in caplog.records)


def test_lines_that_are_no_rows_are_counted_once_however_often_they_are_read(engine, tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "SHARE_OF_OBJECT_STORE", 0)
    manifest = photos(tmp_path / "photos", 2) / "rows.csv"
    manifest.write_text("id,image\na,00.png\nid,image\nb,01.png\n")
    summary = vlmtap.extract(manifest, tmp_path / "out", service="mock")
    assert (summary.stored, summary.failed, summary.skipped_rows) == (2, 0, {"repeated header": 1})


def test_a_file_url_must_be_shared_by_every_node(engine, tmp_path, monkeypatch):
    nodes = [{"Alive": True, "NodeID": name, "NodeManagerAddress": name} for name in ("head", "other")]
    monkeypatch.setattr(shared_folder, "ray", SimpleNamespace(nodes=lambda: nodes))
    monkeypatch.setattr(shared_folder, "on_nodes", lambda look, _: [look(), False])
    with pytest.raises(vlmtap.UsageError, match="node other does not share the folder"):
        vlmtap.extract(photos(tmp_path / "photos", 1), f"file://{tmp_path}/out", service="mock")


def test_the_wrong_service_is_refused(own_engine, tmp_path):
    folder = photos(tmp_path / "photos", 1)
    with pytest.raises(vlmtap.UsageError, match="no vlmtap service named 'mick'; it has mock"):
        vlmtap.extract(folder, tmp_path / "out", service="mick")
    with pytest.raises(vlmtap.UsageError, match="only part of the model"):
        vlmtap.extract(folder, tmp_path / "out", service="mock", max_new_tokens=2)
    own_engine.info = replace(INFO, identity={**INFO.identity, "model": "other"})
    with pytest.raises(vlmtap.UsageError, match="runs with model 'mock', not 'other'"):
        vlmtap.extract(folder, tmp_path / "out", service="mock", model="other")


def test_a_job_deletes_its_engines_and_a_killed_job_s(own_engine, tmp_path, monkeypatch):
    folder, output = photos(tmp_path / "photos", 2), str(tmp_path / "out")
    leftover = serve.deployment(lambda: None, num_replicas=1, ray_actor_options={"num_cpus": 0})
    leftover = leftover.options(graceful_shutdown_wait_loop_s=0.1).bind()
    serve.run(leftover, name=engines._prefix(output) + "killed", route_prefix=None)
    assert vlmtap.extract(folder, output, model="mock").stored == 2
    assert list(serve.status().applications) == ["mock"]

    monkeypatch.setattr(extraction, "build_engine", lambda plan: pytest.fail("nothing is left to run"))
    assert str(vlmtap.extract(folder, output, model="mock")).startswith("Nothing to do: 2 rows")


@pytest.mark.full
def test_a_job_scales_up_to_max_replicas(own_engine, tmp_path, monkeypatch):
    options = scaling(EngineSettings(model="mock", max_replicas=2), None)
    own_engine.info = replace(INFO, replicas=2)
    monkeypatch.setattr(extraction, "build_engine", lambda plan: mock_application(options=options))
    (meeting := tmp_path / "meeting").mkdir()
    ids = [f"meet:{meeting}/{number}" for number in range(40)]
    assert vlmtap.extract(dataset(ids), tmp_path / "out", model="mock", batch_size=2).stored == 40
    assert len(list(meeting.iterdir())) == 2


def test_an_engine_that_cannot_start_gives_its_cause(own_engine, tmp_path, monkeypatch):
    monkeypatch.setattr(extraction, "build_engine", lambda plan: mock_application("no room for the weights"))
    with pytest.raises(vlmtap.VlmtapError, match=r"^the engine did not start: no room for the weights$"):
        vlmtap.extract(photos(tmp_path / "photos", 1), tmp_path / "out", model="mock")
    assert list(serve.status().applications) == ["mock"]


def test_added_taps_run_for_the_stores_rows_and_follow_a_row_that_is_redone(ran, tmp_path, capsys):
    folder, output = photos(tmp_path / "photos", 6), tmp_path / "out"
    first = ["extract", str(folder), str(output), "--service", "mock", "--limit", "4"]
    add = [*first[:-2], "--add-taps", "--tap", "new=final:last"]
    assert main(add) == 2 and "not a store" in capsys.readouterr().err
    assert main([*first, "--batch-size", "3"]) == 0
    shards = {path: path.read_bytes() for path in output.glob("part-*")}
    ran()

    assert main([*add, "--limit", "1"]) == 0
    (folder / "01.png").write_bytes(png(99) + b"longer")
    assert main(add) == 2 and "'01.png'" in capsys.readouterr().err.splitlines()[-1]
    assert ran() == ["00.png", "02.png", "03.png"]
    assert shards == {path: path.read_bytes() for path in output.glob("part-*")}

    (folder / "02.png").write_bytes(png(98) + b"longer")
    assert main([*first, "--redo-changed"]) == 0
    assert vlmtap.open(output).matrix("new")[0] == ["00.png", "03.png"]
    rows = vlmtap.open(output).to_ray(["new", "final_last"]).take_all()
    assert {row["id"]: list(row["new"]) for row in rows if row["new"] is not None} == {
        "00.png": color(0),
        "03.png": color(3),
    }
    summary = vlmtap.extract(folder, output, service="mock", taps=["new=final:last"], add_taps=True)
    assert summary.stored == 2
    assert summary.skipped_rows == {"already stored": 2, "not in the store that gets the taps": 2}
    assert vlmtap.open(output).matrix(["final_last", "new"])[1].tolist() == [
        [color(number)] * 2 for number in (0, 99, 98, 3)
    ]


def test_a_released_store_gains_a_tap(engine, tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "corpus")
    (folder / "cat.jpg").write_bytes(png(5))
    old = vlmtap.open(output := folder / "store")
    identity = {
        name: old.settings[name] for name in ("model", "revision", "dtype", "processor_args", "engine_args")
    }
    prompts = {"cat": old["cat"].prompt_token_ids}  # so the mock's prompt for `chat` is not the stored one
    serve.run(
        mock_application(info=replace(INFO, identity=identity), prompts=prompts),
        name="smol",
        route_prefix=None,
    )
    files = {path: path.read_bytes() for path in output.rglob("*.parquet")}
    try:
        summary = vlmtap.extract(
            folder / "rows.jsonl",
            output,
            service="smol",
            taps="new=final:last",
            add_taps=True,
            messages_column="conversations",
            prompt=old.settings["prompt"],
        )
    finally:
        serve.delete("smol")

    assert (summary.stored, summary.skipped, summary.failed) == (1, 2, 1)
    assert all(path.read_bytes() == content for path, content in files.items())
    store = vlmtap.open(output)
    assert store["cat"].features["new"].tolist() == color(5)
    assert store["cat"].features["last"].equal(old["cat"].features["last"])
    assert [(failure.id, failure.stage) for failure in store.errors()] == [
        ("chat", "request"),
        ("lost", "read"),
    ]
