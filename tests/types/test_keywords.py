"""What a Python caller sees: keywords that an editor can complete, and errors that name them."""

import inspect
import re
from typing import get_args

import pytest

import vlmtap
from vlmtap.errors import BadRequestError, UsageError
from vlmtap.jobs.job import SETTING_NAMES
from vlmtap.local.requests import row_fields
from vlmtap.types.keyword_errors import with_keywords
from vlmtap.types.request_fields import RequestFields
from vlmtap.types.settings import EditSettings, EngineSettings

OF_A_REQUEST = {*RequestFields.model_fields, "image"}
OF_A_JOB = {*SETTING_NAMES, "taps", "verbose"}


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (vlmtap.load, {*EngineSettings.model_fields, *EditSettings.model_fields, "taps", "verbose"}),
        (vlmtap.extract, OF_A_JOB | {"source", "output"}),
        (vlmtap.transform, OF_A_JOB - {"service", "add_taps", "redo_changed"} | {"dataset"}),
        (vlmtap.LocalEngine.extract, OF_A_REQUEST | {"self"}),
        (vlmtap.LocalEngine.map, OF_A_REQUEST | {"self", "rows", "return_exceptions"}),
        (vlmtap.Client.extract, OF_A_REQUEST | {"self"}),
    ],
)
def test_a_signature_names_every_setting_once(function, expected):
    *named, rest = inspect.signature(function).parameters.values()
    (keywords,) = get_args(rest.annotation)
    assert sorted([*(one.name for one in named), *keywords.__annotations__]) == sorted(expected)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("add --answer-column none", "add answer_column='none'"),
        ("drop --prompt, or raise --max-failed-share", "drop prompt=, or raise max_failed_share="),
        ("with --prompt-column 'a --b' --prompt TEXT", "with prompt_column='a --b', prompt=TEXT"),
        ("add --unverified (in Python, unverified=True)", "add unverified=True"),
        ("--add-taps needs taps, each with --tap", "add_taps=True needs taps, each with taps="),
        ("with --tap final too, or --tap final:last", "with taps='final' too, or taps='final:last'"),
        ("set --engine-arg enforce_eager=true", "set engine_args={'enforce_eager': True}"),
        ("(or --processor-arg max_pixels=100)", "(or processor_args={'max_pixels': 100})"),
        (
            "the model's --head h=PATH; it's --dtype float32",
            "the model's heads={'h': PATH}; it's dtype='float32'",
        ),
        ("use --model org/base --adapter /a/b, or", "use model='org/base', adapter='/a/b', or"),
        ("run `hf download a --revision 12`, or --port 1", None),
        ("the row 'use --prompt' of models--org--model", None),
    ],
)
def test_flags_become_keywords(message, expected):
    assert with_keywords(message) == (expected or message)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dtype": "half"}, "dtype must be 'auto', 'float32', 'bfloat16' or 'float16', not 'half'"),
        ({"tensor_parallel": 0}, "tensor_parallel must be at least 1, not 0"),
        ({"tensor_parallel": "two"}, "tensor_parallel must be a whole number, not 'two'"),
        ({"engine_args": ["a"]}, "engine_args must be a mapping from names to values, not list"),
        ({"revision": 12}, "revision must be a string, not int"),
        ({"adapter": ""}, "adapter cannot be empty"),
        ({"edit": "final+scale[2]"}, "unknown setting 'edit'; did you mean edits?"),
        ({"engine_args": {"tensor_parallel_size": 2}}, "use tensor_parallel="),
    ],
)
def test_a_wrong_setting_is_explained(tmp_path, settings, message):
    with pytest.raises(UsageError, match=f"{re.escape(message)}$"):
        vlmtap.load("model", **settings)
    with pytest.raises(UsageError, match=f"{re.escape(message)}$"):
        vlmtap.extract([{"prompt": "Why?"}], tmp_path / "out", model="model", **settings)


@pytest.mark.parametrize("blank", ["", " \n"])
def test_a_blank_prompt_fails_its_row_of_map_unless_there_is_another_text(blank):
    row = {"image": b"cat", "prompt": blank}
    with pytest.raises(BadRequestError, match="its prompt is empty"):
        row_fields(row, {"seed": 1})
    for default in ("Why?", ""):
        assert row_fields(row, {"prompt": default}) == row | {"prompt": default}
    assert row_fields(row | {"prompt_token_ids": [1]}, {}) == {"image": b"cat", "prompt_token_ids": [1]}
