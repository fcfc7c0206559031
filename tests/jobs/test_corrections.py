"""Jobs that change stored rows, on a folder and on S3, and what is left when they are killed."""

import os
import signal
import subprocess
import sys

import pytest
import ray
from ray import serve

import vlmtap
from tests.jobs.mock_engine import color, mock_application, png
from tests.jobs.test_extraction import labelled, photos
from tests.store.records import plain_rows
from vlmtap.deployments.cluster import connect
from vlmtap.store import open_location
from vlmtap.store.format import lease
from vlmtap.store.format.moves import MOVES

pytestmark = pytest.mark.cluster

KILLED_AFTER_ONE_SHARD = """
import os, signal, sys
import vlmtap
from vlmtap.jobs.resume import redo

def change_one_and_die(change, target, work):
    change(target, *next(iter(work)))
    os.kill(os.getpid(), signal.SIGKILL)

redo._for_each_shard = change_one_and_die
vlmtap.extract(*sys.argv[1:], service="mock", redo_changed=True)
"""


@pytest.fixture(scope="module")
def engine(s3_server):
    """The S3 server comes first, so that Ray's workers inherit its address."""
    with connect(new=True):
        serve.start(proxy_location="Disabled")
        yield serve.run(mock_application(), name="mock", route_prefix=None)
        serve.shutdown()


@pytest.fixture(params=[pytest.param("folder", marks=pytest.mark.full), "s3"])
def output(request, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.2)
    monkeypatch.setattr(lease, "LAPSE_SECONDS", 0.6)
    return str(tmp_path / "out") if request.param == "folder" else request.getfixturevalue("s3_url")


def run_until_killed(manifest, output):
    command = [sys.executable, "-c", KILLED_AFTER_ONE_SHARD, str(manifest), output]
    environment = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert ended.returncode == -signal.SIGKILL, ended.stderr


def rows_in(output):
    """Each row's colour and label. A plain Parquet reader and vlmtap must find each id once."""
    rows, store = plain_rows(output), vlmtap.open(output)
    assert [row["id"] for row in rows] == store.ids() == ["r0", "r1", "r2", "r3"]
    assert [row["final_last"] for row in rows] == store.matrix()[1].tolist()
    return [(row["final_last"], row["meta"]["label"]) for row in rows]


def test_a_killed_correction_leaves_each_row_once_and_the_next_job_completes_it(engine, tmp_path, output):
    folder = photos(tmp_path / "photos", 4)
    manifest = labelled(folder, "aaaa")
    vlmtap.extract(manifest, output, service="mock", batch_size=2)

    labelled(folder, "bbbb")
    run_until_killed(manifest, output)
    assert sorted(label for _, label in rows_in(output)) == [*"aabb"]
    assert not vlmtap.open(output).summary()["reconciled"]
    assert vlmtap.extract(manifest, output, service="mock").relabelled == 2

    labelled(folder, "cbbc")
    for number in (0, 3):
        (folder / f"{number:02}.png").write_bytes(png(50 + number))
    old = [(color(number), "b") for number in range(4)]
    new = [(color(50), "c"), *old[1:3], (color(53), "c")]
    run_until_killed(manifest, output)
    assert rows_in(output) in ([new[0], *old[1:]], [*old[:3], new[3]])

    engine.take_ran.remote().result()
    assert vlmtap.extract(manifest, output, service="mock").skipped == 4
    assert rows_in(output) == new and engine.take_ran.remote().result() == []
    assert vlmtap.open(output).summary()["reconciled"] and not list(open_location(output).list("_redo/"))


def edit_unnoticed(path, content):
    """Only a job that reads the file can see this edit."""
    before = path.stat()
    assert len(content) == before.st_size
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_moved_corpus_is_hashed_once(engine, tmp_path):
    output = tmp_path / "out"
    vlmtap.extract(photos(tmp_path / "photos", 3), output, service="mock")
    moved = (tmp_path / "photos").rename(tmp_path / "moved")
    assert vlmtap.extract(moved, output, service="mock").skipped == 3

    edit_unnoticed(moved / "01.png", png(8))
    os.utime(moved / "02.png", (1, 1))
    for _ in range(2):  # Noting the second file's new time must keep the note of the first.
        assert vlmtap.extract(moved, output, service="mock").skipped == 3

    (output / MOVES).write_bytes(b"damaged")
    with pytest.raises(vlmtap.UsageError, match=r"1 row is not what was stored: '01.png'"):
        vlmtap.extract(moved, output, service="mock")
