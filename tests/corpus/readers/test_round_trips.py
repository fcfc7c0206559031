"""Random tables, written with `csv`, `json` and `tarfile`, come back the same however they are read."""

import csv
import io
import json
import random
import tarfile

import pyarrow as pa
import pytest

from tests.corpus.corpora import png, rows_of, write
from vlmtap.corpus import CorpusSettings, find_corpus
from vlmtap.corpus.detect import find
from vlmtap.corpus.readers import delimited, json_rows, spans, text
from vlmtap.corpus.skipped import Skipped
from vlmtap.errors import UsageError
from vlmtap.io.fetch import fetch

PLAIN = ["cat", "é", "猫", "😀", "007", "NA", "null", "2024-01-02", "#", "\\", "'", "a b"]
AWKWARD = [*PLAIN, ",", ";", "\t", "|", '"', '""', " ", "\xa0", "\n", "```", "\u2028"]
VALUES = [None, True, 7, 2**53 + 1, 2**70, 1.0, 0.5, "2024-01-02", "", [], ["a"], [1, 2.5], {"b": 1, "a": 2}]

seeds = pytest.mark.parametrize("seed", range(30))


@pytest.fixture
def rng(seed, monkeypatch):
    """Also makes chunks and spans so short that a small table has many."""
    rng = random.Random(seed)
    monkeypatch.setattr(text, "CHUNK_CHARACTERS", rng.choice([16, 100, 10_000]))
    monkeypatch.setattr(spans, "SPAN_BYTES", rng.choice([40, 200]))
    monkeypatch.setattr(spans, "_WINDOW_BYTES", rng.choice([0, 1000]))
    return rng


def phrase(rng):
    return "".join(rng.choices(rng.choice([PLAIN, PLAIN, AWKWARD]), k=rng.randint(0, 4)))


def records(rng):
    return [
        {"id": f"r{n}", "prompt": f"Q{phrase(rng)}?", "note": phrase(rng)} for n in range(rng.randint(1, 30))
    ]


def as_records(table):
    return [
        {"id": row["id"], "prompt": row["prompt"], "note": row["meta"]["note"]} for row in table.to_pylist()
    ]


def read_in_spans(path, **settings):
    corpus = find_corpus(path, CorpusSettings(**settings))
    parts, skipped = corpus.parts[0].split(corpus.layout.settings, map), Skipped()
    tables = [table for part in parts for table in part.tables(corpus.layout, False, skipped)]
    return pa.concat_tables(tables), len(parts)


def assert_one_result(path, monkeypatch, **settings):
    """Reading in spans, with pyarrow and without it must all give the same rows, with the same numbers."""
    whole = rows_of(path, **settings)
    assert read_in_spans(path, **settings)[0] == whole
    with monkeypatch.context() as patch:
        patch.setattr(delimited, "_parse_regular", lambda *_: None)
        patch.setattr(json_rows, "_parse_flat", lambda *_: None)
        assert rows_of(path, **settings) == whole


@seeds
def test_csv(tmp_path, monkeypatch, rng):
    rows, file, quote_all = records(rng), io.StringIO(), rng.random() < 0.5
    if not quote_all:  # Spaces around a cell are kept only inside quotes.
        rows = [row | {"note": row["note"].strip()} for row in rows]
    writer = csv.DictWriter(
        file,
        list(rows[0]),
        delimiter=rng.choice(",;\t|"),
        lineterminator=rng.choice(["\n", "\r\n"]),
        quoting=csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL,
    )
    writer.writeheader()
    writer.writerows(rows)
    path = write(tmp_path, {"m.csv": file.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))})
    assert as_records(rows_of(path)) == [row | {"note": row["note"] or None} for row in rows]
    assert_one_result(path, monkeypatch, number_rows=True)


@seeds
def test_a_malformed_csv_reads_the_same_in_every_way(tmp_path, monkeypatch, rng):
    lines = [rng.choice([f"{n},Q{phrase(rng)},{phrase(rng)}"] * 3 + [phrase(rng)]) for n in range(40)]
    path = write(tmp_path, {"m.csv": "\n".join(["Title", "n,prompt,note", "0,Q,x", *lines])})
    assert_one_result(path, monkeypatch, number_rows=True)


@seeds
def test_json(tmp_path, monkeypatch, rng):
    rows, escaped = records(rng), rng.random() < 0.5
    lines = "\n".join(json.dumps(row, ensure_ascii=escaped) for row in rows)
    array = json.dumps(rows, ensure_ascii=escaped, indent=rng.choice([None, 1]))
    assert as_records(rows_of(write(tmp_path, {"m.json": array}))) == rows
    path = write(tmp_path, {"m.jsonl": lines})
    assert as_records(rows_of(path)) == rows
    assert_one_result(path, monkeypatch, number_rows=True)


@seeds
def test_json_values_of_any_type_read_the_same_in_every_way(tmp_path, monkeypatch, rng):
    values = rng.sample(VALUES, 2)
    rows = [{"prompt": rng.choice([f"Q{n}", n + 1, n + 0.5]), "x": rng.choice(values)} for n in range(30)]
    lines = [rng.choice([json.dumps(row)] * 9 + ["", "null", "{"]) for row in rows]
    path = write(tmp_path, {"m.jsonl": "\n".join([json.dumps(rows[0]), *lines])})
    assert_one_result(path, monkeypatch)


@seeds
def test_tar(tmp_path, rng):
    rows = [row | {"id": f"{rng.choice(['', 'é/', 'long' * 25 + '/'])}{row['id']}"} for row in records(rng)]
    members = []
    for n, row in enumerate(rows):
        own = json.dumps({"prompt": row["prompt"], "note": row["note"]}).encode()
        members += [(f"{row['id']}.png", png(n) + bytes(rng.randrange(2000))), (f"{row['id']}.json", own)]
    rng.shuffle(members)
    path, cut = tmp_path / "0.tar", rng.randrange(len(members))
    mode, form = rng.choice(["w", "w:gz"]), rng.choice([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
    with path.open("wb") as file:
        for some in (members[:cut], members[cut:]):  # as `cat` joins two archives
            with tarfile.open(fileobj=file, mode=mode, format=form) as tar:
                for name, data in some:
                    info = tarfile.TarInfo(name)
                    info.size = len(data)
                    tar.addfile(info, io.BytesIO(data))
    table = rows_of(path)
    assert {row["id"]: row for row in as_records(table)} == {row["id"]: row for row in rows}
    for row in table.to_pylist():
        blob = {name: value for name, value in row["images"][0].items() if value is not None}
        assert fetch(blob) == dict(members)[f"{row['id']}.png"]


def long_manifest(folder, name):
    lines = [f'"Line one\nof row {n}",x' if name == "m.csv" else f'{{"prompt": "{n}"}}' for n in range(200)]
    return write(folder, {name: "\n".join(["prompt,note"] * (name == "m.csv") + lines)})


@pytest.mark.parametrize("name", ["m.csv", "m.jsonl"])
def test_a_large_manifest_is_split(tmp_path, monkeypatch, name):
    monkeypatch.setattr(spans, "SPAN_BYTES", 400)
    table, parts = read_in_spans(long_manifest(tmp_path, name), number_rows=True)
    assert parts >= 8
    assert table["id"][-1].as_py() == ("m.csv:400" if name == "m.csv" else "m.jsonl:200")


def test_a_byte_that_is_not_utf8_past_the_sample_is_refused_with_its_line(tmp_path, monkeypatch):
    monkeypatch.setattr(spans, "SPAN_BYTES", 400)
    monkeypatch.setattr(text, "CHUNK_CHARACTERS", 100)
    monkeypatch.setattr(find, "SAMPLE_ENTRIES", 5)
    path = long_manifest(tmp_path, "m.jsonl")
    path.write_bytes(path.read_bytes().replace(b'"150"', b'"caf\xe9"'))
    with pytest.raises(UsageError, match="line 151 of"):
        read_in_spans(path)
