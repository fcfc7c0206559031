"""Refusals that must tell a new user what to write, and the spellings that stores record."""

import pytest
from transformers import LlavaConfig, OPTConfig

from tests.taps.test_parser import catalog_of
from vlmtap.cli.taps import point_table
from vlmtap.errors import UsageError
from vlmtap.taps.parser import Op, parse_tap


@pytest.fixture(scope="module")
def llava():
    return catalog_of(LlavaConfig(), "LlavaForConditionalGeneration")


@pytest.mark.parametrize(
    "edit", ["layer.3.attention[last]:image+scale[0]", "layer.8..16.attention+scale[0]", "layer.-1.attention"]
)
def test_an_edit_of_attention_weights_names_what_can_be_edited(llava, edit):
    with pytest.raises(UsageError, match=r"attention weights can only be blocked.*layer\.N\.z"):
        llava.bind_edits([edit], {})


def test_a_refused_edit_lists_the_points_of_this_model(llava):
    with pytest.raises(UsageError, match=r"you can edit vision\.N, .*layer\.N\.mlp_act, layer\.N\.z, final$"):
        llava.bind_edits(["layer.1.q+scale[2]"], {})
    with pytest.raises(UsageError, match=r"you can edit embed, final$"):
        catalog_of(OPTConfig(), "OPTForCausalLM").bind_edits(["layer.1+scale[2]"], {})


@pytest.mark.parametrize("part", ["norm1", "attn", "norm2", "mlp"])
def test_the_parts_of_a_tower_block_are_points(llava, part):
    assert llava.bind([f"vision.5.{part}"])[0].point.name == f"vision.5.{part}"
    assert f"vision.N.{part}" in [row[0] for row in point_table(llava)]


@pytest.mark.parametrize(
    "name", ["layer.5.gate", "layer.5.up", "layer.5.gate_act", "layer.5.input_layernorm"]
)
def test_a_point_that_needs_its_module_path_is_given_that_path(llava, name):
    with pytest.raises(UsageError, match="write its module path, ") as refusal:
        llava.bind([name])
    assert llava.bind([str(refusal.value).rpartition(" ")[2]])[0].point.name == name


def test_a_head_given_as_a_file_is_told_to_take_a_name():
    with pytest.raises(UsageError, match=r"a name, not a file.*--head NAME=PATH"):
        parse_tap("final+head[enc.safetensors]")


@pytest.mark.parametrize(
    ("text", "name", "dtype"),
    [
        ("final:image:mean", "final_image_mean", "float32"),
        ("final:image+mean", "final_image_mean", "float32"),
        ("final:image:max+l2", "final_image_max_l2", "float32"),
        ("final:image+l2", "final_image_l2", "bfloat16"),
        ("final:image+l2+l2", "final_image_l2_l2", "float32"),
    ],
)
def test_a_column_keeps_the_spelling_of_its_tap(llava, text, name, dtype):
    column = llava.bind([text])[0].column
    assert (column.tap, column.name, column.dtype) == (text, name, dtype)


def test_a_pool_and_l2_are_operations_however_they_are_spelt():
    for text in ("final:all:mean+l2", "final:all+mean+l2"):
        assert parse_tap(text).ops == (Op("mean"), Op("l2"))
