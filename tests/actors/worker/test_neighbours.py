"""Requests that share a step, each with its own kind of tap or edit."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.tiny.tokenizer import byte_tokenizer
from tests.verify.asking import CATALOG
from vlmtap.actors.planning.token_names import with_token_ids
from vlmtap.actors.protocol import CapturePlan, CaptureSpec, EditSpec
from vlmtap.actors.worker import attention, hooks
from vlmtap.actors.worker.editor import Editor
from vlmtap.actors.worker.recorder import Recorder
from vlmtap.actors.worker.tracker import BatchSegment, ColumnShard
from vlmtap.errors import BadRequestError
from vlmtap.taps.parser import Op


def packed(*positions):
    return np.array(positions, np.int64).tobytes()


def test_attention_on_one_key_beside_a_sum_over_keys():
    point, sent, cache = "layer.0.attention", [], torch.randn(4, 1, 8, 4)
    tables = attention.BlockTables(8, lambda key: np.array([key + 1]))
    layer = attention.AttentionLayer(
        2, 4, lambda blocks: cache[blocks].transpose(1, 2).flatten(2, 3), tables, 1.0, None, None
    )
    recorder = Recorder({point: ColumnShard()}, sent.append, attention_at=lambda _: layer)
    for key, wanted in enumerate([{"keys": packed(0)}, {"keys": packed(1, 2, 3), "sums_keys": True}]):
        recorder.open(CapturePlan(key, [CaptureSpec((point,), packed(4), (Op("mean"),), **wanted)], 4))
    with recorder.step():
        recorder.expect("tokens", [BatchSegment(0, 0, 0, 5), BatchSegment(1, 5, 0, 5)])
        recorder.observe(point, list, [torch.randn(10, 8)])
    assert not sent[0].failures


@torch.no_grad()
def test_an_edit_of_final_is_not_taken_for_a_broken_stream():
    sent, editor, block, norm = [], Editor({"final": 4}), nn.Linear(4, 4), nn.LayerNorm(4)
    recorder = Recorder({"layer.0": ColumnShard()}, sent.append, editor=editor)
    hooks.attach(hooks.HookSite("layer.0", block, 4, lambda rows: [rows]), recorder)
    hooks.attach_editor(hooks.HookSite("final", norm, 4, lambda rows: [rows]), editor)
    hooks.guard_residual_stream(block, norm, recorder)
    doubling, blobs = EditSpec("final", 0, 1, 2.0, 0.0, 0.0), [packed(*range(9)), bytes(16)]
    recorder.open(CapturePlan(0, [], None, False, [doubling], blobs))
    recorder.open(CapturePlan(1, [CaptureSpec(("layer.0",), packed(0))], 0))
    with recorder.step():
        recorder.expect("tokens", [BatchSegment(0, 0, 0, 9), BatchSegment(1, 9, 0, 1)])
        norm(block(torch.randn(10, 4)))
    sent[0].synchronize()
    assert not sent[0].failures


def test_a_token_past_the_output_head_never_reaches_the_ranks():
    tokenizer, taps = byte_tokenizer(), CATALOG.bind(['final+logits+cols["z"]'])
    (token,) = with_token_ids(taps, tokenizer, len(tokenizer))[0].ops[-1].args
    with pytest.raises(BadRequestError, match="the model's output head does not"):
        with_token_ids(taps, tokenizer, token)
