"""What a job shows the model of each row: answers, prompts, earlier turns, choices and clips."""

import base64
import json

import pyarrow as pa
import pytest
from PIL import Image

from tests.corpus.corpora import SLOT, encode, jsonl, load, parquet, png, shades, user, write
from tests.jobs.mock_engine import INFO
from vlmtap.corpus.detect import find
from vlmtap.errors import BadRequestError, UsageError
from vlmtap.jobs.job import Job
from vlmtap.types.request import Message
from vlmtap.types.request_fields import RequestFields

LABELLED = {"id": "r", "image": "a.png", "question": "A dot?", "answer": "yes"}
ASKED, YES = user(SLOT, "A dot?"), Message("assistant", ("yes",))
TURNS = [{"from": "human", "value": "<image>\nA dot?"}, {"from": "gpt", "value": "yes"}]
CHAT = {"id": "r", "image": "a.png", "conversations": TURNS}


def job_for(path, taps=None, **values):
    return Job.check(path, path.parent / "out", taps, values | {"service": "s"})


def table_of(path, taps=None, **values):
    return pa.concat_tables(job_for(path, taps, **values).corpus.tables())


def run(path, taps=None, **values):
    prompt_settings = {name: values[name] for name in values.keys() & {"prompt"}}
    return load(table_of(path, taps, **values), **prompt_settings)


def said(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    ("taps", "values", "appended"),
    [
        (None, {}, False),
        (["final:last", "layer.3:all"], {}, False),
        (["final:answer"], {"answer_column": "none"}, False),
        (None, {"answer_column": "answer"}, True),
        (["final:answer", "final:last"], {"answer_column": "answer"}, True),
        (["final:answer/before+logits"], {}, True),
        (["final:answer/last", "final:image:mean", "final:all", "vision.1:all:mean"], {}, True),
        (["layer.1.attention[answer]:image"], {}, True),
        (["final:all"], {"edits": ["layer.1:answer+scale[0]"]}, True),
    ],
)
def test_an_answer_is_a_label_unless_something_asks_for_it(tmp_path, taps, values, appended):
    request = run(jsonl(tmp_path, LABELLED), taps, **values)[0]["r"]
    assert (request.prompt, request.meta["answer"]) == ((ASKED, YES) if appended else (ASKED,), "yes")


@pytest.mark.parametrize(
    "other", ["final:last", "layer.2", "final:prompt:mean", "final:all:mean", "layer.1.attention:image"]
)
def test_a_guessed_answer_may_not_change_another_tap(tmp_path, other):
    with pytest.raises(UsageError, match=f"{other} would then see it.*--answer-column 'answer'"):
        job_for(jsonl(tmp_path, LABELLED), ["final:answer", other])


def test_a_guessed_answer_may_not_change_the_default_tap(tmp_path):
    with pytest.raises(UsageError, match="final:last would then see it"):
        job_for(jsonl(tmp_path, LABELLED), edits=["layer.1:answer+scale[0]"])


@pytest.mark.parametrize("save", [jsonl, lambda folder, row: parquet(folder / "m.parquet", [row])])
def test_a_closing_assistant_turn_is_asked_about(tmp_path, save):
    write(tmp_path, {"a.png": png(1)})
    path = save(tmp_path, CHAT)
    with pytest.raises(UsageError, match=r"--answer-column none.*--tap final:answer"):
        job_for(path)
    assert run(path, ["final:answer"])[0]["r"].prompt == (ASKED, YES)
    request = run(path, answer_column="none")[0]["r"]
    assert (request.prompt, request.meta) == ((ASKED,), {"image": "a.png", "answer": "yes"})


def test_a_closing_turn_does_not_replace_a_column_called_answer(tmp_path):
    meta = run(jsonl(tmp_path, CHAT | {"answer": "A"}), answer_column="none")[0]["r"].meta
    assert (meta["answer"], meta["last_turn"]) == ("A", "yes")


@pytest.mark.parametrize(
    ("first", "late", "cause"),
    [
        (CHAT | {"conversations": TURNS[:1]}, CHAT, "--answer-column none"),
        (LABELLED | {"input": ""}, LABELLED | {"input": "Look closely."}, "'input'"),
        (LABELLED, LABELLED | {"history": [["Hi", "Hello"]]}, "'history'"),
        ({"video": "a.png"}, {"video": "a.png", "start": 0}, "'start'"),
    ],
)
def test_a_row_past_the_sample_fails_where_the_job_would_have_asked(
    tmp_path, monkeypatch, first, late, cause
):
    monkeypatch.setattr(find, "SAMPLE_ENTRIES", 1)
    values = {"video_column": "video"} if "video" in first else {}
    rows = [first | {"id": "first"}, first | {"id": "second"}, late | {"id": "late"}]
    *sound, error = table_of(jsonl(tmp_path, *rows), **values)["error"].to_pylist()
    assert sound == [None, None]
    assert cause in error


@pytest.mark.parametrize("row", [LABELLED, CHAT])
def test_the_prompt_flag_beats_a_guessed_column(tmp_path, row):
    assert run(jsonl(tmp_path, row), prompt="Describe it.")[0]["r"].prompt == (user(SLOT, "Describe it."),)


def test_the_prompt_flag_may_not_leave_a_row_with_nothing_of_its_own(tmp_path):
    with pytest.raises(UsageError, match="drop --prompt, or add --prompt-column 'question'"):
        job_for(jsonl(tmp_path, {"question": "Why?"}), prompt="Describe it.")


@pytest.mark.parametrize("blank", ["", " \t", None])
def test_a_blank_question_fails_unless_a_prompt_is_given(tmp_path, blank):
    path = jsonl(tmp_path, LABELLED, LABELLED | {"id": "blank", "question": blank})
    requests, failures = run(path)
    assert (list(requests), "--prompt-column 'question' --prompt" in failures["blank"].cause) == (["r"], True)
    requests, _ = run(path, prompt_column="question", prompt="Describe it.")
    assert [request.prompt for request in requests.values()] == [(ASKED,), (user(SLOT, "Describe it."),)]


@pytest.mark.parametrize("history", [[["<image>A dot?", "yes"]], str([["<image>A dot?", "yes"]]), TURNS])
def test_earlier_turns_come_before_the_question(tmp_path, history):
    rows = [
        {"id": "r", "query": "White?", "history": history, "images": ["a.png"]},
        {"id": "first", "query": "<image>A dot?", "history": [], "images": ["a.png"]},
    ]
    path = jsonl(tmp_path, *rows)
    assert [request.prompt for request in run(path)[0].values()] == [(ASKED, YES, user("White?")), (ASKED,)]
    assert run(path, history_column="none")[0]["r"].prompt == (user(SLOT, "White?"),)


@pytest.mark.parametrize(
    "part",
    [
        {"input": "Left one."},
        {"options": ["x", "y"]},
        {"A": "x"},
        {"Option 1": "x"},
        {"history": "A smoker."},
    ],
)
def test_a_column_that_may_continue_the_question_is_asked_about(tmp_path, part):
    path, name = jsonl(tmp_path, LABELLED | part), next(iter(part))
    template = f"{{question}} {{{name}}}"
    with pytest.raises(UsageError, match=r"--prompt-template.*--prompt-column 'question'") as refusal:
        job_for(path)
    assert repr(template) in str(refusal.value)
    assert run(path, prompt_column="question")[0]["r"].prompt == (ASKED,)
    assert (
        run(path, prompt_template=template)[0]["r"].prompt[0].content[1].startswith(f"A dot? {part[name][0]}")
    )


def test_empty_parts_and_measurements_are_not_asked_about(tmp_path):
    assert run(jsonl(tmp_path, LABELLED | {"input": "", "h": 3, "start": 1}))[0]["r"].prompt == (ASKED,)


def test_a_clips_bounds_are_asked_about_and_carried(tmp_path):
    cells = ["1.0,2", "4,5.5", ",3", "2,1", "0:10,"]
    lines = "".join(f"v.mp4,What moves?,{bounds}\n" for bounds in cells)
    path = write(tmp_path, {"v.mp4": b"", "m.csv": f"video,question,start_time,end_time\n{lines}"})
    with pytest.raises(UsageError, match="--start-column 'start_time' --end-column 'end_time'"):
        job_for(path)
    with pytest.raises(UsageError, match="--end-column 'end_time'"):
        job_for(path, start_column="start_time")
    assert table_of(path, start_column="none")["end"].null_count == len(cells)

    rows = table_of(path, start_column="start_time", end_column="end_time").to_pylist()
    assert [(row["start"], row["end"]) for row in rows[:3]] == [(1, 2), (4, 5.5), (None, 3)]
    assert "not after its start" in rows[3]["error"]
    assert "must hold seconds" in rows[4]["error"]
    assert len({row["id"] for row in rows}) == len(cells)


def test_bounds_are_refused_without_a_video(tmp_path):
    with pytest.raises(UsageError, match="apply to videos"):
        job_for(jsonl(tmp_path, LABELLED | {"t": 1}), start_column="t")
    with pytest.raises(BadRequestError, match="has none"):
        RequestFields(start=1).to_request(INFO)
    (video,) = RequestFields(video=b"", start=1, end=2).to_request(INFO)[1]
    assert (video.start, video.end) == (1, 2)


def test_a_grounding_mark_fails_its_row(tmp_path):
    objects = {"objects": {"ref": ["the dot"], "bbox": [[5, 4, 21, 20]]}}
    rows = [
        {"id": "<ref-object>", "messages": said("Locate <ref-object>."), **objects},
        {
            "id": "<bbox>",
            "messages": [*said("Where?"), {"role": "assistant", "content": "<bbox>"}],
            **objects,
        },
        {"id": "text", "messages": said("Answer in <bbox></bbox>."), **objects},
    ]
    requests, failures = run(jsonl(tmp_path, *rows), ["final:answer"])
    assert list(requests) == ["text"]
    assert all(f"grounding mark {mark}" in failures[mark].cause for mark in ("<ref-object>", "<bbox>"))


@pytest.mark.parametrize("option", ["max_pixels", "resized_height"])
@pytest.mark.parametrize("typed", [{"type": "image"}, {}])
def test_an_image_parts_option_is_refused_on_every_route(tmp_path, option, typed):
    messages = said({**typed, "image": "a.png", option: 56}, "Why?")
    assert f"{option} is not read" in run(jsonl(tmp_path, {"id": "r", "messages": messages}))[1]["r"].cause
    with pytest.raises(BadRequestError, match=f"{option} is not read"):
        RequestFields(messages=messages).to_request(INFO)


@pytest.mark.parametrize(
    "parts", [[{"image": "b.png"}, {"text": "A dot?"}], [{"image": "b.png", "text": "A dot?"}]]
)
def test_parts_without_a_type_are_read(tmp_path, parts):
    row = {"id": "r", "messages": said(*parts)}
    for path in (jsonl(tmp_path, row), parquet(tmp_path / "m.parquet", [row])):
        requests, _ = run(path)
        assert (shades(requests), requests["r"].prompt) == ({"r": [2]}, (ASKED,))
    request, images = RequestFields(messages=row["messages"]).to_request(INFO)
    assert (request.prompt, images) == ((ASKED,), ["b.png"])


@pytest.mark.parametrize("spell", [list, json.dumps, str])
def test_a_prompt_column_may_hold_conversations(tmp_path, spell):
    chat = spell([{"role": "user", "content": "<image>A dot?"}])
    path = parquet(tmp_path / "m.parquet", [{"id": "r", "prompt": chat, "image": png(1), "answer": "yes"}])
    assert run(path)[0]["r"].prompt == (ASKED,)
    assert run(path, ["final:answer"])[0]["r"].prompt == (ASKED, YES)


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
def test_url_safe_base64_is_read_with_or_without_padding(tmp_path, format):
    data = encode(Image.radial_gradient("L").resize((9, 9)), format) + b"\xff\xfb"
    cells = [
        base64.urlsafe_b64encode(data).decode(),
        base64.urlsafe_b64encode(data[:-1]).decode().rstrip("="),
    ]
    rows = table_of(jsonl(tmp_path, *({"image": cell} for cell in cells))).to_pylist()
    assert [row["images"][0]["data"] for row in rows] == [data, data[:-1]]
