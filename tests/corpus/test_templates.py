import json

import pytest

from tests.corpus.corpora import SLOT, jsonl, png, prompts, read, rows_of, shades, user, write
from vlmtap.cli import main
from vlmtap.errors import UsageError

CHOICES = "Question,Hint,A,B,C,answer,image\nWhich?,Look.,red,{B},,A,a.png\nAnd now?,,1,2,3,C,a.png\n"


@pytest.mark.parametrize("mark", ",;\t")
def test_a_prompt_template_joins_columns_and_drops_empty_lines(tmp_path, mark):
    path = write(tmp_path, {"a.png": png(1), "m.csv": "Benchmark 3\n\n" + CHOICES.replace(",", mark)})
    template = "{hint}\n{question} {{one}}\nA. {A}\nB. {B}\nC. {C}"
    requests, _ = read(path, prompt_template=template, answer_column="none")
    assert [(request.prompt, request.meta["answer"]) for request in requests.values()] == [
        ((user(SLOT, "Look.\nWhich? {one}\nA. red\nB. {B}"),), "A"),
        ((user(SLOT, "And now? {one}\nA. 1\nB. 2\nC. 3"),), "C"),
    ]


def test_an_answer_in_the_template_is_not_appended_too(tmp_path):
    path = jsonl(tmp_path, {"image": "a.png", "choices": ["x", 0], "answer": "x"})
    assert prompts(path, prompt_template="{choices}\nIs it {answer}?") == [(user(SLOT, "x\n0\nIs it x?"),)]


def test_a_row_that_fills_no_field_fails(tmp_path):
    path = jsonl(tmp_path, {"id": 1, "n": "a", "q": "Why?"}, {"id": 2, "n": "a"}, {"id": 3, "q": "Why?"})
    requests, failures = read(path, prompt_template="Say: {q}", image_template="{n}.png")
    assert list(requests) == ["1"]
    assert ("'q', for --prompt" in failures["2"].cause, "'n', for --image" in failures["3"].cause) == (
        True,
        True,
    )


VQA = {"questions": [{"image_id": 42, "question": "Red?", "question_id": 7}]}
KARPATHY = {"images": [{"filepath": "val", "filename": "v_000042.png", "sentences": [{"raw": "Red."}]}]}


@pytest.mark.parametrize(
    ("name", "content", "template", "ids"),
    [
        ("q.json", json.dumps(VQA), "val/v_{image_id:06d}.png", ["7"]),
        ("q.csv", "question_id,image_id,question\n7,42,Red?", "val/v_{Image_ID:06}.png", ["7"]),
        ("k.json", json.dumps(KARPATHY), "{filepath}/{filename}", ["val/v_000042.png"]),
        (
            "f.token",
            "val/v_000042.png#0\tA field , red .\nval/v_000042.png#1\tRed .\n",
            "{#1}",
            ["val/v_000042.png#0", "val/v_000042.png#1"],
        ),
    ],
)
def test_an_image_template_builds_paths_and_the_refusal_names_it(tmp_path, name, content, template, ids):
    path = write(tmp_path, {"val/v_000042.png": png(4), name: content})
    with pytest.raises(UsageError, match="--image-template"):
        rows_of(path)
    assert shades(read(path, image_template=template)[0]) == {row_id: [4] for row_id in ids}
    with pytest.raises(UsageError, match="files are missing"):
        rows_of(path, image_template=f"elsewhere/{template}")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--prompt-template", "{q.__class__}"], "no column 'q.__class__'"),
        (["--prompt-template", "{q[0]}"], "no column 'q[0]'"),
        (["--prompt-template", "{q!r}"], "a field is {column}"),
        (["--prompt-template", "{q:{q}}"], "a field is {column}"),
        (["--prompt-template", "{q:0999999999}"], "a field is {column}"),
        (["--prompt-template", "{q"], "unmatched"),
        (["--prompt-template", "Why?"], "names no column"),
        (["--prompt-template", "{q}", "--prompt", "Why?"], "either --prompt or"),
        (["--prompt-template", "{q}", "--prompt-column", "q"], "either prompt_column or"),
        (["--image-template", "{q}", "--image-column", "image"], "either image_column or"),
        (["--image-column", "left", "--image-column", "image"], "no column 'left'"),
    ],
)
def test_a_wrong_template_gets_one_line(tmp_path, capsys, flags, cause):
    path = jsonl(tmp_path, {"image": "a.png", "q": "Why?"})
    assert main(["extract", str(path), str(tmp_path / "out"), "--model", "m", *flags]) == 2
    assert cause in capsys.readouterr().err
