"""Edits that select nothing, and edits that change nothing."""

import numpy as np
import pytest
import torch

from vlmtap.actors.engine.record_builder import RecordBuilder
from vlmtap.actors.families.layout import ImageLayout, unplaced
from vlmtap.actors.preprocess.layout import PromptLayout
from vlmtap.actors.worker.editor import Editor, EditSlots, change_in_graph
from vlmtap.actors.worker.tracker import BatchSegment
from vlmtap.errors import BadRequestError
from vlmtap.types.catalog import Catalog, Point
from vlmtap.types.request import Request
from vlmtap.types.settings import EditSettings, SamplingSettings

ROWS, WIDTH = 6, 64
POINTS = {
    "layer.0": Point("layer.0", WIDTH, per_token=True, editable=True),
    "projector": Point("projector", WIDTH, per_token=False, editable=True),
}
CATALOG = Catalog("model", None, "bfloat16", POINTS, {})


def capture_plan_for(edit, tensors=None, image=True, new_tokens=0, **options):
    images = (ImageLayout({"image_embeds": unplaced(2), "projector": unplaced(2)}),) * image
    layout = PromptLayout([0] * ROWS, images, np.arange(2 * image), np.arange(0))
    edit_settings = EditSettings(edits=[edit], tensors=tensors or {}).loaded()
    request = Request(
        "row", "", sampling=SamplingSettings(max_new_tokens=new_tokens), edit_settings=edit_settings
    )
    edits = CATALOG.bind_edits(edit_settings.edits, edit_settings.tensors, new_tokens)
    return RecordBuilder(0, request, CATALOG.bind(["layer.0"]), layout, edits=edits, **options).capture_plan


@pytest.mark.parametrize("default_edits", [False, True])
@pytest.mark.parametrize("place", ["layer.0:60..", "layer.0:answer", "layer.0:image/5..", "projector:cls"])
def test_an_edit_that_selects_no_row_fails_by_name(place, default_edits):
    with pytest.raises(BadRequestError, match=rf"edit '{place}\+scale\[0.0\]' selects no row"):
        capture_plan_for(f"{place}+scale[0]", default_edits=default_edits)


@pytest.mark.parametrize("edit", ["layer.0:image+scale[0]", "projector+scale[0]"])
def test_only_an_engines_default_edits_pass_over_a_request_with_no_image(edit):
    with pytest.raises(BadRequestError, match="the request has no image"):
        capture_plan_for(edit, image=False)
    assert capture_plan_for(edit, image=False, default_edits=True).changes == []


def test_a_selection_of_generated_tokens_may_be_empty():
    assert capture_plan_for("layer.0:generated+scale[0]", new_tokens=1).changes == []


def test_the_rows_before_generated_ones_cannot_be_edited():
    with pytest.raises(BadRequestError, match="where generation ends"):
        capture_plan_for("layer.0:generated/before+scale[0]", new_tokens=3)


def edited(terms, edit, tensors, in_graph):
    terms = [term.clone() for term in terms]
    slots = EditSlots({"layer.0": 1}, ROWS, ROWS, WIDTH, torch.device("cpu")) if in_graph else None
    editor = Editor({"layer.0": WIDTH}, slots)
    editor.open(capture_plan_for(edit, tensors))
    editor.expect("tokens", [BatchSegment(0, 0, 0, ROWS)])
    if in_graph:
        in_graph(terms, slots.recipes, slots.choices["layer.0"])
    else:
        editor.change("layer.0", *terms)
    return torch.stack(terms)


def compiled_change(*arguments):
    torch.compile(change_in_graph, fullgraph=True)(*arguments)


@pytest.mark.parametrize(
    "in_graph", [None, change_in_graph, pytest.param(compiled_change, marks=pytest.mark.full)]
)
def test_a_value_that_an_edit_leaves_as_it_is_keeps_both_of_its_terms(in_graph):
    terms = torch.randn(2, ROWS, WIDTH, generator=torch.Generator().manual_seed(0)).bfloat16()
    own, one_column = terms[0] + terms[1], torch.eye(WIDTH)[0]
    assert not torch.equal(own.float(), terms.float().sum(0))  # The next norm takes the second.
    for change in ("scale[1]", "add[ONE,0]", "set[OWN]"):
        assert torch.equal(
            edited(terms, f"layer.0+{change}", {"OWN": own, "ONE": one_column}, in_graph), terms
        )

    result = edited(terms, "layer.0+ablate[ONE]", {"ONE": one_column}, in_graph)
    assert torch.equal(result[..., 1:], terms[..., 1:]) and not result[..., 0].any()
    assert torch.equal(edited(terms, "layer.0+cols[0]+scale[0]", {}, in_graph), result)
