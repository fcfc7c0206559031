import base64
import json
import socket

import numpy as np
import pytest
import torch

from tests.service.fakes import INFO, PIXELS, png, record_for
from vlmtap import images
from vlmtap.deployments.ingress import guards
from vlmtap.request import ImageSlot, Message
from vlmtap.service import Limits
from vlmtap.settings import DEFAULT_PROMPT, Sampling

IMAGE = base64.b64encode(png()).decode()
DOT = base64.b64encode(png(PIXELS[:1, :1])).decode()


def embeddings(values=(1.0, 2.0), **changes):
    data = base64.b64encode(np.array(values, "<f4").tobytes()).decode()
    return {"shape": [1, 2], "dtype": "float32", "data": data, **changes}


def refusal(response):
    message = response.json()["error"]["message"]
    assert "\n" not in message
    return response.status_code, message


def test_an_image_alone_gets_the_default_prompt_and_the_engines_taps(server):
    assert server.post(images=[IMAGE]).status_code == 200
    (request,) = server.backend.requests
    assert request.prompt == (Message("user", (ImageSlot(), DEFAULT_PROMPT)),)
    assert (request.images, request.taps, request.sampling) == ((png(),), INFO.default_taps, Sampling())


def test_json_holds_little_endian_values_with_their_positions(server):
    reply = server.post(id="a", taps=["final", "rows=final:all", "none=final:generated:mean"]).json()
    expected = record_for(server.backend.requests[0])
    last, rows = reply["features"]["final_last"], reply["features"]["rows"]
    assert (
        np.frombuffer(base64.b64decode(last["data"]), "<f4").tolist()
        == expected.features["final_last"].tolist()
    )
    assert (rows["shape"], rows["dtype"], reply["features"]["none"]) == ([3, 8], "bfloat16", None)
    widened = (np.frombuffer(base64.b64decode(rows["data"]), "<u2").astype("<u4") << 16).view("<f4")
    assert widened.reshape(3, 8).tolist() == expected.features["rows"].tolist()
    assert (reply["positions"], reply["patches"]["rows"][0]) == ({"rows": [0, 1, 2]}, [-1, 0, 1, 2])
    assert (reply["id"], reply["output_token_ids"], reply["output_text"]) == ("a", [8], "é <b>")


def test_messages_keep_their_turns_and_the_order_of_their_images(server):
    other = png(PIXELS[::-1])
    inline = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{IMAGE}"}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [inline, {"type": "text", "text": "and"}, {"type": "image"}]},
        {"role": "assistant", "content": "Noise."},
    ]
    server.post(messages=messages, images=[base64.encodebytes(other).decode()])
    (request,) = server.backend.requests
    assert request.images == (png(), other)
    assert request.prompt == (
        Message("system", ("Be brief.",)),
        Message("user", (ImageSlot(), "and", ImageSlot())),
        Message("assistant", ("Noise.",)),
    )


def test_raw_prompts_token_ids_and_embeddings_reach_the_engine(server):
    server.post(
        prompt="<image>Hi", raw_prompt=True, images=[embeddings(stage="after_projector", grid=[1, 1])]
    )
    server.post(prompt_token_ids=[3, 4])
    raw, tokens = server.backend.requests
    assert (raw.prompt, tokens.prompt) == ("<image>Hi", [3, 4])
    assert torch.equal(raw.images[0].values, torch.tensor([[1.0, 2.0]]))
    assert (raw.images[0].stage, raw.images[0].grid) == ("after_projector", (1, 1))


def test_a_form_asks_the_same_as_json(server):
    fields = {"prompt": "é?", "taps": ["final", "layer.0"], "max_new_tokens": 3, "stop": "."}
    server.post(images=[IMAGE], **fields)
    server.http.post("/v1/features", data=fields, files=[("images", ("a.png", png()))])
    from_json, from_form = server.backend.requests
    assert from_form == from_json
    assert from_form.sampling == Sampling(max_new_tokens=3, stop=(".",))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"promt": "x"}, 'unknown field "promt"'),
        ({"prompt": "x", "prompt_token_ids": [1]}, "only one of"),
        ({"raw_prompt": True, "system": "x"}, "sent as written"),
        ({"prompt_token_ids": [-1]}, "prompt_token_ids.0"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"taps": ["layer.9"]}, "has 4 blocks"),
        ({"taps": ["x" * 2001]}, "at most 2000 characters"),
        ({"stop": ["x"] * 4097}, "more than 4096 characters"),
        ({"taps": []}, "at least one tap"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": "x"}], "images": [IMAGE]}, "put one such part"),
        ({"images": [IMAGE, "AAAA"]}, "image 2: the file is damaged or not an image"),
        ({"images": [embeddings(shape=[2, 2])]}, "has 16 bytes, but data has 8"),
        ({"images": [embeddings(dtype="int8")]}, "dtype"),
        ({"images": [embeddings([1.0, np.inf])]}, "NaN or infinity"),
    ],
)
def test_bad_fields_are_named_and_never_reach_the_engine(server, fields, words):
    status, message = refusal(server.post(**fields))
    assert (status, server.backend.requests) == (400, [])
    assert words in message


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        (b"", "application/json"),
        (b"[]", "application/json"),
        (b"[" * 10_000, "application/json"),
        (b'{"prompt": "\\ud800"}', "application/json"),
        (b"x--", "multipart/form-data"),
        (b"x--", "multipart/form-data; boundary=b"),
        (
            b'--b\r\nContent-Disposition: form-data; name="prompt"\r\n\r\ncut sho',
            "multipart/form-data; boundary=b",
        ),
    ],
    ids=range(7),
)
def test_a_malformed_body_is_a_400(server, body, kind):
    assert refusal(server.http.post("/v1/features", content=body, headers={"content-type": kind}))[0] == 400


def test_paths_are_never_opened(server, tmp_path):
    server.configure(image_hosts=["localhost"])
    (path := tmp_path / "a.png").write_bytes(png())
    for source in (str(path), path.as_uri()):
        status, message = refusal(server.post(images=[source]))
        assert status == 400
        assert "opens no path" in message


@pytest.mark.parametrize(
    ("limit", "at_edge", "past_edge"),
    [
        ("max_images", {"images": [IMAGE] * 2}, {"images": [IMAGE] * 3}),
        ("max_taps", {"taps": ["layer.0", "layer.1"]}, {"taps": ["layer.0..3"]}),
        ("max_tokens", {"prompt_token_ids": [1, 1]}, {"prompt_token_ids": [1, 1], "max_new_tokens": 1}),
        ("max_tokens", {"prompt": "x" * 63}, {"prompt": "x" * 64}),
        ("max_pixels", {"images": [DOT] * 2}, {"images": [DOT] * 3}),
    ],
)
def test_each_limit_holds_at_its_edge(server, limit, at_edge, past_edge):
    server.configure(**{limit: 2})
    assert server.post(**at_edge).status_code == 200
    status, message = refusal(server.post(**past_edge))
    assert status == 413
    assert limit in message


@pytest.mark.parametrize("chunked", [False, True])
def test_the_body_limit_holds_with_or_without_a_length(server, chunked):
    server.configure(max_body_mb=1)
    bodies = [b"{}".ljust(size) for size in (1_000_000, 1_000_001)]
    fits, too_large = (
        server.http.post("/v1/features", content=iter([body]) if chunked else body) for body in bodies
    )
    assert (fits.status_code, too_large.status_code) == (200, 413)
    assert "max_body_mb" in too_large.text


def test_too_many_pixels_are_refused_before_the_engine(server, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 34)
    assert refusal(server.post(images=[IMAGE]))[0] == 413


def test_the_engine_is_told_the_limits_that_only_it_can_check(server):
    server.configure(max_tokens=1000, max_reply_mb=3)
    server.post()
    assert server.backend.limits == Limits(max_tokens=INFO.max_tokens, max_feature_bytes=3_000_000)


def test_the_key_guards_all_but_health(server, monkeypatch):
    monkeypatch.setenv("VLMTAP_API_KEY", "secret")
    server.configure(api_key=None)
    for key, status in (
        (b"", 401),
        (b"Bearer secre", 401),
        ("Bearer é".encode(), 401),
        (b"Bearer secret", 200),
    ):
        assert (
            server.http.post("/v1/features", json={}, headers={b"authorization": key}).status_code == status
        )
        assert server.http.get("/v1/taps", headers={b"authorization": key}).status_code == status
    assert server.http.get("/healthz").status_code == 200


def test_a_full_service_refuses_stays_healthy_and_frees_a_request_whose_client_left(server):
    server.configure(max_requests=1)
    body = json.dumps({"prompt_token_ids": [0]})
    with socket.create_connection(server.address) as client:
        client.sendall(
            f"POST /v1/features HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        assert server.backend.waiting.wait(60)
        refused = server.post()
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert server.http.get("/healthz").status_code == 200
        assert not server.backend.cancelled.is_set()
    assert server.backend.cancelled.wait(60)
    assert server.post().status_code == 200


def test_health_follows_the_engine(server):
    server.backend.ready = False
    assert server.http.get("/healthz").status_code == 503


def test_an_unexpected_error_is_not_shown_to_the_caller(server):
    server.backend.errors = [KeyError("private")]
    status, message = refusal(server.post())
    assert status == 500
    assert "private" not in message


def test_taps_lists_points_and_limits(server):
    reply = server.http.get("/v1/taps").json()
    assert reply["points"]["layer.3"] == {"width": 8, "per_token": True}
    assert (reply["default_taps"], reply["limits"]["max_tokens"]) == (["layer.1:last"], 100)


def test_a_stalled_upload_gives_its_place_back(server, monkeypatch):
    server.configure(max_requests=1)
    with monkeypatch.context() as patch, socket.create_connection(server.address) as client:
        patch.setattr(guards, "UPLOAD_SECONDS", 0)
        client.sendall(b"POST /v1/features HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\n{")
        assert client.recv(12) == b"HTTP/1.1 408"
    assert server.post().status_code == 200


@pytest.mark.parametrize(("site", "status"), [("same-origin", 200), ("same-site", 403), ("cross-site", 403)])
def test_only_the_services_own_page_may_post_from_a_browser(server, site, status):
    assert server.http.post("/v1/features", json={}, headers={"sec-fetch-site": site}).status_code == status


def test_detokenize_gives_a_text_for_each_token_up_to_the_limit(server):
    server.configure(max_tokens=2)
    fits, too_many = (server.http.post("/v1/detokenize", json={"token_ids": [97] * n}) for n in (2, 3))
    assert (fits.json(), too_many.status_code) == ({"tokens": ["a", "a"]}, 413)
