"""--hidden-states-dir and --image-root, with the requests of speculators' client."""

import os
from dataclasses import replace
from pathlib import Path

import openai
import PIL.Image
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.deployments.fakes import CATALOG, ColorBackend, ReferenceBackend, png
from tests.deployments.speculators_client import IGNORE_DEPRECATION, fetch_hidden_states
from tests.tiny import build, picture
from vlmtap.deployments.ingress.completions import hidden_states
from vlmtap.errors import UsageError
from vlmtap.types.catalog import Point

ASKING = {"prompt": [1] * 900, "max_tokens": 1, "return_token_ids": True}


@IGNORE_DEPRECATION
def test_the_files_hold_transformers_hidden_states(server, tmp_path):
    folder, photo = build("llava", tmp_path / "model"), tmp_path / "a cat.png"
    photo.write_bytes(png(picture(90, 60)))
    settings = {
        "hidden_states_dir": str(tmp_path),
        "hidden_states_layers": (0, 2),
        "image_root": str(tmp_path),
    }
    server.configure(ReferenceBackend(folder), **settings)
    parts = [{"type": "image_url", "image_url": {"url": f"file://{photo}"}}, {"type": "text", "text": "Why?"}]
    turns = [
        {"role": "user", "content": parts},
        {"role": "assistant", "content": [{"type": "text", "text": "So."}]},
    ]
    processor = AutoProcessor.from_pretrained(folder)
    text = processor.apply_chat_template([turns[0] | {"content": [{"type": "image"}, parts[1]]}, turns[1]])
    pictured = processor(text=text, images=PIL.Image.open(photo), return_tensors="pt")
    rendered = server.http.post(
        "/v1/chat/completions/render", json={"messages": turns, "add_generation_prompt": False}
    )
    assert rendered.json() == {"token_ids": pictured["input_ids"][0].tolist()}

    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    model.model.language_model.norm = torch.nn.Identity()  # speculators takes the last block before the norm.
    for inputs, messages in (({"input_ids": torch.tensor([[40, 41, 42]])}, None), (pictured, turns)):
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            path = fetch_hidden_states(client, inputs["input_ids"][0].tolist(), messages)
        with torch.no_grad():
            states = model(**inputs, output_hidden_states=True).hidden_states
        wanted = {
            "token_ids": inputs["input_ids"][0],
            "hidden_states": torch.stack([states[number][0] for number in (0, 2, 4)], dim=1),
        }
        torch.testing.assert_close(load_file(path), wanted, atol=1e-4, rtol=0)


def test_the_folder_is_bounded_and_only_abandoned_files_are_deleted(server, tmp_path, monkeypatch):
    monkeypatch.setattr(hidden_states, "MEGABYTE", 80_000)  # Room for two files.
    (kept := tmp_path / "hs_0.safetensors").write_bytes(bytes(100_000))
    os.utime(kept, (0, 0))
    server.configure(
        ColorBackend(), hidden_states_dir=str(tmp_path), hidden_states_layers=(2,), hidden_states_mb=1
    )

    def ask(**fields):
        return server.http.post("/v1/completions", json=ASKING | fields)

    first, second = (Path(ask().json()["kv_transfer_params"]["hidden_states_path"]) for _ in range(2))
    full = ask()
    assert (full.status_code, full.headers["retry-after"]) == (503, "1")
    assert "hidden_states_mb" in full.json()["error"]["message"]
    assert "kv_transfer_params" not in ask(return_token_ids=False).json()
    assert set(tmp_path.iterdir()) == {kept, first, second}
    os.utime(first, (1, 1))
    os.utime(second, (2, 2))
    third = Path(ask().json()["kv_transfer_params"]["hidden_states_path"])
    assert set(tmp_path.iterdir()) == {kept, second, third}


def test_the_layers_are_numbered_as_speculators_numbers_them():
    points = {f"layer.{block}": Point(f"layer.{block}", 8, True) for block in range(32)}
    catalog = replace(CATALOG, points=points, block_counts={"layer": 32})
    for layers in ((), (2, 16, 29, 32)):
        bound = catalog.bind(hidden_states.hidden_state_taps(catalog, layers))
        assert [one.point.name for one in bound] == ["layer.1", "layer.15", "layer.28", "layer.31"]
    for changes, layers, message in (
        ({}, (16, 2), "must rise"),
        ({}, (40,), "must rise"),
        ({"deepstack_blocks": 3}, (), "from 4 on"),
        ({"points": CATALOG.points}, (), "needs layer.1, layer.15"),
    ):
        with pytest.raises(UsageError, match=message):
            hidden_states.hidden_state_taps(replace(catalog, **changes), layers)


def test_a_file_url_is_read_only_inside_the_image_root(server, tmp_path):
    (root := tmp_path / "root").mkdir()
    for path in (root / "a b.png", outside := tmp_path / "outside.png"):
        path.write_bytes(png())
    (root / "link.png").symlink_to(outside)
    (root / "large.png").write_bytes(bytes(1_000_001))
    os.mkfifo(root / "pipe")
    assert "--image-root" in server.post(images=[f"file://{root}/a b.png"]).text
    server.configure(image_root=str(root), max_body_mb=1)
    for name in ("a b.png", "a%20b.png"):
        assert server.post(images=[f"file://{root}/{name}"]).status_code == 200
    for name in ("../outside.png", "%2e%2e/outside.png", "link.png", "missing.png", "pipe", "", "\0"):
        assert "inside the service's image_root" in server.post(images=[f"file://{root}/{name}"]).text
    assert server.post(images=[f"file://{root}/large.png"]).status_code == 413
    assert [request.images for request in server.backend.requests] == [(png(),)] * 2
