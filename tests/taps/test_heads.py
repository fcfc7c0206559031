"""Each format against its formula, on files made here. test_libraries.py has the libraries' own encoders."""

import json
import re

import numpy as np
import pytest
import torch
from safetensors.torch import save, save_file

from vlmtap.errors import UsageError
from vlmtap.taps.heads import read_head

_generator = torch.Generator().manual_seed(0)
X, W, DECODER = (torch.randn(shape, generator=_generator) for shape in [(50, 6), (6, 12), (12, 6)])
B, GATE, R, THRESHOLD = torch.randn(4, 12, generator=_generator)
CENTRE = torch.randn(6, generator=_generator)
LENS = {"W_enc": W, "b_enc": B, "W_dec": DECODER, "b_dec": CENTRE}
SPARSIFY = {"encoder.weight": W.T, "encoder.bias": B, "W_dec": DECODER, "b_dec": CENTRE}
SCOPE = {"w_enc": W, "b_enc": B, "w_dec": DECODER, "b_dec": CENTRE, "threshold": THRESHOLD}
PLAIN, CENTRED = X @ W + B, (X - CENTRE) @ W + B


def write(folder, weights, config=None):
    folder.mkdir(exist_ok=True)
    save_file({name: value.contiguous().clone() for name, value in weights.items()}, folder / "h.safetensors")
    if config is not None:
        (folder / "cfg.json").write_text(json.dumps(config))
    return str(folder)


def top(rows, k):
    return rows.relu() * (rows >= rows.sort(descending=True).values[..., k - 1 : k])


def jump(rows):
    return rows.relu() * (rows > THRESHOLD)


ENCODERS = {
    "linear": ({"weight": W.T, "bias": B}, None, PLAIN),
    "linear in a module, with no bias": ({"probe.0.weight": W.T}, None, X @ W),
    "one direction": ({"weight": CENTRE, "bias": B[0]}, None, (X @ CENTRE + B[0])[:, None]),
    "16 bits": ({"weight": W.T.bfloat16()}, None, X @ W.bfloat16().float()),
    "standard": (LENS, {}, CENTRED.relu()),
    "not centred": (LENS, {"apply_b_dec_to_input": False}, PLAIN.relu()),
    "transcoder": (LENS | {"b_dec": B}, {"architecture": "transcoder"}, PLAIN.relu()),
    "jumprelu": (LENS | {"threshold": THRESHOLD}, {"architecture": "jumprelu"}, jump(CENTRED)),
    "jumprelu in training": (
        LENS | {"log_threshold": R},
        {"architecture": "jumprelu"},
        CENTRED * (R.exp() < CENTRED),
    ),
    "topk": (LENS, {"architecture": "topk", "k": 8}, top(CENTRED, 8)),
    "topk, rescaled": (
        LENS,
        {"architecture": "topk", "k": 3, "rescale_acts_by_decoder_norm": True},
        top(CENTRED * DECODER.norm(dim=1), 3),
    ),
    "topk of old": (LENS, {"activation_fn_str": "topk", "activation_fn_kwargs": {"k": 2}}, top(CENTRED, 2)),
    "gated": (
        {"W_enc": W, "b_gate": GATE, "b_mag": B, "r_mag": R, "b_dec": CENTRE},
        {"architecture": "gated"},
        ((X - CENTRE) @ W + GATE > 0) * ((X - CENTRE) @ (W * R.exp()) + B).relu(),
    ),
    "layer norm": (
        LENS,
        {"normalize_activations": "layer_norm"},
        (((X - X.mean(1, True)) / (X.std(1, keepdim=True) + 1e-5) - CENTRE) @ W + B).relu(),
    ),
    "constant norm": (
        LENS,
        {"normalize_activations": "constant_norm_rescale"},
        ((X * 6**0.5 / X.norm(dim=1, keepdim=True) - CENTRE) @ W + B).relu(),
    ),
    "sparsify": (SPARSIFY, {"k": 3}, top(CENTRED, 3)),
    "sparsify's transcoder": (SPARSIFY, {"k": 3, "transcode": True}, top(PLAIN, 3)),
    "groupmax": (SPARSIFY, {"k": 3, "activation": "groupmax"}, top(CENTRED.view(-1, 3, 4), 1).flatten(1)),
    "Gemma Scope 2": (SCOPE, None, jump(PLAIN)),
}


@pytest.mark.parametrize("kind", ENCODERS)
def test_a_head_encodes_each_row_alone_and_hides_no_overflow(tmp_path, kind):
    weights, config, expected = ENCODERS[kind]
    head, rows = read_head("h", write(tmp_path, weights, config)), X.clone()
    rows[0, 0] = torch.nan
    got = head(rows)
    torch.testing.assert_close(got[1:], expected[1:], atol=1e-4, rtol=0)
    assert got[0].isnan().any() and torch.equal(rows[1:], X[1:])
    assert (head.shape().inputs, head.shape().outputs) == (6, expected.shape[1])


def test_the_first_gemma_scope(tmp_path):
    np.savez(tmp_path / "params.npz", **{name.replace("w_", "W_"): value for name, value in SCOPE.items()})
    torch.testing.assert_close(read_head("h", str(tmp_path))(X), jump(PLAIN))


def test_a_digest_follows_what_changes_the_result_and_nothing_else(tmp_path):
    def digest(folder, weights, config):
        return read_head("h", write(tmp_path / folder, weights, config)).shape().digest

    digests = {kind: digest(kind, weights, config) for kind, (weights, config, _) in ENCODERS.items()}
    assert digests.pop("transcoder") == digests["not centred"]
    assert len(set(digests.values())) == len(digests)
    assert digest("moved", LENS | {"W_dec": -DECODER}, {"device": "cuda"}) == digests["standard"]
    assert digest("nudged", LENS | {"b_enc": B + 1e-6}, {}) != digests["standard"]


def test_digests_are_those_that_stores_hold(tmp_path):
    weights = {"w_enc": torch.arange(6.0).view(2, 3), "b_enc": torch.ones(3), "threshold": torch.ones(3)}
    assert read_head("h", write(tmp_path, weights)).shape().digest == "fe250a6765e9802ccc221d8b501c608f"


def test_a_loaded_head_does_not_follow_its_file(tmp_path):
    head = read_head("h", write(tmp_path, {"weight": W.T}))
    with (tmp_path / "h.safetensors").open("r+b") as file:
        file.write(save({"weight": torch.zeros(12, 6)}))
    torch.testing.assert_close(head(X), X @ W)


@pytest.mark.parametrize(
    ("weights", "config", "cause"),
    [
        ({}, None, "it holds nothing"),
        ({"0.weight": W, "1.weight": DECODER}, None, "one linear layer"),
        ({"0.weight": W.T, "1.bias": B}, None, "one linear layer"),
        ({"weight": W, "bias": B}, None, "a vector of [12] does not fit its 12 by 6 weight"),
        ({"weight": W[None]}, None, "[1, 6, 12], not [outputs, inputs]"),
        ({"weight": W / 0}, None, "not all finite"),
        (SCOPE | {"threshold": B * torch.nan}, None, "not all finite"),
        (LENS, None, "no cfg.json"),
        (LENS, [], "not a JSON object"),
        (LENS, {"architecture": "jumprelu"}, "no threshold"),
        (LENS, {"architecture": "abstopk", "k": 3}, "it is abstopk"),
        (LENS, {"architecture": "batchtopk", "k": 3}, "save_inference_model"),
        (LENS, {"activation_fn_str": "tanh-relu"}, "it is tanh-relu"),
        (LENS, {"normalize_activations": "expected_average_only_in"}, "fold_activation_norm_scaling_factor"),
        (LENS, {"normalize_activations": True}, "fold_activation_norm_scaling_factor"),
        (LENS, {"normalize_activations": "covariance_whitening"}, "fold_activation_whitening"),
        (LENS, {"architecture": "topk", "k": 13}, "k of 13"),
        (LENS, {"architecture": "topk", "k": None}, "k of 0"),
        (SPARSIFY, {"k": "3"}, "k of '3'"),
        (SPARSIFY, {"k": 5, "activation": "groupmax"}, "k of 5"),
        (SPARSIFY, {"k": 3, "signed": True}, "signed"),
    ],
)
def test_a_wrong_head_is_refused_with_its_cause(tmp_path, weights, config, cause):
    with pytest.raises(UsageError, match=re.escape(cause)):
        read_head("h", write(tmp_path, weights, config))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("head.pt", "a pickle is never read"),
        ("objects.npz", "Object arrays cannot be loaded"),
        ("empty.npz", "damaged"),
        ("absent", "No such file"),
        (".", "0 files of weights"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(tmp_path, name, cause):
    torch.save({"weight": W}, tmp_path / "head.pt")
    np.savez(tmp_path / "objects.npz", W_enc=np.array([{}]))
    (tmp_path / "empty.npz").touch()
    with pytest.raises(UsageError, match=cause):
        read_head("h", str(tmp_path / name))
