"""Requests drawn from the OpenAPI document get documented answers, and never a 5xx.

Set VLMTAP_TEST_URL, and VLMTAP_API_KEY if need be, to ask a running service instead of the double.
"""

import base64
import json
import os

import pytest
import schemathesis
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from tests.deployments.fakes import ColorBackend, png
from vlmtap.deployments.ingress.api import build_api
from vlmtap.deployments.service_settings import ServiceSettings

URL = os.environ.get("VLMTAP_TEST_URL")
KEY = os.environ.get("VLMTAP_API_KEY", "secret")
CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]
IMAGE = base64.b64encode(png()).decode()
CHAT = [{"role": "user", "content": "a"}]
# Drawn text is seldom a tap or an image, so these make sure that whole replies are checked too.
VALID = {
    "/v1/features": [
        {"images": [IMAGE], "taps": ["final", "final:all", "final:image+logits+top5"], "max_new_tokens": 2},
        *([] if URL else [{"id": "a", "store": "kept"}]),
    ],
    "/v1/embeddings": [
        {"input": ["a", {"image": IMAGE}]},
        {"input": "a", "encoding_format": "base64"},
        {"messages": [{"role": "user", "content": "a"}]},
    ],
    "/pooling": [
        {"input": ["a", {"image": IMAGE}]},
        {"input": "a", "task": "token_embed", "encoding_format": "bytes"},
    ],
    "/v1/rerank": [],
    "/v1/chat/completions": [
        {"messages": CHAT, "max_tokens": 2, "logprobs": True, "taps": ["final"], "return_token_ids": True}
    ],
    "/v1/chat/completions/render": [{"messages": CHAT}],
    "/v1/completions": [{"prompt": ["a", "b"], "logprobs": 2, "return_token_ids": True}],
    "/v1/detokenize": [{"token_ids": [1, 2**31 - 1]}],
}
DOCUMENT = build_api(ColorBackend(), ServiceSettings(api_key=KEY)).openapi()


@pytest.fixture
def ask(server, tmp_path):
    server.configure(ColorBackend(), api_key=KEY, store_root=str(tmp_path))
    headers = {"Authorization": f"Bearer {KEY}"}
    return lambda case: case.call_and_validate(URL or server.url, headers=headers, checks=CHECKS, timeout=600)


@pytest.fixture(scope="module")
def schema():
    return schemathesis.openapi.from_dict(DOCUMENT)


def test_the_document_is_valid_and_names_the_key(schema):
    schema.validate()
    for path in ("/v1/features", "/pooling"):
        assert DOCUMENT["paths"][path]["post"]["security"] == [{"key": []}]
    assert "security" not in DOCUMENT["paths"]["/healthz"]["get"]


def test_every_route_answers_as_documented(schema, ask):
    for path in DOCUMENT["paths"]:
        if path == "/v1/picture":
            case = schema[path]["POST"].Case(body=png(), media_type="application/octet-stream")
            assert ask(case).status_code == 200
        elif path not in VALID:
            assert ask(schema[path]["GET"].Case()).status_code == 200
        for body in VALID.get(path, ()):
            assert ask(schema[path]["POST"].Case(body=body, media_type="application/json")).status_code < 300


@pytest.mark.parametrize("path", VALID)
def test_drawn_requests_are_answered_or_refused(schema, ask, path):
    # Schemathesis raises on the files that it draws for a wrong form, so those forms get text in their place.
    no_files = schemathesis.openapi.from_dict(json.loads(json.dumps(DOCUMENT).replace('"binary"', '"text"')))
    cases = [
        schema[path]["POST"].as_strategy(generation_mode=schemathesis.GenerationMode.POSITIVE),
        no_files[path]["POST"].as_strategy(generation_mode=schemathesis.GenerationMode.NEGATIVE),
    ]

    @settings(max_examples=200 if URL else 12, phases=[Phase.generate])
    @given(st.one_of(cases))
    def check(case):
        assert ask(case).status_code < 500

    check()
