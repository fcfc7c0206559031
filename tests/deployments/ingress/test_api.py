import base64
import json
import socket
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from transformers import LlamaTokenizer, LlavaImageProcessor

from tests.deployments.fakes import INFO, PIXELS, png, record_for
from tests.tiny import FAMILIES, TEXT_ONLY
from tests.tiny.tokenizer import byte_tokenizer
from vlmtap.deployments.detokenizer import token_texts, view_of
from vlmtap.deployments.ingress import guards
from vlmtap.errors import BadRequestError
from vlmtap.io import images
from vlmtap.types import wire
from vlmtap.types.engine_info import Limits
from vlmtap.types.request import ImageSlot, Message
from vlmtap.types.settings import DEFAULT_PROMPT, EditSettings, SamplingSettings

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
    assert (request.images, request.taps, request.sampling) == (
        (png(),),
        INFO.default_taps,
        SamplingSettings(),
    )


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
    assert from_form.sampling == SamplingSettings(max_new_tokens=3, stop=(".",))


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
        ({"taps": ["final+top9"]}, "gets only 8 columns"),
        ({"edits": ["layer.0+add"]}, "write it as POINT"),
        ({"edits": ["layer.0+add[T]"]}, "no tensor 'T' was given"),
        ({"edits": ["layer.0+add[T]"], "tensors": {"T": [1, 2]}}, "with a width of 8"),
        ({"edits": ["layer.0+set[T]"], "tensors": {"T": [[1] * 8, [1]]}}, "cannot read the tensor T"),
        ({"edits": ["layer.0+add[T]"], "tensors": {"T": [1e300] * 8}}, "must be finite"),
        ({"edits": ["layer.0+add[T]"], "tensors": {"T": []}}, "[width] or [rows, width]"),
        ({"edits": ["layer.0+add[T]"], "tensors": {"T": embeddings(shape=[8])}}, "but data has 8"),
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


def test_edits_are_the_same_in_json_and_in_a_form(server):
    rows = torch.arange(16.0).reshape(2, 8)
    edits, tensors = ["layer.0+add[T,2]", "layer.1:..2+set[R]"], {"T": rows[0], "R": rows.bfloat16()}
    numbers = {name: tensor.tolist() for name, tensor in tensors.items()}
    file = safetensors.torch.save(tensors | {"unused": torch.zeros(1, 1, 1, dtype=torch.int64)})
    server.post(edits=edits, tensors=numbers)
    server.post(edits=edits, tensors={name: wire.encode_tensor(tensor) for name, tensor in tensors.items()})
    for part in ((None, json.dumps(numbers)), ("steer.safetensors", file)):
        server.http.post("/v1/features", data={"edits": edits}, files={"tensors": part})
    got = [request.edit_settings for request in server.backend.requests]
    assert [edit_settings.edits for edit_settings in got] == [tuple(edits)] * 4
    for edit_settings in got:
        np.testing.assert_equal(edit_settings.tensors, {"T": rows[:1].numpy(), "R": rows.numpy()})


def test_a_tensor_is_never_a_path_or_a_pickle(server, tmp_path):
    np.save(path := tmp_path / "T.npy", np.ones(8))
    torch.save({"T": torch.ones(8)}, pickled := tmp_path / "T.pt")
    edits = {"edits": ["layer.0+add[T]"]}
    assert refusal(server.post(**edits, tensors={"T": str(path)}))[0] == 400
    for file in (pickled.read_bytes(), b"x", (2).to_bytes(8, "little") + b"[]"):
        reply = server.http.post("/v1/features", data=edits, files={"tensors": ("T", file)})
        assert (refusal(reply)[0], "not safetensors" in reply.text) == (400, True)
    assert server.backend.requests == []


def test_the_services_edits_hold_unless_a_request_has_its_own(server):
    edit_settings = EditSettings(edits="layer.0+add[T]", tensors={"T": [1] * 8}).loaded()
    server.backend.info = replace(INFO, default_edit_settings=edit_settings)
    for fields in ({}, {"tensors": {"T": [2] * 8}}, {"edits": "final+ablate[T]"}, {"edits": []}):
        server.post(**fields)
    got = [request.edit_settings for request in server.backend.requests]
    assert [(*one.edits, *(rows[0, 0] for rows in one.tensors.values())) for one in got] == [
        ("layer.0+add[T]", 1),
        ("layer.0+add[T]", 2),
        ("final+ablate[T]", 1),
        (),
    ]
    assert server.http.get("/v1/taps").json()["default_edits"] == ["layer.0+add[T]"]


def test_a_picture_is_shown_as_the_model_gets_it_within_the_limits(server):
    server.configure(max_pixels=2000 * 10)
    clear = np.zeros((10, 2000, 4), np.uint8)
    shown = images.decode_image(server.http.post("/v1/picture", content=png(clear)).content)
    assert (shown.shape, shown.min()) == ((6, 1280, 3), 255)
    for file, status in ((png(np.vstack([clear, clear])), 413), (b"text", 400)):
        assert refusal(server.http.post("/v1/picture", content=file))[0] == status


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
        ("max_taps", {"edits": ["layer.0..2+scale[2]"]}, {"edits": ["layer.0..3+scale[2]"]}),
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
    assert server.backend.limits == Limits(INFO.max_tokens, max_feature_bytes=3_000_000, max_tap_cost=2)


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
    with server.unfinished("/v1/features", body.encode()):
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


def test_the_limit_on_tokens_is_the_one_that_the_engine_started_with(server):
    server.backend.fitted_tokens = 64
    assert server.http.get("/v1/taps").json()["limits"]["max_tokens"] == 64
    assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 64


def test_a_video_carries_the_limit_on_pixels_to_its_preparer(server):
    server.configure(max_pixels=1234)
    assert server.post(video=IMAGE).status_code == 200
    assert server.backend.requests[0].video.max_pixels == 1234


def test_a_stalled_upload_gives_its_place_back(server, monkeypatch):
    server.configure(max_requests=1)
    with monkeypatch.context() as patch, socket.create_connection(server.address) as client:
        patch.setattr(guards, "UPLOAD_SECONDS", 0)
        client.sendall(b"POST /v1/features HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n{")
        assert client.recv(12) == b"HTTP/1.1 408"
    assert server.post().status_code == 200


@pytest.mark.parametrize(("site", "status"), [("same-origin", 200), ("same-site", 403), ("cross-site", 403)])
def test_only_the_services_own_page_may_post_from_a_browser(server, site, status):
    assert server.http.post("/v1/features", json={}, headers={"sec-fetch-site": site}).status_code == status


def test_detokenize_gives_a_text_for_each_token_up_to_the_limit(server):
    server.configure(max_tokens=2)
    fits, too_many = (
        server.http.post("/v1/detokenize", json={"token_ids": [97, 0xE2, 97][:n]}) for n in (2, 3)
    )
    assert (fits.json(), too_many.status_code) == ({"tokens": ["a", "\ufffd"], "bytes": [[97], [0xE2]]}, 413)


@pytest.mark.parametrize(
    "family", [name for name in FAMILIES if name not in (*TEXT_ONLY, "qwen2_5_vl")] + ["pad"]
)
def test_the_view_puts_a_mark_where_the_processor_does(family):
    decoder = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 1}
    scaler = (
        LlavaImageProcessor(do_pad=True)
        if family == "pad"
        else FAMILIES[family](decoder, {})[1].image_processor
    )
    picture = np.zeros((200, 400, 3), np.uint8)
    picture[30:50, 250:270] = 255
    view, batch = view_of(scaler, {}), scaler(images=[picture], return_tensors="pt")
    if "image_grid_thw" in batch:  # Rows of patches, square of merged patches after square.
        _, height, width = batch["image_grid_thw"][0].tolist()
        tile = (
            batch["pixel_values"]
            .mean(-1)
            .view(height // 2, width // 2, 2, 2)
            .transpose(1, 2)
            .reshape(height, width)
        )
    elif "image_position_ids" in batch:
        width, height = (batch["image_position_ids"][0].amax(0) + 1).tolist()
        tile = batch["pixel_values"][0, : height * width].mean(-1).view(height, width)
    else:
        tiles = batch["pixel_values"].flatten(0, -4)
        tile = tiles[0 if view.tile == "first" else -1].mean(0)
    bright = (tile > (tile.min() + 3 * tile.max()) / 4).nonzero() + 0.5
    covered = np.array({"stretch": (200, 400), "crop": (200, 200), "pad": (400, 400)}[view.fit])
    found = (bright.mean(0).numpy() / tile.shape - 0.5) * covered + (100, 200)
    assert (abs(found - (40, 260)) <= np.maximum(covered / tile.shape, 3)).all()


def test_a_view_that_cannot_be_told_is_refused():
    with pytest.raises(BadRequestError, match="size and crop_size differ"):
        view_of(LlavaImageProcessor(), {"size": {"shortest_edge": 448}})


def sentencepiece_like():
    pieces = ["<unk>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    return LlamaTokenizer(vocabulary, [("▁", "a")])


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_like])
def test_the_tokens_bytes_join_to_their_text(make):
    tokenizer, text = make(), " a é 猫😀 a"
    tokens = tokenizer.encode("a" + text, add_special_tokens=False)[1:]
    texts = token_texts(tokenizer, [*tokens, len(tokenizer)])
    assert "".join(texts).encode(errors="surrogateescape") == text.encode()
