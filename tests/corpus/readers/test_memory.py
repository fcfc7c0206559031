"""Rows that the caller holds."""

import datetime
import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image

from tests.corpus.corpora import SLOT, load, png, shades, user, write
from vlmtap.corpus import CorpusSettings, find_corpus
from vlmtap.corpus.readers import memory
from vlmtap.errors import UsageError
from vlmtap.types.settings import DEFAULT_PROMPT


def read(source, **settings):
    corpus = find_corpus(source, CorpusSettings(**settings))
    table = pa.concat_tables(corpus.convert(corpus.layout))
    assert corpus.meta_type == (table["meta"].type if "meta" in table.column_names else None)
    return load(table)


def test_a_list_holds_images_in_any_form_and_keeps_its_labels(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_ROWS_AT_ONCE", 2)
    day = datetime.date(2024, 5, 1)
    rows = [
        {"id": np.int64(0), "image": write(tmp_path, {"a.png": png(1)}), "day": day, "mixed": 1},
        {"id": 1, "image": Image.open(io.BytesIO(png(2))), "box": np.array([1, 2]), "mixed": "one"},
        {"id": 2, "image": np.full((3, 4, 3), 3, np.uint8), "deep": {"a": np.float32(0.5)}},
        {"id": 3, "image": (png(4), png(5))},
        {"id": 4, "image": object()},
    ]
    requests, failures = read(rows)
    assert (shades(requests), list(failures)) == ({"0": [1], "1": [2], "2": [3], "3": [4, 5]}, ["4"])
    assert requests["3"].prompt == (user(SLOT, SLOT, DEFAULT_PROMPT),)
    metas = [{name: value for name, value in one.meta.items() if value} for one in requests.values()]
    assert metas == [{"day": day, "mixed": "1"}, {"box": [1, 2], "mixed": "one"}, {"deep": '{"a": 0.5}'}, {}]


def test_a_list_of_paths_starts_from_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"a.png": png(1)}).parent)
    assert shades(read(["a.png"])[0]) == {"a.png": [1]}
    assert shades(read(["a.png"] * 2, number_rows=True)[0]) == {"row:1": [1], "row:2": [1]}


def test_a_dataframes_gaps_are_empty_and_its_named_index_is_a_column():
    columns = {"image": [png(1), png(2)], "prompt": ["Why?", None], "n": pd.array([None, 7], "Int64")}
    requests, failures = read(pd.DataFrame(columns, index=pd.Index(["a", "b"], name="id")))
    assert "nothing in 'prompt'" in failures["b"].cause
    assert {name: (one.prompt, one.meta) for name, one in requests.items()} == {
        "a": ((user(SLOT, "Why?"),), {"n": None}),
    }


def test_an_arrow_table():
    assert shades(read(pa.table({"id": [5], "picture": [png(1)]}))[0]) == {"5": [1]}


@pytest.mark.parametrize(("source", "cause"), [([], "no rows"), (pd.DataFrame(), "no rows"), (7, "not int")])
def test_what_is_no_corpus_is_refused(source, cause):
    with pytest.raises(UsageError, match=cause):
        read(source)
