"""Edits of chosen columns, of subspaces and of an autoencoder's latent, on one rank and on two."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.actors.worker.simulation import as_received, on_ranks
from vlmtap.actors.engine.record_builder import RecordBuilder
from vlmtap.actors.preprocess.layout import PromptLayout
from vlmtap.actors.worker.editor import Editor, EditSlots, change_in_graph
from vlmtap.actors.worker.last_block import LastBlockPruner
from vlmtap.actors.worker.operations import Operations
from vlmtap.actors.worker.tracker import BatchSegment, ColumnShard
from vlmtap.errors import BadRequestError
from vlmtap.taps.heads import Head
from vlmtap.taps.shapes import OpSizes
from vlmtap.types.catalog import Catalog, EditCapacity, Point
from vlmtap.types.engine_info import EngineInfo
from vlmtap.types.fingerprint import fingerprint
from vlmtap.types.request import Request
from vlmtap.types.settings import EditSettings

POINT, ROWS, WIDTH = "layer.0.z", 6, 16
_noise = torch.randn(60, WIDTH, generator=torch.Generator().manual_seed(0))
H, T, ENCODER, DECODER, _ = _noise.split([ROWS, ROWS, 20, 20, 8])
SAE = Head(ENCODER, torch.zeros(20), threshold=torch.zeros(20), top=5, decoder=DECODER)
TENSORS = {
    "T": T,
    "NARROW": T[:, :8],
    "ONE": 9.0,
    "PAIR": [9.0, 9.0],
    "V": T[0],
    "PLANE": torch.stack([T[0], 1e-6 * T[1], T[0] - T[1]]),
}
POINTS = {
    POINT: Point(POINT, WIDTH, True, editable=True, units=4, head_size=4),
    "final": Point("final", WIDTH, True, editable=True),
}
HEADS = {"sae": SAE.shape(), "probe": replace(SAE, decoder=None).shape()}
CATALOG = Catalog("m", None, "float32", POINTS, {}, op_sizes=OpSizes(WIDTH, 9, HEADS))


def capture_plan_for(*edits):
    settings = EditSettings(edits=[POINT + edit for edit in edits], tensors=TENSORS).loaded()
    layout, bound = (
        PromptLayout([0] * ROWS, (), np.arange(0), np.arange(0)),
        CATALOG.bind_edits(settings.edits, settings.tensors),
    )
    builder = RecordBuilder(
        0, Request("row", "", edit_settings=settings), CATALOG.bind(["final"]), layout, edits=bound
    )
    return as_received(builder.capture_plan)


def edited(edits, ranks, in_graph=False):
    """Edit H in two steps, each time behind a neighbour's copy of the same rows."""

    def work(rank, join):
        width, results = WIDTH // ranks, []
        slots = EditSlots({POINT: len(edits)}, ROWS, 2 * ROWS, WIDTH, H.device) if in_graph else None
        editor = Editor(
            {POINT: width}, slots, {POINT: ColumnShard(rank, ranks)}, Operations({"sae": SAE}, join=join)
        )
        editor.open(capture_plan_for(*edits))
        for start in (0, 3):
            own = H[start : start + 3].chunk(ranks, 1)[rank]
            batch = torch.cat([own, own])
            editor.expect("tokens", [BatchSegment(1, 0, start, 3), BatchSegment(0, 3, start, 3)])
            if in_graph:
                change_in_graph([batch], slots.recipes, slots.choices[POINT])
            elif editor.is_active(POINT):
                editor.change(POINT, batch)
            assert not editor.check_row_counts(per_token=True)
            assert torch.equal(batch[:3], own)
            results.append(batch[3:])
        return torch.cat(results)

    return torch.cat(on_ranks(ranks, work), 1)


def with_columns(columns, values, rows=slice(None)):
    result = H.clone()
    result[rows, columns] = values
    return result


def without(rows, directions):
    return rows - rows @ torch.linalg.pinv(directions) @ directions


HEADS_3_0 = [12, 13, 14, 15, 0, 1, 2, 3]
ELEMENTWISE = [
    ([":last+heads[2]+scale[0]"], with_columns(slice(8, 12), 0, -1)),
    (["+cols[-1]+set[ONE]"], with_columns(15, 9.0)),
    (["+heads[3,0]+set[NARROW]"], with_columns(HEADS_3_0, T[:, :8])),
    (["+heads[3,0]+set[T]"], with_columns(HEADS_3_0, T[:, HEADS_3_0])),
    (["+add[T,2]"], H + 2 * T),
    (
        ["+heads[1..3]+cols[3,4]+add[PAIR]", "+cols[8]+scale[2]"],
        with_columns([7, 8], (H[:, 7:9] + 9) * torch.tensor([1, 2])),
    ),
]
OF_WHOLE_ROWS = [
    (["+ablate[V]"], without(H, T[:1])),
    (["+scale[2]", "+ablate[PLANE]", "+add[V]"], without(2 * H, T[:2]) + T[0]),
    (["+cols[6..11]+ablate[PLANE]"], with_columns(slice(6, 11), without(H[:, 6:11], T[:2, 6:11]))),
    (["+clamp[sae,7,8]"], H + (8 - SAE(H)[:, 7:8]) * DECODER[7]),
]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("edits", "expected"), ELEMENTWISE + OF_WHOLE_ROWS)
def test_an_eager_decoder(edits, expected, ranks):
    result = edited(edits, ranks)
    torch.testing.assert_close(result, expected)
    assert torch.equal(result[expected == H], H[expected == H])


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("edits", "expected"), ELEMENTWISE)
def test_the_slots_of_a_compiled_decoder(edits, expected, ranks):
    torch.testing.assert_close(edited(edits, ranks, in_graph=True), expected)


@pytest.mark.parametrize(
    "edit",
    ["final+ablate[PLANE]", "layer.0.z+ablate[V]", "final+clamp[sae,0,1]", "layer.0.attention:0+block"],
)
def test_a_compiled_engine_refuses_what_its_slots_cannot_express(edit):
    compiled = replace(CATALOG, edit_capacity=EditCapacity({POINT: 1, "final": 1}, 1))
    with pytest.raises(BadRequestError, match="enforce_eager=true"):
        compiled.bind_edits([edit], EditSettings(edits=[edit], tensors=TENSORS).loaded().tensors)


@pytest.mark.parametrize(("edit", "cause"), [("sae,20,1", "latents 0 to 19"), ("probe,0,1", "no decoder")])
def test_a_wrong_clamp(edit, cause):
    with pytest.raises(BadRequestError, match=cause):
        CATALOG.bind_edits([f"final+clamp[{edit}]"], {})


def test_a_streams_fingerprint_covers_a_heads_decoder():
    other = replace(
        CATALOG, op_sizes=OpSizes(WIDTH, 9, HEADS | {"sae": replace(SAE, decoder=-DECODER).shape()})
    )
    assert len({fingerprint(EngineInfo(one, {}, (), 99, True, 16, 1)) for one in (CATALOG, other)}) == 2


def test_a_store_records_the_decoder_of_a_clamped_head():
    other = replace(CATALOG, op_sizes=OpSizes(WIDTH, 9, {"sae": replace(SAE, decoder=-DECODER).shape()}))
    recorded = [one.recorded(["final"], ["final+clamp[sae,1,2]"], {}) for one in (CATALOG, other)]
    assert recorded[0] != recorded[1]
    assert CATALOG.recorded(["final+head[sae]"], [], {}) == other.recorded(["final+head[sae]"], [], {})


def test_an_edit_inside_the_last_mlp_keeps_all_of_its_rows():
    def rows_run(inner_points):
        pruner, mlp = LastBlockPruner(inner_points), torch.nn.Identity()
        pruner.install(mlp)
        pruner.open(capture_plan_for("+scale[0]"))
        pruner.expect([BatchSegment(0, 0, 0, ROWS)])
        mlp(H)
        return ROWS - pruner.rows_saved

    assert (rows_run(set()), rows_run({POINT})) == (1, ROWS)
