"""What a request's taps and edits cost, at the sizes of SmolVLM-256M, and the work that chains share."""

import numpy as np
import pytest
import torch

from tests.actors.worker.step_outputs import deliver
from vlmtap.actors.engine.limits import check_edit_arrays, check_limits
from vlmtap.actors.engine.record_builder import RecordBuilder
from vlmtap.actors.preprocess.layout import PromptLayout
from vlmtap.actors.worker.operations import Operations, OutputHead
from vlmtap.actors.worker.recorder import Recorder
from vlmtap.actors.worker.tracker import BatchSegment, ColumnShard
from vlmtap.errors import TooLargeError
from vlmtap.taps.shapes import HeadShape, OpSizes
from vlmtap.types.catalog import Catalog, Point
from vlmtap.types.engine_info import EngineInfo, Limits
from vlmtap.types.request import Request
from vlmtap.types.settings import EditSettings, SamplingSettings

LIMITS = Limits(max_feature_bytes=64 << 20, max_tap_cost=2)
HEADS = {"sae": HeadShape(576, 65536, "encoder", decoder_digest="decoder")}
TENSORS = {"T": np.eye(576, dtype=np.float32)}


def catalog(width=576, vocabulary=49280):
    points = [
        Point(name, width, True, editable=True) for name in ("final", *(f"layer.{n}" for n in range(30)))
    ]
    points += [Point(f"layer.{n}.attention", 9, True, head_size=1) for n in range(30)] + [
        Point("logprob", 1, True)
    ]
    by_name = {point.name: point for point in points}
    return Catalog(
        "model", None, "float32", by_name, {"layer": 30}, op_sizes=OpSizes(width, vocabulary, HEADS)
    )


def assemble(taps, tokens, new_tokens=0, edits=(), **sizes):
    layout = PromptLayout([0] * tokens, (), np.arange(0), np.arange(0))
    sampling, settings = (
        SamplingSettings(max_new_tokens=new_tokens),
        EditSettings(edits=edits, tensors=TENSORS),
    )
    request, known = Request("row", "", sampling=sampling, edit_settings=settings), catalog(**sizes)
    return RecordBuilder(0, request, known.bind(taps), layout, edits=known.bind_edits(edits, TENSORS))


def check(*arguments):
    check_limits(assemble(*arguments), LIMITS, EngineInfo(catalog(), {}, (), 8192, True, 16, 1))


@pytest.mark.parametrize(
    "taps",
    [
        [f"final:all+logits+top{k}" for k in range(1, 25)],
        ["layer.*:all+norm+logits+top1"],
        ["final:all+logits" + "+softmax" * 100 + "+mean"],
        [f"logprob:{n}..+sum" for n in range(24)],
        ["layer.*.attention[all]:all+sum"],
    ],
)
def test_a_small_request_for_much_work_is_refused(taps):
    with pytest.raises(TooLargeError, match=r"as much work as .* prompts of 8192 tokens"):
        check(taps, 8000)


@pytest.mark.parametrize(
    ("taps", "tokens", "new_tokens"),
    [
        (["final:all+logits+top5", "final:all+logits+top1", "logprob:all"], 8000, 0),
        (["layer.*:..832+norm+logits+softmax+top5"], 900, 0),
        (["layer.*:all+norm+logits+cols[3,7]", "layer.*:all:mean"], 8000, 0),
        (["layer.*.attention[generated]:all+sum"], 1000, 200),
        (["final:generated+logits+softmax+mean"], 100, 8000),
    ],
)
def test_ordinary_requests_pass(taps, tokens, new_tokens):
    check(taps, tokens, new_tokens)


@pytest.mark.parametrize(
    ("edits", "tokens", "new_tokens"),
    [
        (["layer.*.attention:0+block"], 8000, 0),
        (["layer.*.attention[generated]:0+block"], 10, 8000),
        (["layer.*+clamp[sae,3,8]"], 8000, 0),
    ],
)
def test_edits_count_as_work(edits, tokens, new_tokens):
    with pytest.raises(TooLargeError, match=r"edits are as much work as .* prompts of 8192 tokens"):
        check(["final"], tokens, new_tokens, edits)


@pytest.mark.parametrize(
    "edits",
    [
        ["layer.*.attention:0+block"],
        [f"layer.*.attention:{head}+heads[{head}]+block" for head in range(8)],
        ["layer.*+ablate[T]", "layer.12+clamp[sae,3,8]"],
    ],
)
def test_ordinary_edits_pass(edits):
    check(["final"], 1500, 500, edits)


def test_the_arrays_that_edits_make_of_one_tensor_are_bounded():
    known, tensors = catalog(width=4096), {"T": np.ones((1024, 4096), np.float32), "FEW": np.ones((1024, 2))}
    check_edit_arrays(
        known.bind_edits(["layer.*+ablate[T]", "layer.*:..1024+add[T]"], tensors), tensors, LIMITS
    )
    for edit in ("final+cols[{},-1]+ablate[FEW]", "final:..1024+cols[{}..]+set[T]"):
        bound = known.bind_edits([edit.format(first) for first in range(20)], tensors)
        check_edit_arrays(bound, tensors, Limits())
        with pytest.raises(TooLargeError, match="these edits need"):
            check_edit_arrays(bound, tensors, LIMITS)


def test_the_positions_of_each_query_count_in_a_reply():
    with pytest.raises(TooLargeError, match="on a reply's size"):
        check(["layer.0.attention[all,each]+heads[0]"], 4000)
    check(["layer.0.attention[all,each]+heads[0]"], 1500)


def test_generated_rows_that_are_pooled_travel_before_they_become_logits():
    builder = assemble(["final:generated+logits+softmax+mean"], 100, 1001)
    assert (builder.record_bytes, builder.feature_bytes) == (4 * 49280, 4 * 576 * 1000)


def test_rows_that_wait_to_be_pooled_have_a_limit_of_their_own():
    with pytest.raises(TooLargeError, match="before they are pooled"):
        check([f"layer.*:generated/{n}..:mean" for n in range(3)], 100, 8000)


def test_chains_that_start_alike_compute_their_logits_once():
    chains = {"a": "+top2", "b": "+softmax+mean", "c": "+logsoftmax+cols[3]", "d": ""}
    builder = assemble(
        [f"{name}=final:all+logits{rest}" for name, rest in chains.items()], 5, width=8, vocabulary=11
    )
    weight, rows = torch.randn(16, 8, generator=torch.Generator().manual_seed(0)).split([11, 5])
    projections, step_outputs = [], []
    head = OutputHead(weight, None, 0, 11, 1, None, lambda logits: projections.append(logits) or logits)
    recorder = Recorder({"final": ColumnShard()}, step_outputs.append, Operations(output=head))
    recorder.open(builder.capture_plan)
    with recorder.step():
        recorder.expect("tokens", [BatchSegment(0, 0, 0, 5)])
        recorder.record("final", rows)
    deliver(step_outputs[0], builder)
    logits = rows @ weight.T
    expected = [logits.topk(2).values, logits.softmax(1).mean(0), logits.log_softmax(1)[:, 3:4], logits]
    torch.testing.assert_close(builder.record([], "").features, dict(zip(chains, expected, strict=True)))
    assert len(projections) == 1
