"""Indices, `match`, `box`, `+heads`, merging, the compact forms and `add_head`, on any engine."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from tests.engine.harness import TOLERANCE, ask
from tests.tiny import picture
from vlmtap.errors import BadRequestError
from vlmtap.verify.checks import check_record, with_head_inputs

CAT = picture(400, 300, seed=21)
PROMPT = "A cat? Is this a cat or a dog?"


def named(chains):
    return [f"t{n}={chain}" for n, chain in enumerate(chains)]


def check_selections(running):
    chains = [
        "final:7",
        "final:-1",
        "layer.1:image/3,7,-1",
        "final:generated/0,2",
        'layer.0:match["cat"]',
        'final:match["a dog"]/before:mean',
        "layer.1:box[0,0,0.5,0.5]",
        "vision.1:box[0.4,0.2,0.9,0.3]",
        'layer.1.attention[match["cat"]/-1]:box[0.5,0.5,1,1]',
        "layer.1.q:text+heads[3,0]",
        "layer.1.k:last+heads[-1..]",
    ]
    edits = [
        "layer.0:box[0.2,0,0.6,0.5]+scale[0]",
        'layer.1:match["dog"]+scale[2]',
        "embed:image/3,7,9+scale[-1]",
    ]
    plain = ask(named(chains), CAT, prompt=PROMPT, max_new_tokens=4)
    running.check(plain, ask(named(chains), CAT, prompt=PROMPT, max_new_tokens=4, edits=edits))
    for wrong in (ask(["final:image/576"], CAT), ask(["final"], CAT, edits=["embed:image/0,576+scale[0]"])):
        with pytest.raises(BadRequestError, match="576 is out of range"):
            running.extract(wrong)


def check_storage_ops(running):
    chains = ["final:image+l2+merge3+int8", "layer.1:all+bits", "final:last+half", "layer.0:text+top8+int8"]
    catalog = running.engine.info.catalog
    request = ask(with_head_inputs(named(chains), catalog), CAT, max_new_tokens=3)
    (record,) = running.extract(request)
    assert record.features["t0"].shape == (192, 256) and record.features["t2"].dtype == torch.float16
    comparisons = check_record(record, request, catalog, lambda _: running.reference)
    wrong = [one for one in comparisons if not one.ok]
    assert not wrong, wrong


def check_add_head(running, folder):
    weight = torch.randn(5, 256, generator=torch.Generator().manual_seed(0)) / 16
    save_file({"weight": weight}, folder / "added.safetensors")
    taps = ["rows=layer.1:all", "x=layer.1:all+head[added]", "late=final:generated+mean+head[added]"]
    request = ask([*taps, "mean=final:generated+mean"], CAT, max_new_tokens=3)
    with pytest.raises(BadRequestError, match="no head 'added'"):
        running.extract(request)
    running.run(running.engine.add_head("added", folder / "added.safetensors"))
    for record in running.extract(request, replace(request, id="neighbour")):
        for result, rows in (("x", "rows"), ("late", "mean")):
            expected = record.features[rows] @ weight.T
            torch.testing.assert_close(record.features[result], expected, atol=TOLERANCE, rtol=0)
