"""Which differences between two corpora count as a changed row."""

import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.inputs.corpora import load, png, rows_of, tar_of, write
from vlmtap.jobs.changes import mark_changed
from vlmtap.jobs.digests import differs, row_digest
from vlmtap.jobs.keys import keys_of
from vlmtap.store import open_location
from vlmtap.store.s3_client import S3Client

IMAGE, LONGER = png(1), png(1) + b"more"


def digest_of(path):
    (request,) = load(rows_of(path))[0].values()
    return request.digest


def has_changed(path, digest):
    rows = rows_of(path)
    stored = keys_of(rows["id"].to_pylist()), np.frombuffer(bytes.fromhex(digest), "V12")
    return mark_changed(rows, [stored]).item()


def reference(location, **text):
    row = {"prompt": None, "messages": None, "answer": None, **text}
    return {**row, "images": [{"location": location.encode(), "offset": None}]}


def test_a_digest_is_the_same_in_every_release():
    row = reference("/photos/é.jpg", prompt="Qué?", messages='[["user", [null, "a"]]]', answer="b")
    assert row_digest(row, [1234]) == "050557daed9da9a3a6a39e62"


def test_an_image_is_compared_by_size_wherever_it_lies(tmp_path):
    digest = digest_of(write(tmp_path, {"first/a.png": IMAGE}).parent)
    for number, image in enumerate([IMAGE, LONGER]):
        folder = write(tmp_path, {f"{number}/moved/a.png": image}).parent
        with zipfile.ZipFile(folder.parent / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("a.png", image)
        pq.write_table(pa.table({"id": ["a"], "image": [image]}), folder.parent / "a.parquet")
        write(folder.parent, {"a.tar": tar_of({"a.png": image}), "a.csv": "id,image\na,moved/a.png"})
        assert [has_changed(path, digest) for path in folder.parent.iterdir()] == [image is LONGER] * 5


def test_text_is_compared_however_it_is_saved(tmp_path):
    write(tmp_path, {"a.png": IMAGE})
    digest = digest_of(write(tmp_path, {"a.csv": "id,image,prompt,answer,label\na,a.png,Qué?,7,x"}))
    line = '{"answer": 7, "prompt": "Qu\\u00e9?", "image": "a.png", "id": "a", "label": "y"}'
    assert not has_changed(write(tmp_path, {"a.jsonl": line}), digest)
    for old, new in [("7", "8"), ("?", "!"), ('"a.png"', '["a.png", "a.png"]')]:
        assert has_changed(write(tmp_path, {"a.jsonl": line.replace(old, new)}), digest)


@pytest.mark.parametrize(
    ("url", "changed"), [("http://new/x/a.jpg?sig=2", False), ("http://old/b.jpg", True)]
)
def test_a_url_is_compared_by_its_file_name(url, changed):
    stored = row_digest(reference("http://old/a.jpg?sig=1"), [5])
    assert differs(stored, row_digest(reference(url), [None])) == changed


def test_images_on_s3_are_measured_but_not_fetched(s3_url, tmp_path, monkeypatch):
    open_location(s3_url).put("a.png", IMAGE, replace=True)
    digest, manifest = digest_of(s3_url), write(tmp_path, {"a.csv": f"id,image\na,{s3_url}/a.png"})
    calls, real = [], S3Client._call_once
    monkeypatch.setattr(S3Client, "_call_once", lambda s, op, args: calls.append(op) or real(s, op, args))
    for image in (IMAGE, LONGER):
        open_location(s3_url).put("a.png", image, replace=True)
        assert [has_changed(path, digest) for path in (s3_url, manifest)] == [image is LONGER] * 2
    assert "get_object" not in calls
