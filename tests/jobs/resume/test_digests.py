"""Which differences between two corpora count as a changed row."""

import os
import threading
import zipfile
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.corpus.corpora import encode, png, rows_of, tar_of, write
from vlmtap.actors.preprocess.files import fetch_media
from vlmtap.actors.preprocess.hashes import content_hash, pixel_hash
from vlmtap.corpus import CorpusSettings, find_corpus
from vlmtap.errors import UsageError
from vlmtap.jobs.digests import load_with_digests, row_digests
from vlmtap.jobs.resume import row_changes
from vlmtap.jobs.resume.deep_images import refuse_rescaled_images
from vlmtap.jobs.resume.row_changes import RowStatus, compare_rows
from vlmtap.jobs.rows import rows_to_requests
from vlmtap.store import open_location
from vlmtap.store.format.row_digest import RowDigest, hash_of_labels
from vlmtap.types.record import InputHashes
from vlmtap.types.settings import PromptSettings, SamplingSettings

IMAGE, SAME_SIZE, LONGER = png(1) + b"one", png(1) + b"two", png(1) + b"longer"
LOAD = partial(
    rows_to_requests,
    prompt_settings=PromptSettings(),
    sampling=SamplingSettings(),
    taps=("final",),
    refer=True,
)


def digest_of(path):
    return digest_of_rows(rows_of(path))


def digest_of_rows(rows):
    """As a job stores it."""
    (request,), _ = load_with_digests(LOAD, rows)
    content = content_hash([fetch_media(image) for image in request.images])
    return RowDigest.parse(request.digest).with_hashes(InputHashes(content, pixel_hash([])))


def as_first_released(digest):
    """Its three parts, and the hash of the labels that a job makes from the stored row."""
    return RowDigest(*digest[:3], labels=digest.labels)


def verdict(path, digest):
    (found,) = compare_rows(rows_of(path), [digest], LOAD)
    return found.verdict


@pytest.fixture
def fetches(monkeypatch):
    calls = []
    monkeypatch.setattr(row_changes, "fetch_media", lambda image: calls.append(image) or fetch_media(image))
    return calls


@pytest.fixture
def server():
    """A path gives `IMAGE` if it has "same" in it, nothing if it has "gone", and else `SAME_SIZE`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404 if "gone" in self.path else 200)
            self.end_headers()
            self.wfile.write(IMAGE if "same" in self.path else SAME_SIZE)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}"
        http.shutdown()


def test_a_digest_is_the_same_in_every_release():
    blob = dict.fromkeys(("data", "offset", "dtype", "shape", "grid"))
    blob |= {"location": "/photos/é.jpg".encode(), "file_size": 1234, "version": "7"}
    row = {"prompt": "Qué?", "messages": '[["user", [null, "a"]]]', "answer": "b", "images": [blob]}
    (digest,) = row_digests([row | {"meta": {"label": 1}, "start": None}])
    assert str(digest)[:24] == "050557daed9da9a3a6a39e62"
    assert (digest.labels, digest.versions) == ("231c09d6", "2914f752")
    assert (content_hash([b"a"])[:8], pixel_hash([np.arange(5000)])[:8]) == ("95066d9d", "46bfb25b")
    assert row_digests([row | {"start": 0.0}])[0].text != digest.text


@pytest.mark.parametrize("image", [IMAGE, SAME_SIZE, LONGER])
def test_an_image_is_compared_by_its_content_wherever_it_lies(tmp_path, image):
    digest = digest_of(write(tmp_path, {"first/a.png": IMAGE}).parent)
    folder = write(tmp_path, {"second/moved/a.png": image}).parent
    with zipfile.ZipFile(folder.parent / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.png", image)
    pq.write_table(pa.table({"id": ["a"], "image": [image]}), folder.parent / "a.parquet")
    write(folder.parent, {"a.tar": tar_of({"a.png": image}), "a.csv": "id,image\na,moved/a.png"})
    for stored, changed in [(digest, image is not IMAGE), (as_first_released(digest), image is LONGER)]:
        assert [verdict(path, stored) is RowStatus.CHANGED for path in folder.parent.iterdir()] == [
            changed
        ] * 5


def test_a_file_is_hashed_again_only_if_it_was_written(tmp_path, fetches):
    file = write(tmp_path, {"a.png": IMAGE})
    digest = digest_of(tmp_path)
    assert (verdict(tmp_path, digest), len(fetches)) == (RowStatus.SAME, 0)
    os.utime(file, (1, 1))
    assert (verdict(tmp_path, digest), len(fetches)) == (RowStatus.SAME, 1)
    file.write_bytes(SAME_SIZE)
    os.utime(file, (2, 2))
    assert verdict(tmp_path, digest) is RowStatus.CHANGED


def test_another_file_of_the_same_size_and_time_is_another_image(tmp_path):
    for name, image in [("a.png", IMAGE), ("b/a.png", SAME_SIZE)]:
        os.utime(write(tmp_path, {name: image}), (1, 1))
    digest = digest_of(write(tmp_path, {"a.csv": "id,image\na,a.png"}))
    assert verdict(write(tmp_path, {"a.csv": "id,image\na,b/a.png"}), digest) is RowStatus.CHANGED


def test_an_array_of_the_same_shape_is_compared_by_its_values():
    first, second = (
        find_corpus([{"id": "a", "image": np.full((4, 4, 3), n, np.uint8)}], CorpusSettings()).head
        for n in (1, 2)
    )
    assert [[compare_rows(rows, [digest_of_rows(first)], LOAD)[0].verdict] for rows in (first, second)] == [
        [RowStatus.SAME],
        [RowStatus.CHANGED],
    ]


def test_a_row_whose_image_is_gone_stands_unless_it_names_another(tmp_path):
    write(tmp_path, {"a.png": IMAGE, "kept.png": IMAGE})
    rows = rows_of(write(tmp_path, {"a.csv": "id,image\na,a.png\nb,b.png\nc,kept.png"}))
    digest = digest_of(write(tmp_path, {"one.csv": "id,image\na,a.png"}))
    (tmp_path / "a.png").unlink()
    assert [one.verdict for one in compare_rows(rows[:2], [digest] * 2, LOAD)] == [
        RowStatus.UNCHECKED,
        RowStatus.CHANGED,
    ]


def test_text_and_labels_are_compared_however_they_are_saved(tmp_path):
    write(tmp_path, {"a.png": IMAGE})
    digest = digest_of(write(tmp_path, {"a.csv": "id,image,prompt,label\na,a.png,Qué?,x"}))
    line = '{"prompt": "Qu\\u00e9?", "image": "a.png", "id": "a", "label": "x"}'
    edits = {
        ("", ""): RowStatus.SAME,
        ('"x"', '"y"'): RowStatus.RELABELLED,
        ("?", "!"): RowStatus.CHANGED,
        ('"a.png"', '["a.png", "a.png"]'): RowStatus.CHANGED,
    }
    for edit, expected in edits.items():
        path = write(tmp_path, {"a.jsonl": line.replace(*edit)})
        assert verdict(path, digest) is verdict(path, as_first_released(digest)) is expected


def test_other_labels_without_any_digest_may_be_those_of_another_row(tmp_path):
    path = write(tmp_path, {"a.png": IMAGE, "a.csv": "id,image,label\na,a.png,x"})
    for label, expected in [("x", RowStatus.SAME), ("y", RowStatus.CHANGED)]:
        assert verdict(path, RowDigest(labels=hash_of_labels({"image": "a.png", "label": label}))) is expected


@pytest.mark.parametrize(
    ("path", "expected", "downloads"),
    [
        ("same/a.png?page=1&X-Amz-Signature=new", RowStatus.SAME, 0),
        ("other/a.png?page=1", RowStatus.CHANGED, 1),
        ("same/a.png?page=gone", RowStatus.CHANGED, 1),
        ("moved/same/a.png", RowStatus.RELABELLED, 1),  # `meta` has the URL
    ],
)
def test_a_url_is_compared_whole_less_its_credentials(tmp_path, server, fetches, path, expected, downloads):
    first = f"id,image\na,{server}/same/a.png?page=1&X-Amz-Signature=old"
    digest = digest_of(write(tmp_path, {"a.csv": first}))
    assert verdict(write(tmp_path, {"a.csv": f"id,image\na,{server}/{path}"}), digest) is expected
    assert len(fetches) == downloads


def test_an_image_on_s3_is_fetched_only_if_its_etag_differs(s3_url, tmp_path, fetches):
    open_location(s3_url).put("a.png", IMAGE, replace=True)
    corpora = [s3_url, write(tmp_path, {"a.csv": f"id,image\na,{s3_url}/a.png"})]
    digests = list(map(digest_of, corpora))
    assert list(map(verdict, corpora, digests)) == [RowStatus.SAME] * 2 and not fetches
    open_location(s3_url).put("a.png", SAME_SIZE, replace=True)
    assert list(map(verdict, corpora, digests)) == [RowStatus.CHANGED] * 2


def test_a_first_release_row_of_a_dark_16_bit_image_stops_a_resume(tmp_path):
    dark, bright = (encode(Image.fromarray(np.array([[0, top]], np.uint16))) for top in (900, 65535))
    rows = rows_of(write(tmp_path, {"a.png": IMAGE, "b.png": bright, "c.png": dark}).parent)
    refuse_rescaled_images(rows, [RowDigest(), RowDigest(), RowDigest(content="1" * 8)], LOAD)
    with pytest.raises(UsageError, match=r"'c.png' is an image of more than 8 bits"):
        refuse_rescaled_images(rows, [RowDigest()] * 3, LOAD)
