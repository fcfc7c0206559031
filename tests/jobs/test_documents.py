"""Jobs on PDFs and TIFFs, against the mock engine. A row's feature is the colour of its page."""

import os
import signal
import subprocess
import sys

import pyarrow as pa
import pytest
import ray

import vlmtap
from tests.corpus.corpora import write
from tests.documents import encrypted_pdf, pdf, tiff
from tests.jobs import test_extraction
from tests.jobs.mock_engine import color, png
from tests.jobs.test_extraction import failed
from tests.store.records import plain_rows
from vlmtap.errors import UsageError
from vlmtap.store.format import lease

pytestmark = pytest.mark.cluster

KILLED_AFTER_200_ROWS = """
import ast, os, signal, sys
import vlmtap
from vlmtap.jobs.pipeline import JobCounts

def die_midway(counts, pending):
    if counts.stored >= 200:
        os.kill(os.getpid(), signal.SIGKILL)

JobCounts.check_share = die_midway
vlmtap.extract(*sys.argv[1:3], **ast.literal_eval(sys.argv[3]))
"""


engine = test_extraction.engine


def extract(source, output, **settings):
    return vlmtap.extract(source, output, service="mock", **{"dpi": 10} | settings)


def test_a_job_killed_in_the_middle_of_500_pages_resumes_with_each_page_once(engine, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "LAPSE_SECONDS", 0.6)
    book, output = write(tmp_path, {"book.pdf": pdf(500)}), str(tmp_path / "out")
    settings = {"service": "mock", "dpi": 10, "batch_size": 20}
    command = [sys.executable, "-c", KILLED_AFTER_200_ROWS, book, output, repr(settings)]
    environment = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert ended.returncode == -signal.SIGKILL, ended.stderr
    before = {row["id"] for row in plain_rows(output)}
    assert 200 <= len(before) < 500
    engine.take_ran.remote().result()

    summary = extract(book, output)
    assert (summary.stored + summary.skipped, summary.failed) == (500, 0)
    assert before.isdisjoint(engine.take_ran.remote().result())
    rows = sorted(plain_rows(output), key=lambda row: row["meta"]["page"])
    assert [(row["id"], row["meta"], row["final_last"]) for row in rows] == [
        (f"book.pdf#page={n}", {"file": "book.pdf", "page": n}, color(n)) for n in range(1, 501)
    ]


def test_a_rerun_adds_pages_and_mended_files_and_notices_changes(engine, tmp_path):
    folder, output = tmp_path / "docs", tmp_path / "out"
    write(folder, {"a.pdf": pdf(3), "b.pdf": encrypted_pdf()})
    summary = extract(folder, output, pages=1)
    assert (summary.stored, summary.skipped_rows) == (1, {"page outside --pages": 2})
    assert failed(output) == [("b.pdf", "read")]
    with pytest.raises(UsageError, match="dpi was 10, now 11"):
        extract(folder, output, dpi=11)

    write(folder, {"a.pdf": pdf(3), "b.pdf": pdf(1)})  # The first has a new time, and the same content.
    summary = extract(folder, output)
    assert (summary.stored, summary.skipped, failed(output)) == (3, 1, [])

    write(folder, {"b.pdf": pdf(1, (72, 97))})
    with pytest.raises(UsageError, match=r"is not what was stored: 'b\.pdf#page=1';"):
        extract(folder, output)


def test_a_store_that_was_begun_without_pages(engine, tmp_path):
    """It is as an earlier release left it, which passed over PDFs and read a TIFF's first page."""
    folder, output = tmp_path / "docs", tmp_path / "out"
    write(folder, {"a.png": png(9), "fax.tif": tiff(1)})
    extract(folder, output, dpi=None)
    write(folder, {"b.pdf": pdf(2)})
    assert extract(folder, output, dpi=None).stored == 2
    assert vlmtap.open(output).ids() == ["a.png", "b.pdf#page=1", "b.pdf#page=2", "fax.tif"]

    write(folder, {"fax.tif": tiff(2)})
    with pytest.raises(UsageError, match=r"'fax\.tif' is the first page of a file"):
        extract(folder, output, dpi=None)


def test_documents_in_a_dataset(engine, tmp_path):
    source = ray.data.from_arrow(pa.table({"id": ["a", "b"], "image": [pdf(3), tiff(2)]}))
    assert extract(source, tmp_path, pages="2..").skipped_rows == {"page outside --pages": 2}
    assert extract(source, tmp_path).stored == 2
    expected = {
        f"{name}#page={n}": color(n) for name, last in (("a", 3), ("b", 2)) for n in range(1, last + 1)
    }
    assert {row["id"]: row["final_last"] for row in plain_rows(str(tmp_path))} == expected
