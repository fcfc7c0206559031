"""PDFs and TIFFs of several pages as a corpus, read as a job does but without Ray."""

import base64
import io
import json
import pickle
import threading
import zipfile
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import boto3
import pyarrow as pa
import pytest

from tests.corpus.corpora import load, parquet, png, read, rows_of, skipped_in, tar_of, write
from tests.documents import encrypted_pdf, page_shown, pdf, tiff
from vlmtap.actors.preprocess import documents
from vlmtap.actors.preprocess.files import fetch_media, to_picture
from vlmtap.actors.preprocess.hashes import content_hash
from vlmtap.corpus import CorpusSettings, find_corpus
from vlmtap.corpus.detect import folder_kinds
from vlmtap.corpus.rows import pages
from vlmtap.errors import UsageError
from vlmtap.jobs.digests import row_digests
from vlmtap.jobs.rows import rows_to_requests
from vlmtap.types.settings import PromptSettings, SamplingSettings

FILES = {"a.pdf": pdf(3), "b.png": png(9), "c/d.TIFF": tiff(2), "c/e.tif": tiff(1), "f.PDF": pdf(1)}
SHOWN = {
    **{f"a.pdf#page={n}": n for n in (1, 2, 3)},
    **{f"c/d.TIFF#page={n}": n for n in (1, 2)},
    "f.PDF#page=1": 1,
    "b.png": 9,
    "c/e.tif": 1,
}


def shown(requests):
    return {name: int(request.images[0][0, 0, 0]) for name, request in requests.items()}


def pages_in(path, **settings):
    requests, failures = read(path, dpi=20, **settings)
    assert not failures
    return shown(requests)


def zip_of(files, method):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return file.getvalue()


def requests_of(table, **options):
    return rows_to_requests(table, PromptSettings(), SamplingSettings(), ("final",), **options)[0]


@pytest.fixture
def site(tmp_path):
    """Serves `tmp_path`. Yields its URL, and the number of requests for each path."""
    visits = Counter()

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            visits[self.path] += 1

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}", visits
        server.shutdown()


@pytest.mark.parametrize("place", ["folder", "bucket", "deflated.zip", "bzip2.zip"])
def test_each_page_is_a_row(tmp_path, request, place):
    if place == "folder":
        write(path := tmp_path, FILES)
    elif place == "bucket":
        path = request.getfixturevalue("s3_url")
        client = boto3.client("s3", endpoint_url=request.getfixturevalue("s3_server"))
        for name, data in FILES.items():
            client.put_object(Bucket=path.split("/")[2], Key=f"run/{name}", Body=data)
    else:
        path = write(tmp_path, {place: zip_of(FILES, getattr(zipfile, f"ZIP_{place[:-4].upper()}"))})
    requests, failures = read(path)
    assert (shown(requests), failures) == (SHOWN, {})
    assert requests["c/d.TIFF#page=2"].meta == {"file": "c/d.TIFF", "page": 2}
    assert requests["b.png"].meta == {"file": None, "page": None}


@pytest.mark.parametrize(("name", "mode"), [("m.tar", "w"), ("m.tar.gz", "w:gz")])
def test_pages_of_a_tar(tmp_path, name, mode):
    members = {"a.pdf": pdf(2), "b.tif": tiff(2), "b.txt": b"fax", "c.png": png(9), "c.pdf": pdf(5)}
    requests, failures = read(path := write(tmp_path, {name: tar_of(members, mode)}))
    expected = {"a.pdf#page=1": 1, "a.pdf#page=2": 2, "b#page=1": 1, "b#page=2": 2, "c": 9}
    assert (shown(requests), failures) == (expected, {})
    assert requests["b#page=2"].meta.items() >= {"txt": "fax", "file": "b.tif", "page": 2}.items()
    assert skipped_in(path)[1] == {".pdf": 1}


def test_a_single_file_and_a_choice_of_pages(tmp_path):
    path = write(tmp_path, {"b.png": png(9), "a.pdf": pdf(5)})
    assert pages_in(path, pages="4..") == {"a.pdf#page=4": 4, "a.pdf#page=5": 5}
    assert pages_in(tmp_path, pages=2) == {"a.pdf#page=2": 2, "b.png": 9}
    assert skipped_in(tmp_path, pages="2..3")[0] == {"page outside --pages": 3}
    with pytest.raises(UsageError, match="add --pages 2"):
        rows_of(f"{path}#page=2")


def test_a_file_that_cannot_be_opened_fails_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "MAX_FILE_BYTES", 5000)
    bad = {
        "locked.pdf": (encrypted_pdf(), "encrypted"),
        "cut.pdf": (pdf(9)[:1000], "cut short"),
        "login.pdf": (b"<html>", "holds HTML"),
        "empty.pdf": (b"", "empty"),
        "cut.tif": (tiff(3)[:400], "breaks off at page 2"),
        "large.pdf": (pdf(40), "larger than 5,000 bytes"),
        "misnamed.png": (tiff(2), "has 2 pages"),
    }
    write(tmp_path, {"good.pdf": pdf(1)} | {name: data for name, (data, _) in bad.items()})
    requests, failures = read(tmp_path)
    assert (list(requests), failures.keys()) == (["good.pdf#page=1"], bad.keys())
    for name, (_, cause) in bad.items():
        assert cause in failures[name].cause


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_a_manifest_names_files_or_pages(tmp_path, kind):
    write(tmp_path, FILES)
    cells = {"whole": "a.pdf", "one": "a.pdf#page=2", "fax": "c/d.TIFF#page=2", "photo": "b.png"}
    rows = [{"id": name, "file": cell, "label": "x"} for name, cell in cells.items()]
    rows += [
        {"id": "past", "file": "a.pdf#page=4", "label": "x"},
        {"id": "gone", "file": "z.pdf", "label": "x"},
    ]
    texts = {
        "csv": "id,file,label\n" + "\n".join(",".join(row.values()) for row in rows),
        "jsonl": "\n".join(map(json.dumps, rows)),
    }
    path = (
        write(tmp_path, {f"m.{kind}": texts[kind]})
        if kind in texts
        else parquet(tmp_path / "m.parquet", rows)
    )
    requests, failures = read(path, dpi=20)
    assert shown(requests) == {**{f"whole#page={n}": n for n in (1, 2, 3)}, "one": 2, "fax": 2, "photo": 9}
    assert requests["one"].meta == {"file": "a.pdf#page=2", "label": "x", "_file": "a.pdf", "page": 2}
    assert "no page 4" in failures.pop("past").cause and "No such file" in failures.pop("gone").cause
    assert not failures


def test_a_column_of_page_numbers_is_not_passed_over(tmp_path):
    path = write(tmp_path, {"a.pdf": pdf(3), "m.csv": "id,pdf,page\nq,a.pdf,2\n"})
    with pytest.raises(UsageError, match=r"--image-template '\{pdf\}#page=\{page\}', or .* --pages 1\.\."):
        rows_of(path)
    assert pages_in(path, image_template="{pdf}#page={page}") == {"q": 2}
    assert len(pages_in(path, pages="1..")) == 3


def test_page_numbers_as_people_write_them(tmp_path):
    cells = {"float": "2.0", "link": "3&zoom=50", "word": "n/a", "half": "2.5", "zero": "0"}
    lines = "".join(f"{name},a.pdf#page={cell}\n" for name, cell in cells.items())
    requests, failures = read(write(tmp_path, {"a.pdf": pdf(3), "m.csv": f"id,pdf\n{lines}"}), dpi=20)
    assert shown(requests) == {"float": 2, "link": 3}
    assert "not 'n/a'" in failures["word"].cause and "not '2.5'" in failures["half"].cause
    assert "no page 0" in failures["zero"].cause


def test_a_row_of_several_images_must_name_its_pages(tmp_path):
    rows = [
        {"id": "named", "images": ["a.pdf#page=3", "a.pdf#page=1"]},
        {"id": "not", "images": ["a.pdf", "b.png"]},
    ]
    requests, failures = read(write(tmp_path, FILES | {"m.json": json.dumps(rows)}), dpi=20)
    assert [image[0, 0, 0] for image in requests["named"].images] == [3, 1]
    assert "has 3 pages" in failures["not"].cause


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"m.csv": "id,path,source\nr,b.png,a.pdf\n", "b.png": png(1)}, ["r"]),
        ({"m.csv": "id,question,source\nr,Why?,a.pdf\n"}, ["r"]),
        ({"m.csv": "id,question,pdf\nr,Why?,a.pdf\n"}, ["r#page=1"]),
        ({"m.tar": tar_of({"r.png": png(1)})}, ["r"]),
        ({"r.mp4": b""}, ["r.mp4"]),
        ({"b.pdf": pdf(1), "a.json": "{}", "notes.csv": "a,b"}, ["a.pdf#page=1", "b.pdf#page=1"]),
    ],
)
def test_a_pdf_that_only_accompanies_a_corpus_is_not_read(tmp_path, files, expected):
    write(tmp_path, {"a.pdf": pdf(1)} | files)
    path = tmp_path / "m.csv" if "m.csv" in files else tmp_path
    assert rows_of(path)["id"].to_pylist() == expected


def test_documents_past_the_sample_are_split_too(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_kinds, "_PEEK", 2)
    write(tmp_path, {f"{n:02}.png": png(n) for n in range(20)} | {"z.tif": tiff(2)})
    assert rows_of(tmp_path)["id"].to_pylist()[-2:] == ["z.tif#page=1", "z.tif#page=2"]


def test_a_folder_of_single_tiffs_gains_no_meta(tmp_path):
    write(tmp_path, {"a.tif": tiff(1)})
    assert rows_of(tmp_path).select(["id"]).to_pylist() == [{"id": "a.tif"}]
    assert "meta" not in rows_of(tmp_path).column_names


@pytest.mark.parametrize("holder", ["parquet", "list", "base64"])
def test_a_document_in_a_cell_is_not_repeated_for_each_page(tmp_path, holder):
    data = pdf(200)
    cell = base64.b64encode(data).decode() if holder == "base64" else data
    rows = [{"id": "a", "pdf": cell}]
    if holder == "parquet":
        table = rows_of(parquet(tmp_path / "m.parquet", rows))
    else:
        corpus = find_corpus(rows, CorpusSettings())
        table = pa.concat_tables(corpus.convert(corpus.layout))
    assert table.nbytes < 10 * len(data)
    assert shown(load(table[-1:])[0]) == {"a#page=200": 200}
    assert table["meta"][-1].as_py() == {"file": "a", "page": 200}


def test_a_url_is_downloaded_once_to_count_its_pages_and_once_to_render_them(tmp_path, site):
    url, visits = site
    path = write(tmp_path, {"a.pdf": pdf(50), "m.txt": f"{url}/a.pdf?token=secret\n"})
    corpus = find_corpus(path, CorpusSettings())
    visits.clear()
    table = pa.concat_tables(corpus.tables())
    pictures = [to_picture(fetch_media(one.images[0])) for one in requests_of(table, refer=True, dpi=9)]
    assert list(map(page_shown, pictures)) == list(range(1, 51))
    assert visits.total() == 2
    assert table.select(["id", "meta"])[-1:].to_pylist() == [
        {"id": f"{url}/a.pdf#page=50", "meta": {"file": f"{url}/a.pdf", "page": 50}}
    ]


def test_a_url_without_an_extension_is_opened_on_request(tmp_path, site):
    url, _ = site
    path = write(tmp_path, {"2401.01": pdf(2), "m.csv": f"id,url\na,{url}/2401.01\nb,{url}/2401.01#page=2\n"})
    requests, failures = read(path)
    assert shown(requests) == {"b": 2} and "--pages 1.." in failures["a"].cause
    assert pages_in(path, pages="1..") == {"a#page=1": 1, "a#page=2": 2, "b": 2}


def test_a_service_gets_each_page_without_the_rest_of_its_file(tmp_path, monkeypatch):
    table, fetch, fetched = rows_of(write(tmp_path, {"a.pdf": (data := pdf(200))})), documents.fetch, []
    monkeypatch.setattr(documents, "fetch", lambda blob: fetched.append(blob) or fetch(blob))
    sent, referred = (requests_of(table, refer=refer, dpi=20) for refer in (False, True))
    assert len(pickle.dumps(sent[150])) < len(data) / 10
    ours, theirs = (fetch_media(requests[150].images[0]) for requests in (sent, referred))
    assert to_picture(ours) == to_picture(theirs) and to_picture(ours).size == (20, 27)
    assert content_hash([ours]) == content_hash([theirs]) != content_hash([sent[151].images[0]])
    assert len(fetched) == 1


def test_a_rewritten_file_is_read_again(tmp_path):
    for size in ((72, 72), (36, 36)):
        (request,) = requests_of(
            rows_of(write(tmp_path, {"a.pdf": pdf(1, size, draw=" " * size[0])})), dpi=72
        )
        assert to_picture(fetch_media(request.images[0])).size == size


def test_a_row_that_names_another_page_has_changed(tmp_path):
    write(tmp_path, {"a.pdf": pdf(3)})
    tables = [rows_of(write(tmp_path, {"m.csv": f"id,image\nr,a.pdf#page={n}\n"})) for n in (1, 2)]
    first, second = (row_digests(table.to_pylist())[0] for table in tables)
    assert first.text != second.text
