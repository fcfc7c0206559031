"""`vlmtap search` over PDF pages: many queries, compact columns, reranking and the contact sheet."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pybase64
import pytest
import torch
from PIL import Image

import vlmtap
from tests.store.stores import write
from vlmtap.cli import main
from vlmtap.io.documents import render_page, split_page
from vlmtap.store import Manifest
from vlmtap.tools.search.contact_sheet import QueryResult, draw_sheet
from vlmtap.tools.search.image_files import row_pictures
from vlmtap.tools.search.matches import PatchMatches, match_patches
from vlmtap.tools.search.pictures import Picture
from vlmtap.tools.search.query import query_request
from vlmtap.tools.search.query_file import Query, read_queries
from vlmtap.tools.search.ranking import Hit
from vlmtap.types import wire
from vlmtap.types.engine_info import ImageView
from vlmtap.types.record import Column, Record

IDENTITY = {"model": "a/b", "revision": "c0", "dtype": "float32"}
TAPS = {"whole": "final:all", "small": "final:all+merge2+int8", "some": "final:all/..4"}
COLUMNS = {name: Column(name, tap, 4, "float32", False, True) for name, tap in TAPS.items()}
META = pa.struct({"file": pa.string(), "page": pa.int32()})
GREYS = {1: 250, 2: 200, 3: 150}
QUARTERS = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 1, 0], [0, 0, 1, 1]], dtype=torch.int32)
QUERIES = {"right": torch.eye(4)[[1]], "not right": -torch.ones(1, 4)}


def make_record(row_id, rows, meta=None):
    """Each column has these rows, for the quarters of a page."""
    parts = (rows, torch.arange(len(rows), dtype=torch.int32), QUARTERS[: len(rows)])
    return Record(row_id, COLUMNS, *(dict.fromkeys(TAPS, part) for part in parts), [1], [], "", meta or {})


def page_rows(number):
    return torch.eye(4) * 127 * number


def page_number(body):
    """The number of the page that a request ends with, which its colour shows."""
    encoded, page = split_page(body["images"][-1])
    data = pybase64.b64decode(encoded.rpartition(",")[2])
    grey = render_page(data, page or body.get("page"), side=8).getpixel((4, 4))[0]
    return min(GREYS, key=lambda number: abs(GREYS[number] - grey))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    first, *others = (Image.new("RGB", (80, 80), (grey,) * 3) for grey in GREYS.values())
    first.save(folder / "a.pdf", save_all=True, append_images=others)
    records = [make_record(f"a.pdf#page={n}", page_rows(n), {"file": "a.pdf", "page": n}) for n in GREYS]
    settings = IDENTITY | {"corpus": {"dpi": 50}}
    write(folder / "store", Manifest(settings, tuple(COLUMNS.values()), META), [records])
    return folder


@pytest.fixture
def service(folder, monkeypatch):
    """Embeds the texts in QUERIES and the pages, and reranks a page higher the earlier it is."""
    monkeypatch.chdir(folder)
    state = SimpleNamespace(bodies=[], labels=1)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            replies = {
                "/v1/taps": {"identity": IDENTITY},
                "/v1/image-view": {"tile": "last", "fit": "stretch"},
            }
            self.answer(wire.JSON, json.dumps(replies[self.path]).encode())

        def do_POST(self):
            state.bodies.append(body := json.loads(self.rfile.read(int(self.headers["content-length"]))))
            if "too long" in json.dumps(body["messages"]):
                error = {"error": {"type": "TooLargeError", "message": "past the limit"}}
                return self.answer(wire.JSON, json.dumps(error).encode(), 413)
            if body["taps"] == ["score"]:
                columns = {"score": Column("score", "score", state.labels, "float32", True, True)}
                score = torch.full([state.labels], 1 / page_number(body))
                record = Record("", columns, {"score": score}, {}, {}, [1], [], "")
            elif body["images"]:
                record = make_record("", page_rows(page_number(body)))
            else:
                record = make_record("", QUERIES[body["messages"][0]["content"][0]["text"]])
            self.answer(wire.SAFETENSORS, wire.record_to_safetensors(record))

        def answer(self, kind, body, status=200):
            self.send_response_only(status)
            self.send_header("content-type", kind)
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        state.url = f"http://127.0.0.1:{server.server_port}"
        state.search = lambda column, *words: main(
            ["search", "store", "--url", state.url, "--column", column, *map(str, words)]
        )
        yield state
        server.shutdown()


def printed_json(capsys):
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_many_queries_get_their_own_hits_and_are_not_compressed(service, tmp_path, capsys):
    (tmp_path / "q.txt").write_text("right\n\nnot right\n")
    assert service.search("small", "--queries", tmp_path / "q.txt", "--top", 1, "--json") == 0
    assert printed_json(capsys) == [
        {"query": "right", "hits": [{"id": "a.pdf#page=3", "maxsim": pytest.approx(381, rel=2**-16)}]},
        {"query": "not right", "hits": [{"id": "a.pdf#page=1", "maxsim": pytest.approx(-127, rel=2**-16)}]},
    ]
    assert [body["taps"] for body in service.bodies] == [["small=final:all"]] * 2

    assert service.search("whole", "--text", "right", "--text", "not right", "--top", 1) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[::2] == [
        "query 1: right",
        "1 381.0000 a.pdf#page=3",
        "query 2: not right",
        "1 -127.0000 a.pdf#page=1",
    ]


def test_the_query_that_fails_is_named(service, capsys):
    assert service.search("whole", "--text", "right", "--text", "too long") == 2
    assert "'too long': past the limit" in capsys.readouterr().err


def test_a_page_is_a_query_at_the_stores_resolution(service):
    assert service.search("whole", "--image", "a.pdf#page=2") == 0
    (body,) = service.bodies
    assert (page_number(body), body["dpi"]) == (2, 50)


def test_a_pdf_of_one_page_is_drawn_and_reranked_without_its_number(service, tmp_path):
    Image.new("RGB", (80, 80), (GREYS[3],) * 3).save(query := tmp_path / "one.pdf")
    flags = ["--rerank", service.url, "--sheet", tmp_path / "sheet.png"]
    assert service.search("whole", "--image", query, *flags) == 0
    assert page_number({"images": service.bodies[-1]["images"][:1]}) == 3
    assert Image.open(tmp_path / "sheet.png").getpixel((100, 100))[0] == pytest.approx(GREYS[3], abs=2)


def test_a_column_of_scores_cannot_be_searched():
    with pytest.raises(vlmtap.UsageError, match="holds scores"):
        query_request({}, Column("reward", "score", 1, "float32", True, True), None, "a cat")


def test_only_the_candidates_are_reranked(service, capsys):
    flags = ["--rerank", service.url, "--candidates", 2, "--top", 1, "--json"]
    assert service.search("whole", "--text", "right", "--text", "not right", *flags) == 0
    assert [line["hits"] for line in printed_json(capsys)] == [
        [{"id": "a.pdf#page=2", "maxsim": 254, "rerank": 0.5}],
        [{"id": "a.pdf#page=1", "maxsim": -127, "rerank": 1}],
    ]
    asked = {(body["messages"][0]["content"][0]["text"], page_number(body)) for body in service.bodies[2:]}
    assert asked == {("right", 3), ("right", 2), ("not right", 1), ("not right", 2)}
    assert [turn["role"] for turn in service.bodies[-1]["messages"]] == ["query", "document"]


def test_reranking_needs_each_image_and_one_score(service, tmp_path, capsys):
    assert service.search("whole", "--text", "right", "--rerank", service.url, "--image-root", tmp_path) == 2
    assert "'a.pdf#page=3' has none" in capsys.readouterr().err
    service.labels = 3
    assert service.search("whole", "--text", "right", "--rerank", service.url) == 2
    assert "classifier with 3 labels" in capsys.readouterr().err


@pytest.mark.parametrize(("column", "requests", "marked"), [("whole", 1, 1), ("small", 4, 1), ("some", 1, 0)])
def test_a_sheet_shows_each_page_with_the_patch_that_matched(service, tmp_path, column, requests, marked):
    assert service.search(column, "--text", "right", "--sheet", tmp_path / "sheet.png") == 0
    assert len(service.bodies) == requests
    sheet, tints = np.asarray(Image.open(tmp_path / "sheet.png")).astype(int), []
    for rank, number in enumerate((3, 2, 1), 1):
        quarters = sheet[12 + 80 : 332 : 160, 12 + 332 * rank + 80 :: 160][:, :2].reshape(4, 3)
        assert abs(quarters[[0, 2, 3]] - GREYS[number]).max() <= 2
        tints.append(quarters[1, 0] - quarters[1, 2])
    assert tints[0] > tints[1] > tints[2] > 0 if marked else tints == [0, 0, 0]


@pytest.mark.parametrize(
    ("fit", "box"), [("stretch", (0, 0, 96, 48)), ("crop", (48, 0, 96, 48)), ("pad", (0, 0, 96, 48))]
)
def test_a_patch_lies_where_the_processor_took_it(tmp_path, fit, box):
    Image.new("RGB", (200, 100), "blue").save(tmp_path / "wide.png")
    grid = np.full((4 if fit == "pad" else 2, 2), np.nan)
    grid[int(fit == "pad"), 0] = 1  # With padding, the first row of four lies above the picture.
    result = QueryResult(Query("x"), [Hit("a", 1)], {"a": PatchMatches(grid, fit)})
    draw_sheet(tmp_path / "sheet.png", [result], {"a": Picture(tmp_path / "wide.png")})
    assert Image.open(tmp_path / "sheet.png").crop((216, 60, 408, 156)).getchannel("R").getbbox() == box


@pytest.mark.parametrize(("tile", "expected"), [("first", [[np.nan, 2]]), ("last", [[4, np.nan]])])
def test_only_the_tile_of_the_whole_first_image_is_matched(tile, expected):
    patches = [[-1, -1, -1, -1], [0, 0, 0, 0], [0, 0, 0, 1], [0, 1, 0, 0], [0, 1, 0, 1], [1, 2, 0, 0]]
    features = {"x": torch.tensor([[9.0], [1], [2], [4], [3], [9]])}
    record = Record("", {}, features, {}, {"x": torch.tensor(patches)}, [], [], "")
    found = match_patches(np.ones((1, 1)), record, "x", ImageView(tile, "stretch"))
    np.testing.assert_array_equal(found.similarity, expected)


def test_a_page_is_found_whatever_its_id(folder, tmp_path):
    pages = {
        "report#page=2": ("a.pdf", 2),
        "own id": ("a.pdf", 3),
        "a.pdf#page=1": (None, None),
        "x": ("b.pdf", 1),
    }
    records = [make_record(key, page_rows(1), {"file": file, "page": n}) for key, (file, n) in pages.items()]
    store = vlmtap.open(write(tmp_path, Manifest({}, tuple(COLUMNS.values()), META), [records]))
    found = row_pictures(store, list(pages), folder)
    assert found == {key: Picture(folder / "a.pdf", n) for key, n in zip(pages, (2, 3, 1), strict=False)}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_query_file_is_read_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "q.TXT").write_bytes("é\r\n \r\n b\u2028c \r\n".encode(encoding))
    assert read_queries(tmp_path / "q.TXT") == [Query("é"), Query("b\u2028c")]
    (tmp_path / "q.jsonl").write_bytes('{"id": 7, "image": "a.png", "answer": ""}\r\n'.encode(encoding))
    assert read_queries(tmp_path / "q.jsonl") == [Query(None, tmp_path / "a.png", answer="", id="7")]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("q.csv", b"a", ".txt or a .jsonl"),
        ("q.txt", b"\n", "holds no query"),
        ("q.txt", b"caf\xe9", "not UTF-8"),
        ("q.jsonl", b'\n{"query": "a"}', r"line 2 .*\(query: Extra"),
        ("q.jsonl", b"a cat", "Invalid JSON"),
        ("q.jsonl", b'{"id": "a"}', "neither a text nor an image"),
    ],
)
def test_a_wrong_query_file_is_refused(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(vlmtap.UsageError, match=cause):
        read_queries(tmp_path / name)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--image a.pdf", "has 3 pages"),
        ("--image a.pdf#page=4", "no page 4"),
        ("--queries gone.txt", "cannot read gone.txt"),
        ("--queries q.txt --text a", "drop --text"),
        ("--text a --text b --image 1 --image 2 --image 3", "do not pair up"),
        ("--text a --candidates 20", "add --rerank"),
        ("--text a --rerank x --candidates 2", "at least --top"),
        pytest.param("--sheet s.png" + " --text a" * 200, "a sheet cannot show", id="sheet"),
    ],
)
def test_a_mistake_is_refused_before_any_request(service, capsys, words, cause):
    assert service.search("whole", *words.split()) == 2
    assert cause in capsys.readouterr().err and not service.bodies
