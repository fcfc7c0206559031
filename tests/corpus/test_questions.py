"""Finding a row's text, and never running it without what it refers to."""

import pytest

from tests.corpus.corpora import SLOT, jsonl, parquet, png, prompts, read, rows_of, shades, user
from vlmtap.errors import UsageError
from vlmtap.types.request import Message
from vlmtap.types.settings import DEFAULT_PROMPT, PromptSettings

DEFAULT = (user(SLOT, DEFAULT_PROMPT),)
SYSTEM = Message("system", ("Reply in Dutch.",))


def said(content):
    return [{"role": "user", "content": content}]


def held(shade):
    return {"bytes": png(shade), "path": None}


@pytest.mark.parametrize(
    ("column", "text", "seen"),
    [
        ("problem", "<image>Find x", "Find x"),
        ("Query", "How many?", "How many?"),
        ("input", "几个\uff1f", "几个\uff1f"),
    ],
)
def test_a_question_under_another_name_is_the_prompt(tmp_path, column, text, seen):
    assert prompts(jsonl(tmp_path, {"image": "a.png", column: text})) == [(user(SLOT, seen),)]


@pytest.mark.parametrize(
    "row",
    [
        {"problem": "Find x", "answer": "5"},
        {"query": "count the bars"},
        {"Frage": "Wie viele?", "answer": "5"},
        {"task": "<image> Count."},
    ],
)
def test_text_that_may_be_the_prompt_is_asked_about(tmp_path, row):
    path, name = jsonl(tmp_path, {"image": "a.png", **row}), next(iter(row))
    with pytest.raises(UsageError, match=f"--prompt-column '{name}'.*--prompt-column none"):
        rows_of(path)
    assert prompts(path, prompt_column="none")[0][0] == DEFAULT[0]
    assert prompts(path, prompt_column=name)[0][0] != DEFAULT[0]


def test_labels_with_such_names_stay_labels(tmp_path):
    path = jsonl(tmp_path, {"image": "a.png", "query": "red car", "system": "nervous"})
    (request,) = read(path)[0].values()
    assert (request.id, request.prompt) == ("a.png", DEFAULT)
    assert request.meta == {"query": "red car", "system": "nervous"}


def test_flags_win_over_columns_that_are_only_likely(tmp_path):
    path = jsonl(tmp_path, {"image": "a.png", "query": "How many?", "system": "Reply in Dutch."})
    (row,) = rows_of(path, PromptSettings(prompt="Own", system="Brief")).to_pylist()
    assert (row["id"], row["prompt"], row["messages"]) == ("a.png", None, None)


@pytest.mark.parametrize(
    ("text", "seen"),
    [({"messages": said("Why?")}, "Why?"), ({"prompt": "Why?"}, "Why?"), ({}, DEFAULT_PROMPT)],
)
def test_a_system_column_opens_the_conversation(tmp_path, text, seen):
    path = jsonl(
        tmp_path, *({"image": "a.png", "system": system, **text} for system in ("Reply in Dutch.", ""))
    )
    assert prompts(path) == [(SYSTEM, user(SLOT, seen)), (user(SLOT, seen),)]
    assert rows_of(path, system_column="none")["meta"][0]["system"].as_py() == "Reply in Dutch."


@pytest.mark.parametrize(
    "row",
    [
        {"messages": said("<img>b.png</img>\nWhy?")},
        {"prompt": "<img>b.png</img>\nWhy?"},
        {"messages": said([{"type": "image_url", "value": "b.png"}, {"type": "text", "value": "Why?"}])},
    ],
)
def test_an_image_that_is_written_into_the_text_is_read(tmp_path, row):
    requests, _ = read(jsonl(tmp_path, {"id": "r", **row}))
    assert (shades(requests), requests["r"].prompt) == ({"r": [2]}, (user(SLOT, "Why?"),))


@pytest.mark.parametrize(
    "row",
    [
        {"videos": ["c.mp4"], "messages": said("<video>Why?")},
        {"messages": said("<audio>Who?")},
        {"messages": said("See <video>c.mp4</video> and say why.")},
        {"messages": said([{"type": "video", "video": "c.mp4"}, "Why?"])},
        {"clip": "c.MP4", "messages": said("Why?")},
        {"image": "a.png", "audios": ["c.wav"], "messages": said("Why?")},
        {"image": "a.png", "video": "c.mp4", "messages": said("Is <image> from <video> too?")},
    ],
)
def test_a_row_with_video_or_audio_fails(tmp_path, row):
    fine = [
        {"id": "frame", "image": "a.png", "video": "c.mp4", "messages": said("Why?")},
        {"id": "html", "messages": said("What does the <video> element do?")},
    ]
    requests, failures = read(jsonl(tmp_path, {"id": "r", **row}, *fine))
    assert list(requests) == ["frame", "html"]
    assert "reads only images and text" in failures["r"].cause


def test_an_audio_column_in_parquet_fails_its_rows(tmp_path):
    rows = [
        {"id": "r", "question": "Why?", "audio_path": "c"},
        {"id": "t", "question": "Why?", "audio_path": None},
    ]
    requests, failures = read(parquet(tmp_path / "t.parquet", rows))
    assert (list(requests), "'audio_path'" in failures["r"].cause) == (["t"], True)


def test_several_image_columns(tmp_path):
    rows = [
        {"id": "one", "question": "Is <image 1> dark?", "image_1": held(3), "image_2": None},
        {"id": "two", "question": "<image 1> or <image 2>?", "image_1": held(1), "image_2": held(2)},
    ]
    path = parquet(tmp_path / "t.parquet", rows)
    with pytest.raises(UsageError, match="'image_1', 'image_2'; name it with --image-column, once for each"):
        rows_of(path)
    requests, _ = read(path, image_column=["image_1", "image_2"])
    assert (shades(requests), requests["two"].meta) == ({"one": [3], "two": [1, 2]}, {})
    requests, failures = read(path, image_column="image_1")
    assert (list(requests), "<image 2>" in failures["two"].cause) == (["one"], True)


def test_a_second_image_column_counts_while_it_is_empty(tmp_path):
    with pytest.raises(UsageError, match="'image', 'image2'"):
        rows_of(jsonl(tmp_path, {"image": "a.png", "image2": None, "question": "Alike?"}))
    path = jsonl(tmp_path, {"id": 1, "image": "a.png", "mask": "b.png", "question": "Why?"})
    assert shades(read(path)[0]) == {"1": [1]}


def test_bytes_in_the_file_win_over_paths_that_are_missing(tmp_path):
    path = parquet(tmp_path / "t.parquet", [{"id": 1, "image": "a.png", "decoded_image": held(9)}])
    assert shades(read(path)[0]) == {"1": [9]}
    (tmp_path / "a.png").write_bytes(png(1))
    assert shades(read(path)[0]) == {"1": [1]}
