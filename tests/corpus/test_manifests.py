import base64
import csv
import gzip
import io
import json

import pyarrow as pa
import pytest

from tests.corpus.corpora import SLOT, load, png, read, rows_of, shades, user, write
from tests.jobs.mock_engine import INFO
from vlmtap.corpus.detect import find
from vlmtap.corpus.readers import parts
from vlmtap.errors import UsageError
from vlmtap.jobs.job import Job
from vlmtap.types.request import Message
from vlmtap.types.settings import PromptSettings

CSV = 'id,image,prompt,label\n000123,img/a.png,"What, exactly?",cat\n000124,img/é.png,Décris,dog\n'
ROWS = list(csv.DictReader(io.StringIO(CSV)))
SEMICOLONS = "id;image;prompt;label\n000123;img/a.png;What, exactly?;cat\n000124;img/é.png;Décris;dog\n"
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SPELLINGS = {
    "clean.csv": CSV,
    "bom.csv": CSV.encode("utf-8-sig"),
    "windows.csv": CSV.replace("\n", "\r\n").encode(),
    "utf-32.csv": CSV.encode("utf-32"),
    "big-endian.csv": f"\ufeff{CSV}".encode("utf-16-be"),
    "dos.csv": CSV + "\x1a",
    "old-mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": "sep=;\n" + SEMICOLONS,
    "case.csv": CSV.replace("id,image,prompt,label", "ID, Image ,PROMPT,Label"),
    "blank-rows.csv": "\n" + CSV.replace("\n", "\n,,,\n\n"),
    "title.csv": "Images, by label,,\nExported in May\n\n" + CSV,
    "spare-columns.csv": CSV.replace("\n", ",,\n"),
    "joined.csv": CSV.replace("000124", "id,image,prompt,label\n000124"),
    "zipped.csv.gz": gzip.compress(CSV.encode()),
    "tabs.tsv": SEMICOLONS.replace(";", "\t"),
    "excel-unicode.txt": SEMICOLONS.replace(";", "\t").encode("utf-16"),
    "clean.jsonl": JSONL,
    "windows.jsonl": JSONL.replace("\n", "\r\n\r\n").encode("utf-16"),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "array.jsonl": json.dumps(ROWS),
    "pasted.json": f"```json\n{json.dumps(ROWS)}\n```",
    "pasted.csv": f"```csv\n{CSV}```\n",
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS, indent=2).encode("utf-8-sig"),
    "trailing-comma.json": json.dumps(ROWS)[:-1] + ",]",
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
}


@pytest.fixture
def manifest(tmp_path):
    write(tmp_path, {"img/a.png": png(1), "img/é.png": png(2)})

    def save(name, content):
        if isinstance(content, list):
            content = "\n".join(map(json.dumps, content)) if name.endswith("l") else json.dumps(content)
        return write(tmp_path, {name: content})

    return save


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_clean_rows(manifest, name):
    requests, failures = read(manifest(name, SPELLINGS[name]))
    assert (shades(requests), failures) == ({"000123": [1], "000124": [2]}, {})
    assert [(request.prompt, request.meta) for request in requests.values()] == [
        ((user(SLOT, "What, exactly?"),), {"image": "img/a.png", "label": "cat"}),
        ((user(SLOT, "Décris"),), {"image": "img/é.png", "label": "dog"}),
    ]


@pytest.mark.parametrize(
    "content", ["img/a.png\nimg\\é.png\n", "path\nimg/a.png\nimg/é.png", "img/a.png 0\nimg/é.png 1"]
)
def test_a_plain_list_loses_no_line_to_a_header(manifest, content):
    assert shades(read(manifest("list.txt", content))[0]) == {"img/a.png": [1], "img/é.png": [2]}


def test_another_encoding_is_named(manifest):
    path = manifest("m.csv", "image,prompt\nimg/a.png,Что это?\n".encode("cp1251"))
    assert rows_of(path, encoding="cp1251")["prompt"].to_pylist() == ["Что это?"]


def test_a_bad_csv_line_fails_alone(manifest):
    content = 'id,image,prompt\n1,img/a.png,"open\n2,img/a.png,a, b\n,img/a.png,c\n4,img/a.png,"two\nlines"\n'
    requests, failures = read(manifest("m.csv", content))
    assert {name: request.prompt for name, request in requests.items()} == {"4": (user(SLOT, "two\nlines"),)}
    assert "never closed" in failures["m.csv:2"].cause
    assert "4 cells for 3 columns" in failures["2"].cause
    assert "id column" in failures["m.csv:4"].cause


def test_quotes_in_an_unquoted_tsv_are_text(manifest):
    path = manifest("m.tsv", 'image\tprompt\nimg/a.png\t"Cat" or dog?\nimg/a.png\t"open\nimg/a.png\tlast\n')
    assert rows_of(path)["prompt"].to_pylist() == ['"Cat" or dog?', '"open', "last"]


def test_a_bad_json_line_fails_alone(manifest):
    requests, failures = read(manifest("m.jsonl", '{"id": \n7\n{"id": 1, "image": 5}\n' + JSONL))
    assert list(requests) == ["000123", "000124"]
    assert {name: failure.stage for name, failure in failures.items()} == dict.fromkeys(
        ["m.jsonl:1", "m.jsonl:2", "1"], "read"
    )


@pytest.mark.parametrize(("cut", "line"), [(-1, 14), (-10, 12)])
def test_a_json_file_that_is_cut_short_is_refused(manifest, cut, line):
    with pytest.raises(UsageError, match=f"not valid JSON at line {line}"):
        rows_of(manifest("m.json", json.dumps(ROWS, indent=1)[:cut]))


def test_an_array_may_hold_what_strict_json_forbids(manifest):
    path = manifest("m.json", '[{"id": 1, "prompt": "two\nlines", "score": Infinity, "answer": NaN}]')
    (row,) = rows_of(path).to_pylist()
    assert (row["prompt"], row["answer"], row["meta"]["score"]) == ("two\nlines", None, float("inf"))


def turns(*texts):
    return [{"from": ("human", "gpt")[index % 2], "value": text} for index, text in enumerate(texts)]


def test_llava_conversations(manifest):
    rows = [
        {"id": "text", "conversations": turns("Hi", "Hello")},
        {
            "id": "before",
            "image": "img/a.png",
            "conversations": turns("<image>\nWhat?", "A cat", "Sure?", "Yes"),
        },
        {"id": 3, "image": "img/a.png", "conversations": turns("What?\n<image>")},
        {"id": "unmarked", "image": "img/a.png", "conversations": turns("What?")},
        {"id": "two", "image": ["img/é.png", "img/a.png"], "conversations": turns("<image> or <image>")},
        {"id": "lost", "conversations": turns("<image>\nWhat?")},
        {"id": "odd", "conversations": [{"from": "narrator", "value": "Hi"}]},
    ]
    requests, failures = read(manifest("llava.json", rows))
    assert shades(requests) == {"text": [], "before": [1], "3": [1], "unmarked": [1], "two": [2, 1]}
    assert [request.prompt for request in requests.values()] == [
        (user("Hi"), Message("assistant", ("Hello",))),
        (
            user(SLOT, "What?"),
            Message("assistant", ("A cat",)),
            user("Sure?"),
            Message("assistant", ("Yes",)),
        ),
        (user("What?", SLOT),),
        (user(SLOT, "What?"),),
        (user(SLOT, " or ", SLOT),),
    ]
    assert "1 <image> but the row has 0" in failures["lost"].cause
    assert "narrator" in failures["odd"].cause


def test_openai_messages_bring_their_images(manifest):
    url = "data:image/png;base64," + base64.b64encode(png(9)).decode()
    content = [{"type": "text", "text": "Look"}, {"type": "image_url", "image_url": {"url": url}}]
    requests, _ = read(manifest("m.jsonl", [{"id": "a", "messages": [{"role": "user", "content": content}]}]))
    assert (shades(requests), requests["a"].prompt) == ({"a": [9]}, (user("Look", SLOT),))


def test_a_base64_cell_is_an_image(manifest):
    requests, _ = read(manifest("m.tsv", f"index\timage\n1\t{base64.b64encode(png(9)).decode()}\n"))
    assert (shades(requests), requests["m.tsv:2"].meta) == ({"m.tsv:2": [9]}, {"index": "1"})


def test_a_rows_own_text_wins_over_the_default(manifest):
    path = manifest("m.csv", "id,image,question,answer\n1,img/a.png,Own?,Yes\n2,img/a.png,,\n")
    system = Message("system", ("Be brief",))
    rows = rows_of(path, PromptSettings(prompt="Default?"), prompt_column="question", answer_column="answer")
    requests, _ = load(rows, prompt="Default?", system="Be brief")
    assert requests["1"].prompt == (system, user(SLOT, "Own?"), Message("assistant", ("Yes",)))
    assert requests["2"].prompt == (system, user(SLOT, "Default?"))
    assert load(rows, raw_prompt=True)[0]["1"].prompt == "Own?Yes"
    request = load(rows_of(path, prompt_column="none"), prompt="Default?")[0]["1"]
    assert (request.prompt, request.meta["answer"]) == ((user(SLOT, "Default?"),), "Yes")


def test_text_is_a_prompt_only_in_an_evaluation_file(manifest, tmp_path):
    row = {"image": "a.png", "text": "Is it red?"}
    path = manifest("eval.jsonl", [{"question_id": 5, "image_id": 1, **row}])
    with pytest.raises(UsageError, match="--image-root"):
        rows_of(path)
    assert read(path, image_root=str(tmp_path / "img"))[0]["5"].prompt == (user(SLOT, "Is it red?"),)
    assert read(manifest("img/captions.jsonl", [row]))[0]["a.png"].meta == {"text": "Is it red?"}


@pytest.mark.parametrize("name", ["val2017/captions.json", "annotations/captions_val2017.json"])
def test_coco_gives_one_row_for_each_image(tmp_path, name):
    coco = {
        "licenses": [{"id": 1}],
        "images": [
            {"id": n, "file_name": f"{n}.jpg", "coco_url": f"http://127.0.0.1:9/{n}.jpg"} for n in (1, 2)
        ],
        "annotations": [{"id": 7, "image_id": 2, "caption": text} for text in ("A cat", "A pet")],
    }
    requests, _ = read(
        write(tmp_path, {"val2017/1.jpg": png(1), "val2017/2.jpg": png(2), name: json.dumps(coco)})
    )
    assert shades(requests) == {"1": [1], "2": [2]}
    assert [request.meta["captions"] for request in requests.values()] == [[], ["A cat", "A pet"]]


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("left,right\nimg/a.png,img/é.png", {}, "'left', 'right'; name it with --image-column"),
        ("uid,key,image\n1,2,img/a.png", {}, "'uid', 'key'; name it with --id-column"),
        ("image,question,instruction\nimg/a.png,a,b", {}, "'question', 'instruction'; name it with --prompt"),
        ("image_id,question\n1,What?", {}, "no image column among 'image_id', 'question'"),
        ("image\nimg/a.png", {"id_column": "name"}, "no column 'name'; the columns are 'image'"),
    ],
)
def test_a_doubtful_column_is_asked_for(manifest, content, settings, message):
    with pytest.raises(UsageError, match=message):
        rows_of(manifest("m.csv", content), **settings)


def test_a_flag_settles_the_doubt(manifest):
    path = manifest("m.csv", "Name,Left,Right\nx,img/a.png,img/é.png")
    assert shades(read(path, image_column="Right", id_column="Name")[0]) == {"x": [2]}


def test_made_up_ids_survive_an_edit(manifest):
    before, _ = read(manifest("m.csv", "image,prompt\nimg/a.png,One\nimg/a.png,Two\n"))
    after, _ = read(manifest("m.csv", "image,prompt\nimg/a.png,New\nimg/a.png,Two\nimg/a.png,One\n"))
    assert [after[name].prompt for name in before] == [(user(SLOT, "One"),), (user(SLOT, "Two"),)]


def test_repeated_ids_stay_visible_unless_rows_are_numbered(manifest):
    path = manifest("m.csv", "id,image\n1,img/a.png\n1,img/é.png\n")
    assert rows_of(path)["id"].to_pylist() == ["1", "1"]
    assert shades(read(path, number_rows=True)[0]) == {"m.csv:2": [1], "m.csv:3": [2]}


def test_own_columns_keep_their_values(manifest):
    rows = [
        {"id": 1, "prompt": "a", "n": 1, "x": 1, "mixed": 1, "big": 2**70, "deep": {"a": 1}, "odd": "\ud83d"},
        {"id": 2, "prompt": "b", "n": None, "x": 0.5, "mixed": "one"},
    ]
    first, second = rows_of(manifest("m.jsonl", rows))["meta"].to_pylist()
    assert first == {"n": 1, "x": 1.0, "mixed": "1", "big": str(2**70), "deep": '{"a": 1}', "odd": "\\ud83d"}
    assert second == {**dict.fromkeys(first), "x": 0.5, "mixed": "one"}


def test_what_the_sample_missed_is_not_lost(manifest, monkeypatch):
    monkeypatch.setattr(find, "SAMPLE_ENTRIES", 1)
    monkeypatch.setattr(parts, "BLOCK_ROWS", 2)
    extras = [{"n": 1}, {"n": "many", "new": True}, {"prompt": "Late?"}]
    path = manifest("m.jsonl", [{"id": n, "image": "img/a.png", **extra} for n, extra in enumerate(extras)])
    assert [len(chunk) for chunk in rows_of(path)["id"].chunks] == [2, 1]
    requests, failures = read(path)
    assert json.loads(requests["1"].meta["_extra"]) == extras[1]
    assert "'prompt'" in failures["2"].cause


@pytest.mark.parametrize("own", [{"n": 1, "tags": ["a"]}, {}])
def test_a_corpus_that_outgrows_its_sample_resumes(manifest, monkeypatch, tmp_path, own):
    def job(*extras):
        path = manifest("m.jsonl", [{"id": n, "prompt": "?", **extra} for n, extra in enumerate(extras)])
        return Job.check(path, tmp_path / "out", None, {"service": "mock"}).continuing()

    monkeypatch.setattr(find, "SAMPLE_ENTRIES", 2)
    first = job(own).manifest(INFO)
    write(tmp_path, {"out/_vlmtap.json": first.to_json()})
    grown = job(own, own, own, {"n": "many"})
    assert grown.manifest(INFO).differences(first) == []
    requests, failures = load(pa.concat_tables(grown.corpus.tables()))
    assert [request.meta for request in requests.values()] == [own] * 3
    assert "no place for this row's 'n'" in failures["3"].cause
