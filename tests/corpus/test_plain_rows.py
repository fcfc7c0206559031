"""Converting a column at a time gives the same rows as converting one row at a time."""

import hashlib
import json

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vlmtap.corpus.columns.roles import Columns
from vlmtap.corpus.readers.arrow import convert_text
from vlmtap.corpus.rows.layout import CorpusLayout, Origin
from vlmtap.corpus.schema import Entry
from vlmtap.corpus.settings import CorpusSettings
from vlmtap.corpus.templates import Template


def spelled(*pieces):
    return st.none() | st.lists(st.sampled_from(pieces), max_size=4).map("".join)


ODD = ("", " ", "\n", "\x1c", "\u3000", "é", "?X-Amz-Signature=1", "http://h/", "http://u:p@h/")
PATHS = st.sampled_from(["a.png", "/d/a b.png", "http://h/a"]) | spelled(
    *ODD, "a", "a.png", ".png", "/", "./", "../", "\\", ":", "file://", "s3://b/", "data:", "['a']"
)
TEXTS = st.just("Why?") | spelled(
    *ODD,
    "Why?",
    "<",
    "<image>",
    "<image 2>",
    "<video>",
    "<img>b.png</img>",
    "<ref-object>",
    '"',
    "\\",
    "\x7f",
    "\U0001f600",
)
ROWS = st.fixed_dictionaries(
    {
        "id": TEXTS,
        "image": PATHS,
        "q": TEXTS,
        "a": TEXTS,
        "label": TEXTS,
        "audio": st.sampled_from([None] * 5 + ["x"]),
    }
)
META = pa.struct({"label": pa.string(), "audio": pa.string()})


@pytest.mark.parametrize(
    "columns",
    [
        Columns(images=("image",), by_path=True),
        Columns(images=("image",)),
        Columns(id="id", images=("image",), prompt="q", answer="a", by_path=True, needs_text=True),
        Columns(images=("image",), prompt="q", by_path=True),
        Columns(images=("image",), prompt="q", answer="a", by_path=True),
        Columns(prompt="q"),
        Columns(id="id", image_template=Template.parse("{id}.png"), prompt="q", by_path=True),
        Columns(id="id", images=("image",), prompt="q", system="id", by_path=True),
    ],
)
@given(rows=st.lists(ROWS, min_size=1, max_size=12), folder=st.sampled_from(["/data", "s3://bucket/x"]))
@settings(max_examples=40)
def test_both_ways_give_the_same_rows(columns, rows, folder):
    rows = [{name: row[name] for name in (*columns.read, *META.names)} for row in rows]
    table = pa.Table.from_pylist(rows, pa.schema(dict.fromkeys(rows[0], pa.string())))
    layout, origin = CorpusLayout(columns, META, CorpusSettings()), Origin("m.csv", f"{folder}/m.csv")
    numbers = range(2, 2 * len(rows) + 2, 2)
    expected = layout.rows(list(map(Entry, numbers, rows)), origin)
    assert convert_text(table, numbers, layout, origin, ids_only=False) == expected
    assert convert_text(table, numbers, layout, origin, ids_only=True) == expected.select(["id"])


def test_plain_rows_are_not_converted_one_by_one(monkeypatch):
    monkeypatch.delattr(CorpusLayout, "rows")
    table = pa.table(
        {"id": [7, 8], "image": ["d/é 1.png", "https://h/b?s=1"], "q": ["<image>\nWhy?", "How?"]}
    )
    layout = CorpusLayout(Columns(id="id", images=("image",), prompt="q"), None, CorpusSettings())
    rows = convert_text(table, range(2), layout, Origin("m", "/data/m"), ids_only=False).to_pylist()
    assert [(row["id"], row["images"][0]["location"].decode(), row["prompt"]) for row in rows] == [
        ("7", "/data/d/é 1.png", "<image>\nWhy?"),
        ("8", "https://h/b?s=1", "How?"),
    ]


@pytest.mark.parametrize("answer", ["Yes", 'é "\\', "\x7f", "http://u:p@h/a", "", None, 3])
def test_ids_of_whole_columns_are_those_of_the_first_release(answer):
    written = json.dumps(["Why?", answer]).replace("u:p@", "")
    expected = f"a.png#{hashlib.blake2b(written.encode(), digest_size=10).hexdigest()}"
    table = pa.table(
        {"image": ["a.png"], "q": ["Why?"], "a": pa.array([answer], None if answer else "string")}
    )
    layout = CorpusLayout(
        Columns(images=("image",), prompt="q", answer="a", by_path=True), None, CorpusSettings()
    )
    assert convert_text(table, [1], layout, Origin("m", "/m"), ids_only=True)["id"].to_pylist() == [expected]


def test_a_signed_url_inside_another_is_cleaned_in_a_whole_column():
    url = "https://proxy/fit/https%3A%2F%2Fh%2Fa.png%3FX-Amz-Signature%3DSECRET"
    layout = CorpusLayout(Columns(images=("image",), by_path=True), None, CorpusSettings())
    ids = convert_text(pa.table({"image": [url]}), [1], layout, Origin("m", "/m"), ids_only=True)["id"]
    assert ids[0].as_py().startswith("https://proxy/fit/") and "SECRET" not in ids[0].as_py()


def test_values_that_do_not_fit_their_type_are_kept():
    meta_type = pa.struct({"n": pa.int64(), "_extra": pa.string()})
    layout = CorpusLayout(Columns(prompt="q"), meta_type, CorpusSettings())
    table = pa.table({"q": ["Why?"], "n": ["many"], "new": [True]})
    (meta,) = convert_text(table, [1], layout, Origin("m", "/m"), ids_only=False)["meta"].to_pylist()
    assert meta == {"n": None, "_extra": '{"n": "many", "new": true}'}
