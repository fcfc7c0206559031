import re

import pytest
from transformers import LlamaConfig, LlavaConfig, OPTConfig

from vlmtap.actors.families import find_family
from vlmtap.actors.planning.catalog import build_catalog
from vlmtap.errors import UsageError


def catalog_of(config, architecture):
    config.architectures = [architecture]
    return build_catalog(find_family(config), "model", None, "bfloat16", {})


@pytest.fixture(scope="module")
def llava():
    """transformers' default LLaVA has the sizes of LLaVA-1.5-7B."""
    return catalog_of(LlavaConfig(), "LlavaForConditionalGeneration")


@pytest.mark.parametrize(
    ("tap", "name", "point", "width", "dtype"),
    [
        ("final", "final_last", "final", 4096, "float32"),
        ("layer.-2:image:mean", "layer_m2_image_mean", "layer.30", 4096, "float32"),
        ("final:text/1..", "final_text_1", "final", 4096, "bfloat16"),
        ("final+l2", "final_last_l2", "final", 4096, "float32"),
        ("x=layer.3.mlp_act:all", "x", "layer.3.mlp_act", 11008, "bfloat16"),
        ("vision.-1", "vision_m1_all", "vision.23", 1024, "bfloat16"),
        ("language_model.norm", "language_model_norm_last", "final", 4096, "float32"),
        ("x=language_model.model.layers.-1.mlp.act_fn", "x", "layer.31.mlp_act", 11008, "float32"),
        ("x=model.language_model.layers.0.mlp.act_fn", "x", "layer.0.gate_act", 11008, "float32"),
        ("x=multi_modal_projector", "x", "projector", 4096, "bfloat16"),
    ],
)
def test_a_tap_binds(llava, tap, name, point, width, dtype):
    (bound,) = llava.bind([tap])
    assert (bound.column.name, bound.point.name, bound.column.width) == (name, point, width)
    assert bound.column.dtype == dtype


def test_ranges_give_one_column_for_each_block(llava):
    assert len(llava.bind(["layer.*"])) == 32
    assert [tap.column.name for tap in llava.bind(["layer.8..10.q", "top=layer.-1.."])] == [
        "layer_8_q_last",
        "layer_9_q_last",
        "top_31",
    ]
    assert [tap.point.name for tap in llava.bind(["layer.30...mlp", "layer...1"])] == [
        "layer.30.mlp",
        "layer.31.mlp",
        "layer.0",
    ]


@pytest.mark.parametrize(
    ("taps", "cause"),
    [
        (["fianl"], "did you mean final"),
        (["layer.0.gate_act"], "no such point"),
        (["layer.32"], "32 blocks"),
        (["layer.-33"], "32 blocks"),
        (["layer.9..3"], "selects none"),
        (["final:mean"], "final:all:mean"),
        (["final:lats"], "unknown tokens 'lats'"),
        (["final:all:sum"], "unknown pool"),
        (["final:cls"], "does not apply"),
        (["vision.0:last"], "does not apply"),
        (["final", "final:last"], "both named 'final_last'"),
        (["ID=final"], "a column of the store"),
        (["_x=final"], "starts with a letter"),
        (["lm_head"], "tap final instead"),
        (["language_model.model.layers.0.self_attn.qkv_proj"], "number of ranks"),
        ([""], "[NAME=]POINT"),
        ([], "at least one"),
    ],
)
def test_a_wrong_tap_is_refused_with_its_cause(llava, taps, cause):
    with pytest.raises(UsageError, match=re.escape(cause)):
        llava.bind(taps)


def test_other_models_say_what_they_lack():
    with pytest.raises(UsageError, match="text model"):
        catalog_of(LlamaConfig(), "LlamaForCausalLM").bind(["projector"])
    with pytest.raises(UsageError, match=r"tap embed, layer\.N or final"):
        catalog_of(OPTConfig(), "OPTForCausalLM").bind(["layer.0.mid"])
    with pytest.raises(UsageError, match="no family file"):
        catalog_of(LlavaConfig(), "SomeNewModel").bind(["vision.0"])
