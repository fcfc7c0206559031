"""A job on a long PDF with a real engine, killed and resumed."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import ray

import vlmtap
from tests.documents import pdf
from tests.engine.harness import ask, assert_same, reference_for
from tests.engine.test_whole_job import bind
from tests.jobs.test_documents import KILLED_AFTER_200_ROWS
from tests.store.records import plain_rows
from tests.tiny import build
from vlmtap.deployments.cluster import connect
from vlmtap.io.documents import render_page

pytestmark = [pytest.mark.engine, pytest.mark.full]

TAPS = ["h=layer.0:image:mean"]


def test_a_job_killed_in_the_middle_of_500_pages_resumes_with_each_page_once(tmp_path):
    model, output = str(build("qwen2_vl", tmp_path / "model", layers=1)), str(tmp_path / "out")
    (book := tmp_path / "book.pdf").write_bytes(data := pdf(500))
    settings = {
        "model": model,
        "dtype": "float32",
        "taps": TAPS,
        "prompt": "Why?",
        "dpi": 60,
        "batch_size": 20,
    }
    with connect(new=True):
        command = [sys.executable, "-c", KILLED_AFTER_200_ROWS, book, output, repr(settings)]
        environment = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
        ended = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert ended.returncode == -signal.SIGKILL, ended.stderr
        summary = vlmtap.extract(book, output, **settings)
    assert 200 <= summary.skipped < 500 and summary.stored == 500 - summary.skipped
    assert sorted(row["meta"]["page"] for row in plain_rows(output)) == list(range(1, 501))
    for number in (1, 250, 500):
        request = ask(TAPS, np.array(render_page(data, number, 60)), prompt="Why?")
        expected = reference_for(model).extract(request, bind(model, TAPS))
        assert_same(vlmtap.open(output)[f"book.pdf#page={number}"], expected)
