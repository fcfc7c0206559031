"""`+block` and the weights of each query, from an edit's text to the record, against dense attention."""

import numpy as np
import pytest
import torch

from tests.actors.worker.simulation import PagedAttention, as_received
from vlmtap.actors.engine.record_builder import RecordBuilder
from vlmtap.actors.families.layout import ImageLayout, tiled
from vlmtap.actors.preprocess.layout import PromptLayout
from vlmtap.actors.worker import device, hooks
from vlmtap.actors.worker.recorder import Recorder
from vlmtap.actors.worker.tracker import BatchSegment, ColumnShard
from vlmtap.errors import BadRequestError, UsageError
from vlmtap.types.catalog import Catalog, Point
from vlmtap.types.request import Request
from vlmtap.types.settings import EditSettings, SamplingSettings

POINT, HEADS, SIZE, PROMPT, TOKENS, SCALE = "layer.0.attention", 4, 8, 13, 16, 0.4
IMAGE, TEXT, EVERY = [*range(2, 8)], [0, 1, *range(8, PROMPT)], [*range(TOKENS)]
CATALOG = Catalog("m", None, "float32", {POINT: Point(POINT, HEADS, True, units=HEADS, head_size=1)}, {})
# Each request's edits, with their heads, queries and keys.
REQUESTS = [
    {"[text]:image+block": (range(HEADS), TEXT[2:], IMAGE)},
    {},
    {":0+block": (range(HEADS), EVERY, [0]), "[last]:image/1,4+heads[3]+block": ([3], [PROMPT - 1], [3, 6])},
    {"[generated]:all+heads[0,2]+block": ([0, 2], EVERY[PROMPT:], EVERY)},
    {"[image]:image/3..+block": (range(HEADS), IMAGE, IMAGE[3:])},
]
STEPS = [(0, 2), (2, 9), (9, 13), (13, 14), (14, 15), (15, 16)]


def builder_for(key, edits, taps=("a=layer.0.attention[all,each]",), two_way=False):
    image = ImageLayout({"image_embeds": tiled(1, 2, 3)})
    layout = PromptLayout([0] * PROMPT, (image,), np.array(IMAGE), np.arange(0), [(2, 8)] * two_way)
    settings = EditSettings(edits=[POINT + edit for edit in edits])
    request = Request("row", "", sampling=SamplingSettings(max_new_tokens=4), edit_settings=settings)
    return RecordBuilder(
        key, request, CATALOG.bind(taps), layout, edits=CATALOG.bind_edits(settings.edits, {}, 4)
    )


def dense(queries, keys, values, blocks, soft_cap=None, window=None, two_way=False):
    """Return the weights `[heads, queries, keys]` and the outputs `[tokens, heads, head size]`."""
    keys, values = (rows.double().repeat_interleave(HEADS // rows.shape[1], 1) for rows in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", queries.double(), keys) * SCALE
    scores = (scores / soft_cap).tanh() * soft_cap if soft_cap else scores
    seen = torch.ones(TOKENS, TOKENS, dtype=torch.bool).tril()
    seen[2:8, 2:8] |= two_way
    seen = seen.triu(1 - (window or TOKENS)).repeat(HEADS, 1, 1)
    for heads, asking, asked in blocks:
        seen[np.ix_(heads, asking, asked)] = False
    weights = scores.masked_fill(~seen, -torch.inf).softmax(-1).nan_to_num()
    return weights.float(), torch.einsum("hqk,khd->qhd", weights, values).to(queries.dtype)


def run_rank(builders, queries, keys, values, plain, rank, ranks, options):
    """Return this rank's outputs, `[requests, tokens, its heads, head size]`."""
    queries, plain = (rows.chunk(ranks, 2)[rank] for rows in (queries, plain))
    keys, values = (rows.chunk(ranks, 2)[rank % rows.shape[2]] for rows in (keys, values))
    module, sent, outputs = PagedAttention(keys, values, HEADS // ranks, SCALE, **options), [], []
    recorder = Recorder({POINT: ColumnShard(rank, ranks)}, sent.append, attention_at=lambda _: module.layer)
    site = hooks.HookSite(POINT, module, 0, lambda args: args[:1], before=True, attends=True)
    hooks.attach_knockout(site, recorder.knockout)
    hooks.attach(site, recorder)
    for builder in builders:
        recorder.open(as_received(builder.capture_plan))
    for start, stop in STEPS:
        with recorder.step():
            count = stop - start
            recorder.expect(
                "tokens", [BatchSegment(n, n * count, start, count) for n in range(len(builders))]
            )
            flat = module(*(rows[:, start:stop].flatten(2).flatten(0, 1) for rows in (queries, plain)))
            outputs.append(flat.view(len(builders), count, -1, SIZE))
    for step_output in sent:
        assert not step_output.failures
        for tensor_info, row_range, rows in step_output.row_ranges():
            builders[row_range.key].add(tensor_info, row_range, rows)
    for key in range(len(builders)):
        recorder.close(key)
    assert not len(recorder.knockout)
    return torch.cat(outputs, 1)


@pytest.mark.parametrize("options", [{}, {"soft_cap": 1.5, "window": 7}, {"two_way": True, "window": 8}])
@pytest.mark.parametrize(
    ("ranks", "kv_heads", "slice_bytes", "dtype"),
    [(1, 2, 1 << 20, torch.float32), (2, 2, 1024, torch.float32), (2, 1, 1 << 20, torch.bfloat16)],
)
def test_blocks_equal_a_mask_and_leave_the_rest_alone(
    options, ranks, kv_heads, slice_bytes, dtype, monkeypatch
):
    monkeypatch.setattr(device, "SLICE_BYTES", slice_bytes)
    random = torch.Generator().manual_seed(0)
    queries, keys, values = (
        torch.randn(len(REQUESTS), TOKENS, heads, SIZE, generator=random).to(dtype)
        for heads in (HEADS, kv_heads, kv_heads)
    )
    inputs = list(zip(queries, keys, values, strict=True))
    plain = torch.stack([dense(*own, (), **options)[1] for own in inputs])
    builders = [builder_for(n, edits, two_way="two_way" in options) for n, edits in enumerate(REQUESTS)]
    outputs = torch.cat(
        [run_rank(builders, queries, keys, values, plain, rank, ranks, options) for rank in range(ranks)], 2
    )
    for builder, edits, own, output in zip(builders, REQUESTS, inputs, outputs, strict=True):
        weights, expected = dense(*own, edits.values(), **options)
        torch.testing.assert_close(output, expected)
        torch.testing.assert_close(builder.record([0] * 4, "").attention("a"), weights)
    assert torch.equal(outputs[1], plain[1])
    assert torch.equal(outputs[3][:, 1::2], plain[3][:, 1::2])


def test_the_rows_of_each_query_follow_the_length_of_the_answer():
    taps = ["a=layer.0.attention[generated,each]:image/1+heads[1,2]", "b=layer.0.attention[text]:image"]
    random, builder = torch.Generator().manual_seed(0), builder_for(0, (), taps)
    queries, keys, values = torch.randn(3, 1, TOKENS, HEADS, SIZE, generator=random)
    run_rank([builder], queries, keys, values, values, 0, 1, {})
    weights, record = dense(queries[0], keys[0], values[0], ())[0], builder.record([0] * 3, "")
    torch.testing.assert_close(record.attention("a"), weights[1:3, PROMPT : PROMPT + 2, 3:4])
    assert record.positions["a"].tolist() == [3, 3]
    assert builder.record([0], "").attention("a").shape == (2, 0, 0)
    with pytest.raises(UsageError, match="each"):
        record.attention("b")
    with pytest.raises(UsageError, match="a map for each query"):
        record.grid("a")


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ("[image]:last+block", "the tokens that attend go in the brackets"),
        ("[answer]:image+block", "selects no row"),
        ("[-2..]:image+block", "where generation ends"),
    ],
)
def test_a_block_that_would_do_nothing_or_cannot_be_placed_is_refused(edit, cause):
    with pytest.raises(BadRequestError, match=cause):
        builder_for(0, [edit])
