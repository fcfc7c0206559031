"""What a job says before it starts, and what a store remembers of it."""

import json
import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from PIL import Image

from tests.corpus.corpora import encode, jsonl, png, write
from tests.jobs.mock_engine import INFO
from tests.tiny import build
from vlmtap.errors import UsageError
from vlmtap.jobs import preview
from vlmtap.jobs.job import Job
from vlmtap.jobs.startup_report import describe_corpus, describe_first_prompt


def job_for(path, taps=None, **values):
    return Job.check(
        path, path.parent / "out", taps, values if "model" in values else values | {"service": "s"}
    )


def test_columns_and_guesses_are_shown(tmp_path):
    path = jsonl(tmp_path, {"id": 1, "image": "a.png", "question": "Which?", "A": "x", "answer": "A", "n": 1})
    job = job_for(path, ["final:answer"], prompt_column="question")
    lines = [" ".join(line.split()) for line in describe_corpus(job, 1204).splitlines()]
    assert lines[:6] == [
        "1,204 rows",
        "id column 'id'",
        "image column 'image'",
        "prompt column 'question'",
        "answer column 'answer'",
        "passed over 'A', 'n' (kept in meta)",
    ]
    assert "--prompt-template '{question} {A}'" in lines[6]
    settled = describe_corpus(job_for(path, answer_column="none", prompt_template="{question} {A}"), 1)
    assert "--" not in settled
    assert "'answer', 'n'" in settled
    assert "not a line break" in describe_corpus(job_for(path, prompt_template=r"{question}\n{A}"), 1)


def test_a_manifest_among_loose_images_is_named(tmp_path):
    jsonl(tmp_path / "in", {"image": "a.png"})
    assert "not 'm.jsonl'" in describe_corpus(job_for(tmp_path / "in"), 2)


def test_a_services_first_prompt_is_that_of_the_first_sound_row(tmp_path):
    lost = {"id": "lost", "image": ["a.png", "none.png"], "prompt": "?"}
    text = describe_first_prompt(
        job_for(jsonl(tmp_path, lost, {"id": "b", "image": "b.png", "prompt": "\x1b?"})), None
    )
    assert ("'b'" in text, text.splitlines()[1]) == (True, "  user: <image>\\x1b?")
    assert "none.png" in describe_first_prompt(job_for(jsonl(tmp_path, lost)), None)


@pytest.mark.parametrize(
    ("row", "values", "recorded"),
    [
        ({"image": "a.png"}, {}, {}),
        ({"image": "a.png"}, {"image_column": "image"}, {"image_column": "image"}),
        ({"image": "a.png", "query": "Why?"}, {"prompt_column": "none"}, {}),
        ({"image": "a.png", "query": "Why?"}, {}, {"prompt_column": "query"}),
        ({"image": "a.png", "system": "Be brief."}, {}, {"system_column": "system"}),
        ({"x": "a.png", "y": "b.png"}, {"image_column": ["y", "x"]}, {"image_column": ["y", "x"]}),
        ({"x": "a"}, {"image_template": "{x}.png"}, {"image_template": "{x}.png"}),
        ({"x": "a"}, {"prompt_template": "{x}?"}, {"prompt_template": "{x}?"}),
    ],
)
def test_a_store_records_only_the_choices_that_were_made(tmp_path, row, values, recorded):
    assert job_for(jsonl(tmp_path, row), **values).manifest(INFO).settings["corpus"] == recorded


def test_a_store_without_captions_resumes_without_them(tmp_path):
    folder = write(tmp_path, {"in/a.png": png(1)}).parent
    first = job_for(folder).manifest(INFO)
    write(tmp_path, {"out/_vlmtap.json": first.to_json(), "in/a.txt": "A cat"})
    assert job_for(folder).manifest(INFO).differences(first)
    resumed = job_for(folder).continuing()
    assert resumed.manifest(INFO).differences(first) == []
    assert "meta" not in next(resumed.corpus.tables()).column_names


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return build("qwen2_vl", tmp_path_factory.mktemp("qwen"), layers=1)


@pytest.fixture
def dry_run(monkeypatch, tmp_path):
    """Without Ray, which only lists the rows."""

    def run(model, size, **values):
        path = write(tmp_path, {"a.png": encode(Image.new("RGB", size)), "m.csv": "image,prompt\na.png,Why?"})
        job = job_for(path, ["final:last", "final:all"], model=str(model), **values)
        plan = job.plan(gpu=False)
        monkeypatch.setattr(preview, "planned", lambda *_: nullcontext((job, plan, plan.info)))
        monkeypatch.setattr(preview, "count_corpus_rows", lambda *_: 1)
        monkeypatch.setattr(type(job.corpus), "ids", lambda _: None)
        monkeypatch.setattr(type(job.corpus), "dataset", lambda _: None)
        head = SimpleNamespace(take_batch=lambda *_, **__: job.corpus.head)
        monkeypatch.setattr(preview, "first_rows", lambda *_: head)
        return preview.preview_job(job, False)

    return run


def test_a_dry_run_shows_the_prompt_as_the_model_sees_it(dry_run, qwen):
    result = dry_run(qwen, (84, 56))
    tokens = result.sizes[1].row_counts[0]
    assert f"({tokens} tokens)" in result.startup_report
    assert "<|image_pad|>[x6]<|vision_end|>\n  Why?\n  ASSISTANT:" in result.startup_report


def test_a_dry_run_refuses_an_image_that_fills_the_context(dry_run, qwen):
    short = {"engine_args": {"max_model_len": 60}}
    with pytest.raises(UsageError, match=r"past the limit of 60 tokens.*max_pixels"):
        dry_run(qwen, (336, 336), **short)
    assert not dry_run(qwen, (336, 336), processor_args={"max_pixels": 56 * 56}, **short).failures


def test_a_dry_run_does_not_make_up_the_tokens_of_an_unknown_family(dry_run, qwen, tmp_path):
    model = shutil.copytree(qwen, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(
        json.dumps(config | {"architectures": ["OtherForConditionalGeneration"]})
    )
    result = dry_run(model, (84, 56))
    assert [row[1] for row in result.table()[1:]] == ["[256]", "[unknown, 256]"]
    assert "unknown" in result.startup_report
    assert "unknown" in str(result)
