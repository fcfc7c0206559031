"""A prompt means the same in a job, over HTTP, in Python and in `verify`."""

import io
import json
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pyarrow as pa
import pytest

from tests.tiny import build, picture
from vlmtap import client
from vlmtap.actors.planning.plan import plan_engine
from vlmtap.actors.preprocess.files import fetch_media
from vlmtap.actors.preprocess.prompt_processor import PromptProcessor
from vlmtap.corpus.schema import ROW_SCHEMA
from vlmtap.deployments.ingress.schema import FeaturesBody
from vlmtap.errors import BadRequestError, UsageError
from vlmtap.io.images import decode_image, to_file
from vlmtap.jobs.job import Job
from vlmtap.jobs.rows import rows_to_requests
from vlmtap.local.requests import build_request, row_fields
from vlmtap.types.messages import build_prompt, parse_turns
from vlmtap.types.request import ImageSlot, Message, Prefill, Request
from vlmtap.types.settings import (
    EditSettings,
    EngineSettings,
    PromptSettings,
    SamplingSettings,
    take_settings,
    validate,
)
from vlmtap.types.wire import decode_base64

PHOTO = PIL.Image.fromarray(picture(9, 7))
SLOT, INFO = ImageSlot(), SimpleNamespace(default_taps=("final",), default_edit_settings=EditSettings())
CHAT = [{"role": "user", "content": "Look:\n<image>"}, {"role": "assistant", "content": "A cat."}]


def in_a_job(fields):
    messages = json.dumps(parse_turns(fields["messages"])[0]) if "messages" in fields else None
    row = {"id": "a", "images": [{"data": to_file(PHOTO)}], "messages": messages}
    requests, failures = rows_to_requests(
        pa.Table.from_pylist([row], ROW_SCHEMA),
        take_settings(PromptSettings, fields),
        SamplingSettings(),
        ("final",),
    )
    if failures:
        raise BadRequestError(failures[0].cause)
    return requests[0].prompt


def over_http(fields):
    return validate(FeaturesBody, client.request_body(PHOTO, (), fields)).to_request(INFO)[0].prompt


def in_python(fields):
    return build_request({"image": PHOTO, **fields}, INFO).prompt


@pytest.mark.parametrize("route", [in_a_job, over_http, in_python])
class TestEveryRoute:
    @pytest.mark.parametrize(
        ("fields", "expected"),
        [
            ({"prompt": "Is <image>\nred?"}, [Message("user", ("Is ", SLOT, "red?"))]),
            ({"prompt": ""}, [Message("user", (SLOT, ""))]),
            ({"prompt": "Hm", "prefill": "A"}, [Message("user", (SLOT, "Hm")), Prefill("assistant", ("A",))]),
            ({"messages": CHAT}, [Message("user", ("Look:", SLOT)), Message("assistant", ("A cat.",))]),
            (
                {"messages": [{"role": "user", "content": "<image>Hm"}], "system": "Be brief."},
                [Message("system", ("Be brief.",)), Message("user", (SLOT, "Hm"))],
            ),
        ],
    )
    def test_meaning(self, route, fields, expected):
        assert route(fields) == tuple(expected)

    @pytest.mark.parametrize(
        ("fields", "cause"),
        [
            ({"prompt": "<image><image>"}, "2 <image> but the row has 1"),
            ({"messages": CHAT, "prefill": "A"}, "the last turn is one already"),
            ({"raw_prompt": True, "prefill": "A"}, "raw prompt"),
        ],
    )
    def test_refusals(self, route, fields, cause):
        with pytest.raises(UsageError, match=cause):
            route(fields)


def test_images_written_into_messages_keep_their_order(tmp_path):
    pixels = [picture(5, 4, seed) for seed in range(5)]
    PIL.Image.fromarray(pixels[2]).save(tmp_path / "a.png")
    encoded = client._encode_image(pixels[3])
    parts = [{"image": PIL.Image.fromarray(pixels[0])}, {}, {"path": str(tmp_path / "a.png")}]
    parts += [{"base64": encoded}, {"image": pixels[4]}]
    fields = {"messages": [{"role": "user", "content": [{"type": "image", **part} for part in parts]}]}
    body = validate(FeaturesBody, json.loads(json.dumps(client.request_body(pixels[1], (), fields))))
    sent = [decode_base64(text.rpartition(",")[2], "it") for text in body.to_request(INFO)[1]]
    for images in (sent, map(fetch_media, build_request({"image": pixels[1], **fields}, INFO).images)):
        assert np.array_equal([decode_image(x) if isinstance(x, bytes) else x for x in images], pixels)


def test_the_client_never_reads_a_file_for_an_image_url(tmp_path):
    PHOTO.save(tmp_path / "a.png")
    part = {"type": "image_url", "image_url": {"url": str(tmp_path / "a.png")}}
    messages = [{"role": "user", "content": [part]}]
    assert client.request_body(None, (), {"messages": messages})["messages"] == messages


def test_a_rows_own_text_and_images_replace_the_defaults():
    defaults = {"prompt": "Default", "raw_prompt": True, "image": b"default", "seed": 3}
    assert row_fields({"messages": CHAT, "images": []}, defaults) == {
        "messages": CHAT,
        "images": [],
        "seed": 3,
    }
    assert row_fields({"prompt": "", "seed": None}, defaults) == defaults
    with pytest.raises(BadRequestError, match="unknown keyword 'label'"):
        row_fields({"label": 1}, defaults)


def test_a_picture_is_copied_before_its_file_closes():
    with PIL.Image.open(io.BytesIO(to_file(PHOTO))) as opened:
        (copy,) = build_request({"image": opened}, INFO).images
    assert np.array_equal(copy, PHOTO)


def test_a_prefill_is_left_open_and_is_no_answer(tmp_path):
    plan = plan_engine(EngineSettings(model=str(build("qwen2_vl", tmp_path))), None, True, gpu=False)
    prompt_processor, decode = PromptProcessor(plan), plan.load_processor(plan.load_family()).decode
    plain, opened = (
        prompt_processor.prepare(Request("a", build_prompt(PromptSettings(prefill=prefill), 0))).layout
        for prefill in (None, "It is")
    )
    assert decode(opened.token_ids) == decode(plain.token_ids) + " It is"
    assert not len(opened.answer_positions)


def test_a_job_with_answers_refuses_a_prefill(tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,answer\nWhy?,So.\n")
    with pytest.raises(UsageError, match="--answer-column none"):
        Job.check(tmp_path / "rows.csv", tmp_path / "out", ["final:answer"], {"model": "m", "prefill": "A"})
