import json
import shutil
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image

import vlmtap
from tests.store.stores import write, write_features
from vlmtap.cli import main
from vlmtap.store import Manifest
from vlmtap.store.read.store import scan_column
from vlmtap.taps.edits import tensor_digest
from vlmtap.tools.search.identity import difference, engine_settings, head_difference
from vlmtap.tools.search.neighbours import nearest
from vlmtap.tools.search.query import query_request
from vlmtap.types import wire
from vlmtap.types.record import Record
from vlmtap.types.settings import EngineSettings

IDENTITY = {"model": "a/b", "revision": "c0", "dtype": "float32", "processor_args": {"split": False}}
SETTINGS = IDENTITY | {"prompt": "Name <image> it", "system": "Be brief", "seed": 5}
TAPS = {"last": "final:last", "mean": "layer.1:image:mean"}
VECTORS = {"red.png": [2.0, 0], "../outside.png": [3.0, 4], "a\x1b": [-1.0, 0], "zero": [0.0, 0]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    features = {name: dict.fromkeys(TAPS, torch.tensor(vector)) for name, vector in VECTORS.items()}
    write_features(folder / "store", features, TAPS, SETTINGS)
    (folder / "images").mkdir()
    Image.new("RGB", (900, 2), "blue").save(folder / "query.png")
    for name, color in (("images/red.png", "red"), ("outside.png", "lime")):
        Image.new("RGB", (8, 8), color).save(folder / name)
    return folder


@pytest.fixture
def service(folder, monkeypatch):
    """Answers every query with the vector [1, 0]."""
    monkeypatch.chdir(folder)
    state = SimpleNamespace(description={"identity": IDENTITY}, bodies=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(wire.JSON, json.dumps(state.description).encode())

        def do_POST(self):
            state.bodies.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            features = dict.fromkeys(TAPS, torch.tensor([1.0, 0]))
            record = Record("query", vlmtap.open("store").columns, features, {}, {}, [1], [], "")
            self.answer(wire.SAFETENSORS, wire.record_to_safetensors(record))

        def answer(self, kind, body):
            self.send_response_only(200)
            self.send_header("content-type", kind)
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        state.search = lambda *words: main(["search", "store", "--url", url, *words])
        yield state
        server.shutdown()


def test_neighbours_equal_a_brute_force_search(mixed):
    store, query = vlmtap.open(mixed), torch.tensor([1.0, -2, 3, 0.5])
    ids, values = store.matrix()
    cosines, order = torch.cosine_similarity(values, query[None]).sort(descending=True)
    for count in (3, 99):
        hits, _ = nearest(scan_column(store, "pooled"), np.stack([query, -query]), count)
        assert [hit.id for hit in hits] == [ids[row] for row in order[:count]]
        assert [hit.score for hit in hits] == pytest.approx(cosines[:count].tolist(), abs=1e-6)


def test_ties_go_by_id_and_odd_rows_never_match(tmp_path):
    vectors = {"c": 1e30, "nan": torch.nan, "b": 1e30, "inf": torch.inf, "a": 1e30}
    store = write_features(tmp_path, {name: {"x": torch.full([2], x)} for name, x in vectors.items()})
    scan = scan_column(vlmtap.open(store), "x")
    assert nearest(scan, np.ones((1, 2)), 9) == [[(name, pytest.approx(1), None) for name in "abc"]]
    with pytest.raises(vlmtap.UsageError, match="zero"):
        nearest(scan, np.zeros((1, 2)), 1)


def test_an_image_goes_with_the_stores_settings(service, tmp_path, capsys):
    sheet = ["--sheet", str(tmp_path / "sheet.png"), "--image-root", "images"]
    assert service.search("--image", "query.png", "--column", "mean", *sheet) == 0
    output = capsys.readouterr()
    assert [line.split()[1:] for line in output.out.splitlines()[1:]] == [
        ["1.0000", "red.png"],
        ["0.6000", "../outside.png"],
        ["-1.0000", r'"a\u001b"'],
    ]
    assert "2 of 3 ids are not images" in output.err
    colors = {color for _, color in Image.open(tmp_path / "sheet.png").getcolors(1 << 16)}
    assert (255, 0, 0) in colors and (0, 255, 0) not in colors

    [body] = service.bodies
    assert (body["taps"], body["seed"], len(body["images"])) == (["mean=layer.1:image:mean"], 5, 1)
    parts = [[part.get("text") for part in turn["content"]] for turn in body["messages"]]
    assert parts == [["Be brief"], ["Name ", None, " it"]]


def test_a_sheet_finds_images_through_the_stored_path(service, folder, tmp_path, monkeypatch, capsys):
    paths = {"1": "red.png", "2": str(folder / "query.png"), "3": "gone.png"}
    meta_type = pa.struct({"mask": pa.string(), "image_path": pa.string()})
    manifest = Manifest(SETTINGS, tuple(vlmtap.open("store").columns.values()), meta_type)
    features = dict.fromkeys(TAPS, torch.ones(2))
    rows = [
        Record(name, {}, features, {}, {}, [1], [], "", {"mask": "../outside.png", "image_path": path})
        for name, path in paths.items()
    ]
    write(tmp_path / "store", manifest, [rows])
    monkeypatch.chdir(tmp_path)
    sheet = ["--sheet", "sheet.png", "--image-root", str(folder / "images")]
    assert service.search("--text", "cat", "--column", "last", *sheet) == 0
    assert "1 of 3 ids" in capsys.readouterr().err
    colors = {color for _, color in Image.open("sheet.png").getcolors(1 << 16)}
    assert {(255, 0, 0), (0, 0, 255)} <= colors and (0, 255, 0) not in colors


@pytest.mark.parametrize("own", ["prompt_column", "messages_column", "prompt_template"])
def test_an_image_needs_a_text_where_rows_had_their_own_prompts(folder, own):
    settings, image = SETTINGS | {"corpus": {own: "question"}}, folder / "query.png"
    column = vlmtap.open(folder / "store").columns["last"]
    with pytest.raises(vlmtap.UsageError, match="--text"):
        query_request(settings, column, image, None)
    assert query_request(settings, column, image, "Why?", answer="").prompt[-1].content[-1] == "Why?"
    assert query_request(settings, replace(column, tap="vision.1:all:mean", per_token=False), image, None)


def test_a_text_replaces_the_prompt(service, tmp_path, capsys):
    sheet = ["--sheet", str(tmp_path / "sheet.jpg"), "--image-root", "images"]
    assert service.search("--text", "<b>{é}", "--column", "last", "--top", "1", *sheet) == 0
    assert capsys.readouterr().out.split() == ["rank", "cosine", "id", "1", "1.0000", "red.png"]
    assert service.bodies[0]["messages"][1]["content"] == [{"type": "text", "text": "<b>{é}"}]
    assert not service.bodies[0]["images"] and (tmp_path / "sheet.jpg").exists()


@pytest.mark.parametrize(
    ("description", "cause"),
    [
        ({"identity": IDENTITY | {"processor_args": {}}}, "processor_args {}, not the store's"),
        ({"identity": IDENTITY | {"projector": "d1"}}, "projector"),
        ({"model": "a/b"}, "does not say"),
    ],
)
def test_another_models_service_is_refused(service, capsys, description, cause):
    service.description = description
    assert service.search("--text", "cat", "--column", "last") == 2
    assert cause in capsys.readouterr().err and not service.bodies


def test_a_service_with_other_files_is_refused(service, folder, tmp_path, monkeypatch, capsys):
    manifest = shutil.copytree(folder / "store", tmp_path / "store") / "_vlmtap.json"
    files = {"model_files": {"model": {"tokenizer.json": "1"}}}
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | files))
    monkeypatch.chdir(tmp_path)
    service.description |= {"model_files": {"model": {"tokenizer.json": "2"}}}
    assert service.search("--text", "cat", "--column", "last") == 2
    assert "tokenizer.json has changed" in capsys.readouterr().err


def test_a_service_makes_the_stores_edits_and_not_its_own(service, tmp_path, monkeypatch):
    assert service.search("--text", "cat", "--column", "last") == 0
    assert service.bodies.pop()["edits"] == []

    monkeypatch.chdir(tmp_path)
    np.save("T.npy", values := np.array([[3, 4]], np.float32))
    made = {"edits": ["embed:all+set[T]"], "tensors": {"T": tensor_digest(values)}}
    write_features("store", {"a": dict.fromkeys(TAPS, torch.ones(2))}, TAPS, SETTINGS | made)
    assert service.search("--text", "cat", "--column", "last", "--tensor", "T=T.npy") == 0
    [body] = service.bodies
    assert (body["edits"], body["tensors"]) == (
        made["edits"],
        {"T": wire.encode_tensor(torch.tensor(values))},
    )


@pytest.mark.parametrize(("heads", "status"), [({}, 2), ({"h": "2"}, 2), ({"h": "1"}, 0)])
def test_a_service_must_have_the_columns_head(service, tmp_path, monkeypatch, heads, status):
    monkeypatch.chdir(tmp_path)
    taps, made = TAPS | {"last": "final:last+head[h]"}, {"heads": {"h": "1"}}
    write_features("store", {"a": dict.fromkeys(TAPS, torch.ones(2))}, taps, SETTINGS | made)
    service.description |= {"head_digests": heads}
    assert (service.search("--text", "cat", "--column", "last"), len(service.bodies)) == (status, not status)


def test_the_head_of_an_edit_must_be_the_stores():
    made = {"edits": ["layer.1+clamp[sae,4,8]"], "heads": {"sae": "1"}, "clamped_heads": {"sae": "1a"}}
    assert head_difference(made, "final:last", {"sae": "1"}, {"sae": "1a"}) is None
    assert "another head 'sae'" in head_difference(made, "final:last", {"sae": "1"}, {"sae": "1b"})
    assert "no head 'sae'" in head_difference(made, "final:last", {"sae": "1"}, {})


def test_a_store_cannot_name_code_to_import():
    stored = SETTINGS | {"engine_args": {"logits_processors": ["a:B"], "generation_config": "vllm"}}
    assert engine_settings(stored, {}).engine_args == {"generation_config": "vllm"}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--column last", "--image FILE or --text"),
        ("--text cat", "name one of last, mean"),
        ("--text cat --column mean", "which a text lacks"),
        ("--text cat --top 0", "--top"),
        ("--text cat --tensor-parallel 2", "drop --url"),
        ("--text cat --sheet out.png", "--image-root"),
        ("--text cat --sheet out.txt --image-root images", ".png"),
        ("--image missing.png --column last", "cannot read missing.png"),
        ("--image store/_vlmtap.json --column last", "not an image"),
    ],
)
def test_a_mistake_gets_one_line(service, capsys, words, cause):
    assert service.search(*words.split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line


def test_an_engine_takes_only_the_models_settings_from_the_store():
    stored = SETTINGS | {"trust_remote_code": True, "engine_args": {"quantization": "fp8", "other": 1}}
    assert engine_settings(
        stored, {"tensor_parallel": 2, "engine_args": {"max_num_seqs": 1}}
    ) == EngineSettings(**IDENTITY, tensor_parallel=2, engine_args={"quantization": "fp8", "max_num_seqs": 1})
    assert engine_settings(SETTINGS | {"model": "/models/a"}, {}).revision is None
    with pytest.raises(vlmtap.UsageError, match="--projector"):
        engine_settings(SETTINGS | {"projector": "d1"}, {})
    assert difference(SETTINGS, IDENTITY) is None
    assert "vision_tower" in difference(SETTINGS | {"vision_tower": "d2"}, IDENTITY)
