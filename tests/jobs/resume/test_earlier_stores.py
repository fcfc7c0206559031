"""URLs' credentials stay out of a store, and a store that was read by other rules is not resumed."""

import json
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.corpus.corpora import jsonl, parquet, write
from tests.corpus.test_model_input import CHAT, LABELLED, job_for, said, table_of
from tests.jobs.mock_engine import INFO
from vlmtap.errors import UsageError
from vlmtap.jobs.job import Job

URL = "http://127.0.0.1:9/a.png?size=2"


def signed(secret):
    return URL.replace("//", f"//ann:{secret}@") + f"&X-Amz-Expires=600&X-Amz-Signature={secret}"


SIGNED_ROWS = [
    lambda url: {"image": url},
    lambda url: {"image": url, "question": "Why?"},
    lambda url: {"image": [url, url]},
    lambda url: {"image": {"url": url}},
    lambda url: {"id": url, "image": url},
    lambda url: {"messages": said({"type": "image", "image": url})},
    lambda url: {"id": 1, "image": url, "note": f"From {url} today", "more": [url], "deep": {"at": [url]}},
]


@pytest.mark.parametrize("row", SIGNED_ROWS)
@pytest.mark.parametrize("save", [jsonl, lambda folder, row: parquet(folder / "m.parquet", [row])])
def test_ids_and_meta_hold_no_credentials_and_survive_signing_again(tmp_path, row, save):
    kept = []
    for secret in ("SECRET1", "SECRET2"):
        (stored,) = table_of(save(tmp_path, row(signed(secret)))).to_pylist()
        assert stored["images"][0]["location"] == signed(secret).encode()
        kept.append(json.dumps([stored["id"], stored.get("meta")]))
    assert kept[0] == kept[1]
    assert "SECRET" not in kept[0]


def test_an_id_keeps_the_rest_of_its_url(tmp_path):
    assert table_of(write(tmp_path, {"m.txt": signed("SECRET")}))["id"].to_pylist() == [URL]


def earlier_store(job, corpus, ids=()):
    manifest = job.manifest(INFO)
    manifest = replace(
        manifest, settings=manifest.settings | {"corpus": corpus}, versions={"vlmtap": "0.1.0"}
    )
    folder = write(Path(job.output), {"_vlmtap.json": manifest.to_json()}).parent
    pq.write_table(pa.table({"id": pa.array(ids, pa.string())}), folder / "part-0.parquet")


def test_a_store_whose_ids_hold_signatures_is_not_resumed(tmp_path):
    job = job_for(jsonl(tmp_path, {"image": signed("NEW")}))
    earlier_store(job, {}, [URL])
    assert job.continuing().output == job.output
    earlier_store(job, {}, [URL, signed("OLD")])
    with pytest.raises(UsageError, match="each row would be stored twice") as refusal:
        job.continuing()
    assert "OLD" not in str(refusal.value)


def test_nor_is_one_whose_ids_are_digests_of_signatures(tmp_path):
    job = job_for(jsonl(tmp_path, {"messages": said({"type": "image", "image": signed("NEW")})}))
    write(tmp_path, {"out/_vlmtap.json": job.manifest(INFO).to_json()})
    assert job.continuing().output == job.output
    earlier_store(job, {"messages_column": "messages"}, ["#0123"])
    with pytest.raises(UsageError, match="each row would be stored twice"):
        job.continuing()


def test_numbered_rows_resume_whatever_their_urls_hold(tmp_path):
    rows = [{"image": {"url": signed("NEW")}}]
    job = job_for(jsonl(tmp_path, *rows))
    earlier_store(job, {}, ["m.jsonl:1"])
    assert job.continuing().output == job.output
    with pytest.raises(UsageError, match="each row would be stored twice"):
        Job.check(rows, job.output, None, {"service": "s"}).continuing()


@pytest.mark.parametrize(
    ("row", "values", "recorded", "reason", "remedy"),
    [
        (
            LABELLED,
            {},
            {"prompt_column": "question", "answer_column": "answer"},
            "add --answer-column 'answer'",
            {"answer_column": "answer"},
        ),
        (
            LABELLED,
            {"prompt": "Describe it."},
            {"prompt_column": "question"},
            "add --prompt-column 'question'",
            {"prompt_column": "question"},
        ),
        (
            LABELLED | {"history": [["Hi", "Hello"]]},
            {},
            {"prompt_column": "question"},
            "add --history-column none",
            {"history_column": "none"},
        ),
        (
            CHAT,
            {"answer_column": "none"},
            {"messages_column": "conversations"},
            "drop --answer-column none",
            {"answer_column": None},
        ),
    ],
)
def test_a_store_made_under_another_default_is_refused_with_the_flag_that_resumes_it(
    tmp_path, row, values, recorded, reason, remedy
):
    path = jsonl(tmp_path, row)
    job, mended = job_for(path, ["final:last"], **values), job_for(path, ["final:last"], **values | remedy)
    earlier_store(mended, recorded)
    with pytest.raises(UsageError, match=reason):
        job.continuing()
    assert mended.continuing().manifest(INFO).settings["corpus"] == recorded
