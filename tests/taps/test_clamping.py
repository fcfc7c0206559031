"""The engine's and the reference's `+clamp` against each library's decoding, and the engine that it gets."""

import pytest
import torch

from tests.taps.test_heads import DECODER, LENS, SCOPE, SPARSIFY, X, write
from vlmtap.actors.planning.plan import plan_engine
from vlmtap.errors import UsageError
from vlmtap.taps.heads import read_head
from vlmtap.types.settings import EditSettings, EngineSettings
from vlmtap.verify.edits import clamped_row

UNIT_ROWS = DECODER / DECODER.norm(dim=1, keepdim=True)
TOP_K = {"architecture": "topk", "k": 4}


@pytest.mark.parametrize(
    ("weights", "config", "decode"),
    [
        (LENS, {}, lambda latents: latents @ DECODER),
        (LENS, TOP_K | {"rescale_acts_by_decoder_norm": True}, lambda latents: latents @ UNIT_ROWS),
        (
            LENS,
            {"normalize_activations": "layer_norm"},
            lambda latents: latents @ DECODER * X.std(1, keepdim=True),
        ),
        (
            LENS,
            {"normalize_activations": "constant_norm_rescale"},
            lambda latents: latents @ DECODER * X.norm(dim=1, keepdim=True) / 6**0.5,
        ),
        (SPARSIFY, {"k": 4}, lambda latents: latents @ DECODER),
        (SCOPE, None, lambda latents: latents @ DECODER),
    ],
)
def test_a_row_moves_as_its_reconstruction_does(weights, config, decode, tmp_path):
    head = read_head("h", write(tmp_path, weights, config))
    latents = head(X)
    assert 0 < latents[:, 3].count_nonzero() < len(X)
    clamped = latents.index_fill(1, torch.tensor(3), 8)
    expected = X + decode(clamped) - decode(latents)
    torch.testing.assert_close(head.clamp(X, 3, 8), expected, atol=1e-4, rtol=0)
    by_reference = torch.stack([clamped_row(head, 3, 8, row) for row in X])
    torch.testing.assert_close(by_reference, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("folder", "weights", "config"),
    [
        ("a", LENS, {"architecture": "transcoder"}),
        ("a", SPARSIFY, {"k": 4, "transcode": True}),
        ("gemma-scope-2b-pt-transcoders", SCOPE, None),
        ("a", {"weight": DECODER}, None),
    ],
)
def test_heads_without_a_decoder_for_their_own_point(folder, weights, config, tmp_path):
    assert read_head("h", write(tmp_path / folder, weights, config)).shape().decoder_digest is None


def test_a_gpu_is_not_compiled_for_an_edit_that_no_slot_can_hold(model):
    def scope(edit, **engine_args):
        settings, edits = EngineSettings(model=model, engine_args=engine_args), EditSettings(edits=[edit])
        return plan_engine(settings, ["final"], False, gpu=True, edit_settings=edits).load_scope

    assert scope("layer.0.z+heads[1]+scale[0]").edit_slots == {"layer.0.z": 1}
    assert scope("layer.0.attention:0+block").compiled_points is None
    with pytest.raises(UsageError, match="drop the engine argument enforce_eager"):
        scope("layer.0.attention:0+block", enforce_eager=False)
