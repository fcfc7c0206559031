"""Chains, edits and tensors that are refused before a model loads, on every route."""

import re
import shlex
import socket
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import LlavaConfig

import vlmtap
from vlmtap.actors.families import find_family
from vlmtap.actors.planning.catalog import build_catalog
from vlmtap.cli import main
from vlmtap.errors import UsageError
from vlmtap.taps.edits import named_tensors, parse_edit
from vlmtap.taps.parser import parse_tap
from vlmtap.taps.shapes import HeadShape

TENSORS = named_tensors(None, {"T": np.ones(4096), "ROWS": np.ones((3, 4096)), "ZERO": np.zeros(4096)})


@pytest.fixture(scope="module")
def catalog():
    """Of LLaVA-1.5-7B."""
    family = find_family(LlavaConfig(architectures=["LlavaForConditionalGeneration"]))
    heads = {"sae": HeadShape(4096, 16384, "a"), "lens": HeadShape(4096, 4096, "b")}
    return build_catalog(family, "model", None, "bfloat16", heads)


@pytest.mark.parametrize(
    ("tap", "width", "one_row", "has_indices"),
    [
        ('final:last+logits+cols[" Yes","]+\\"=:"]+softmax', 2, True, False),
        ("layer.20:image+norm+logits+top5", 5, False, True),
        ("layer.20:image+head[lens]+norm+logits+top5+cols[-1]", 1, False, True),
        ("layer.12:image+head[sae]+max+top64", 64, True, True),
        ("layer.12:image+head[sae]+top64+mean", 64, True, False),
        ("projector+cols[-256..]+l2", 256, False, False),
        ("logprob:answer:mean", 1, True, False),
        ("layer.14.attention[last]:image", 32, False, False),
        ("layer.14.attention[generated]:image+sum", 32, True, False),
    ],
)
def test_a_chain_binds_and_is_written_as_it_is_read(catalog, tap, width, one_row, has_indices):
    (bound,) = catalog.bind([tap])
    column = bound.column
    assert (column.width, column.one_row, column.has_indices) == (width, one_row, has_indices)
    assert column.dtype == "float32" and parse_tap(column.tap) == bound.tap


@pytest.mark.parametrize(
    ("tap", "cause"),
    [
        ("final+logit", "unknown operation +logit"),
        ("final+top0", "unknown operation +top0"),
        ("final+top5:mean", "operations come last"),
        ("final+cols[Yes]", "with the quotes"),
        ("final+cols[1.5]", "write columns as"),
        ("final+cols[]", "write columns as"),
        ('final+logits+cols["\\ud83d"]', "not valid Unicode"),
        ("final+norm", "passed the final norm already"),
        ("layer.1+norm+norm", "passed the final norm already"),
        ("final+logits+logits", "+logits takes whole rows of the residual stream"),
        ("layer.1.q+logits", "+logits takes whole rows"),
        ("layer.1+cols[..4096]+norm", "+norm takes whole rows"),
        ("vision.1+norm", "+norm takes whole rows"),
        ("final+mean", "only one row to pool"),
        ("final:all:mean+max", "only one row to pool"),
        ("final:all+sum+sum", "only one row to pool"),
        ("final+top4097", "only 4096 columns"),
        ("final+cols[4096]", "only 4096 columns"),
        ("final+cols[9..3]", "selects none"),
        ('final+cols[" Yes"]', "+logits must come before"),
        ('final+logits+top5+cols[" Yes"]', "+logits must come before"),
        ('final+logits+cols[" Yes"]+softmax', "of one column"),
        ("logprob:all+l2", "of one column"),
        ("final+top1+l2", "of one column"),
        ("logprob:image", "no probability"),
        ("final+head[probe]", "--head probe=PATH"),
        ("vision.1+head[sae]", "takes 4096 columns, and gets 1024"),
        ("layer.1[last]", "vision.N.attention take [QUERIES]"),
        ("layer.1.attention[cls]", "does not apply"),
    ],
)
def test_a_senseless_chain(catalog, tap, cause):
    with pytest.raises(UsageError, match=re.escape(cause)):
        catalog.bind([tap])


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        *(
            (f"layer.1{rest}", "write it as")
            for rest in ("", "+add[2]", "+scale[T]", "+set[T,2]", "+add[T,x]")
        ),
        ("layer.1:all:mean+scale[2]", "write it as"),
        ("layer.1+scale[2]+scale[2]", "write it as"),
        ("layer.1+add[T,nan]", "finite"),
        ("layer.1+scale[1e39]", "finite"),
        ("layer.1:lats+scale[2]", "unknown tokens"),
        ("layer.32+scale[2]", "32 blocks"),
        ("layer.1.q+scale[2]", "cannot be edited"),
        ("logprob+scale[2]", "cannot be edited"),
        ("layer.1+add[V]", "--tensor V=FILE"),
        ("vision.1+add[T]", "a width of 1024"),
        ("layer.1.z+heads[1]+add[ROWS]+cols[0]", "write it as"),
        ("layer.1.z+heads[32]+scale[0]", "only 32 heads"),
        ("layer.1+heads[2]+scale[0]", "whole attention heads"),
        ("layer.1.mlp_act+cols[3,3]+scale[0]", "names a column twice"),
        ("layer.1.mlp_act+cols[3,4]+set[T]", "2 for the chosen columns, or 11008 for all"),
        ("layer.1+block", "attention[QUERIES]:KEYS+block"),
        ("layer.1.attention[text]+block", "the keys to hide"),
        ("vision.1.attention[cls]:patches+block", "the decoder's attention"),
        ("layer.1.attention[text,each]:image+block", "write it as"),
        ("layer.1.attention:image+block[2]", "write it as"),
        ("layer.1.attention:image+heads[40]+block", "only 32 heads"),
        ("layer.1+clamp[sae,1]", "write it as"),
        ("layer.1+clamp[sae,1,inf]", "finite"),
        ("layer.1+clamp[absent,1,8]", "--head absent=PATH"),
        ("layer.1+cols[..9]+clamp[sae,1,8]", "whole rows"),
        ("layer.1+ablate[ZERO]", "no direction"),
    ],
)
def test_a_wrong_edit(catalog, edit, cause):
    with pytest.raises(UsageError, match=re.escape(cause)):
        catalog.bind_edits([edit], TENSORS)


def test_only_edits_that_count_from_the_end_of_generation_are_refused(catalog):
    for place in ("layer.1:-2..", "layer.1:generated/..-1", "layer.1:last_step", "layer.1:sample3"):
        assert catalog.bind_edits([f"{place}+scale[2]"], {}, max_new_tokens=1)
        with pytest.raises(UsageError, match="where generation ends"):
            catalog.bind_edits([f"{place}+scale[2]"], {}, max_new_tokens=2)
    for place in ("layer.1:prompt/-2..", "layer.1:last", "layer.1:generated/1..", "projector:sample3"):
        assert catalog.bind_edits([f"{place}+scale[2]"], {}, max_new_tokens=2)


@pytest.mark.parametrize(
    "edit",
    [
        "embed+add[T]",
        "embed:1..+add[T,-1e-9]",
        "embed+set[T]",
        "embed+scale[1e+20]",
        'embed:match["a+b"]+scale[0]',
        "layer.1.z+heads[2,5]+cols[..3]+ablate[T]",
        "layer.1+clamp[sae,0,0]",
        "layer.1.attention[text]:image+heads[1]+block",
    ],
)
def test_an_edit_is_written_as_it_is_read(edit):
    assert parse_edit(str(parse_edit(edit))) == parse_edit(edit)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("absent.npy", "No such file"),
        ("pickle.pt", "a pickle is never read"),
        ("objects.npy", "Object arrays cannot be loaded"),
        ("two.safetensors", "holds a, b"),
        ("nan.npy", "must be finite"),
        (np.ones((1, 2, 3)), "[width] or [rows, width]"),
        ([], "[width] or [rows, width]"),
        ([[1], [1, 2]], "cannot read the tensor T"),
        ([10**400], "cannot read the tensor T"),
        ({"a": 1}, "cannot read the tensor T"),
    ],
)
def test_a_wrong_tensor_is_refused_only_if_an_edit_names_it(files, value, cause):
    np.save("objects.npy", np.array([{}]))
    save_file({"a": torch.ones(2), "b": torch.ones(2)}, "two.safetensors")
    with pytest.raises(UsageError, match=re.escape(cause)):
        named_tensors(["embed+add[T]"], {"T": value})
    assert named_tensors(["embed+scale[2]"], {"T": value}) == {}


class StartedError(Exception):
    """The route got as far as a cluster or an engine."""


@pytest.fixture
def attempt(model, files, monkeypatch, capfd):
    """Gives what a route says is wrong."""

    def start(*_, **__):
        raise StartedError

    for name in ("jobs.extraction.connect", "deployments.app.build_service"):
        monkeypatch.setattr(f"vlmtap.{name}", start)
    monkeypatch.setattr("vlmtap.local.thread.EngineThread.__init__", start)
    monkeypatch.setattr("vlmtap.deployments.app.connect", lambda **_: nullcontext())
    monkeypatch.setattr("vlmtap.deployments.app.cluster_has_gpus", lambda: False)
    monkeypatch.setattr("vlmtap.deployments.app.cluster_runs_bfloat16", lambda *_: False)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = {"extract": "photos out", "serve": f"--port {port}", "verify": "photos/a.png", "doctor": ""}

    def attempt(route, flags):
        words = shlex.split(flags)
        if route != "load":
            assert main([route, *arguments[route].split(), "--model", model, "-v", *words]) == 2
            return capfd.readouterr().err
        given = dict(zip(words[::2], words[1::2], strict=True))
        lists = {f"{name}s": given.get(f"--{name}") for name in ("tap", "edit")}
        maps = {
            f"{name}s": dict([given[flag].split("=")])
            for name in ("head", "tensor")
            if (flag := f"--{name}") in given
        }
        with pytest.raises(UsageError) as refusal:
            vlmtap.load(model, **lists, **maps)
        return str(refusal.value)

    return attempt


@pytest.mark.parametrize("route", ["extract", "serve", "load", "verify", "doctor"])
def test_every_route_refuses_before_the_model_loads(attempt, files, route):
    for flags, cause in {
        "--tap final+norm": "passed the final norm",
        """--tap 'final+logits+cols[" Yes"," Maybe"]'""": "' Maybe' is not one token",
        "--tap vision.0+head[h] --head h=probe.safetensors": "takes 256 columns",
        "--head h=pickle.pt": "a pickle is never read",
        "--edit layer.0+mul[2]": "write it as",
        "--edit layer.0.k+scale[2]": "cannot be edited",
        "--edit layer.0+add[T]": "no tensor 'T'",
        "--edit layer.0+add[T] --tensor T=short.npy": "a width of 256",
        "--edit layer.0+add[T] --tensor T=nan.npy": "must be finite",
    }.items():
        assert cause in attempt(route, flags)
    (files / "12").mkdir()
    (files / "probe.safetensors").rename("12/probe.safetensors")
    with pytest.raises(StartedError):
        attempt(route, "--tap final+head[h] --head h=12 --edit layer.0+add[T] --tensor T=ones.npy")


@pytest.mark.parametrize("route", ["extract", "verify", "doctor"])
def test_an_edit_that_would_fail_every_row_is_refused_once(attempt, route):
    assert "where generation ends" in attempt(route, "--edit layer.0:-1..+scale[2] --max-new-tokens 2")


def test_a_quantised_cache_has_no_attention_weights(attempt):
    assert "drop kv_cache_dtype" in attempt(
        "extract", "--tap layer.0.attention --engine-arg kv_cache_dtype=fp8"
    )
