"""Engines that are compiled or cut short give the same rows."""

import pytest

from tests.engine import questions, tap_language
from tests.engine.harness import ON_GPU, ask, running_engine
from tests.tiny import build, picture
from vlmtap.errors import BadRequestError

pytestmark = [pytest.mark.engine, pytest.mark.gpu]

CAT, DOG = picture(400, 300, seed=1), picture(120, 500, seed=2)
COMPILED = {"enforce_eager": False, "max_num_batched_tokens": 256}
EVERY_POINT = [
    *(f"{point}:all" for point in ("embed", "layer.*", "final")),
    *(f"layer.1.{part}:all" for part in ("attn", "mid", "mlp", "mlp_act", "q", "k", "v", "z")),
    "language_model.layers.0.mlp.act_fn:all",
    "layer.*.attention",
]
OTHER_POINTS = ["layer.0.k:all", "final:all"]


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return build("llava", tmp_path_factory.mktemp("llava"), layers=2)


@pytest.fixture(scope="module", autouse=True)
def compile_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_CACHE_ROOT", str(tmp_path_factory.mktemp("compiled")))
        yield


def run_compiled(model, taps, **layout):
    """Checks parity, and says for each rank whether its graph was compiled or loaded."""
    if taps is EVERY_POINT:
        layout |= {"heads": questions.write_heads(model.parent), "edit_settings": questions.DECLARED_EDITS}
    with running_engine(model, taps=taps, engine_args=COMPILED, **layout) as running:
        if taps is EVERY_POINT:
            questions.check_operations(running)
            tap_language.check_selections(running)
            tap_language.check_add_head(running, model.parent)
            questions.check_logprobs_and_attention(running)
            questions.check_edits(running)
            with pytest.raises(BadRequestError, match=r"room for 1 edits of embed, not 2"):
                running.extract(ask(taps, edits=["embed+scale[2]"] * 2))
            with pytest.raises(BadRequestError, match=r"is compiled.*enforce_eager=true"):
                running.extract(ask(taps, edits=["layer.0.attention:0+block"]))
        asked = [*taps, "final:generated:mean", "vision.1", "projector"]
        for _ in range(2):
            running.check(ask(asked, CAT, max_new_tokens=4), ask(asked, DOG, prompt="And this one?"))
        with pytest.raises(BadRequestError, match=r"is compiled.*start it with this --tap"):
            running.extract(ask(["layer.0.q"]))
        return {(rank["graphs_compiled"], rank["graphs_loaded"]) for rank in running.stats()["ranks"]}


def test_a_compiled_graph_is_cached_for_its_own_points(llava):
    starts = [run_compiled(llava, taps) for taps in (OTHER_POINTS, EVERY_POINT, OTHER_POINTS)]
    assert starts == [{(1, 0)}, {(1, 0)}, {(0, 1)}]


@pytest.mark.full
def test_compiled_on_two_ranks(llava):
    assert run_compiled(llava, EVERY_POINT, tensor_parallel=2) == {(1, 0)}


@pytest.mark.full
def test_compiled_on_two_ranks_from_a_warm_cache(llava):
    starts = [run_compiled(llava, taps, tensor_parallel=2) for taps in (OTHER_POINTS, EVERY_POINT) * 2]
    assert starts[0] == {(1, 0)}
    assert starts[2:] == [{(0, 1)}] * 2


@pytest.mark.full
def test_compiled_with_async_scheduling(llava):
    assert run_compiled(llava, EVERY_POINT, overlap=True) == {(1, 0)}


@pytest.mark.parametrize(
    ("family", "taps", "refused", "layout"),
    [
        ("llava", ["layer.1:all", "layer.0.v:image:mean", "projector"], "layer.2", {}),
        ("llava", ["vision.0"], "projector", {}),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [
                ("llava", ["layer.2:all", "layer.0:all"], "final", {"pipeline_parallel": 2}),
                ("llava", ["projector", "image_embeds"], "embed", {"tensor_parallel": 2, "overlap": True}),
                ("idefics3", ["vision.0"], "vision.1", {}),
                ("internvl_hf", ["vision.0"], "vision.1", {}),
                ("qwen2_5_vl", ["vision.0"], "vision.1", {}),
                ("qwen3_vl", ["vision.0"], "vision.1", {}),
                ("qwen3_vl", ["layer.0:all"], "layer.1", {}),
            ]
        ),
    ],
)
def test_an_engine_cut_short(family, taps, refused, layout, tmp_path):
    with running_engine(build(family, tmp_path), taps=taps, **layout) as running:
        for _ in range(2):
            running.check(ask(taps, CAT), ask(taps, DOG))
        with pytest.raises(BadRequestError, match="that its taps need"):
            running.extract(ask([refused], CAT))
        with pytest.raises(BadRequestError, match="cannot generate"):
            running.extract(ask(taps, CAT, max_new_tokens=1))

        loaded = sum(rank["decoder_blocks"] for rank in running.stats()["ranks"])
        ranks = layout.get("tensor_parallel", 1)
        assert loaded == ranks * max(running.plan.load_scope.decoder_blocks, 1) < ranks * 4
        if not ON_GPU and running.plan.load_scope.compiled_points is None:
            assert running.on_ranks("shortcuts")[0] == {
                "norm": "vlmtap_cpu",
                "activations": True,
                "packed": True,
                "no logits": True,
            }


@pytest.mark.full
def test_qwen3_vl_on_two_stages_with_a_shallow_tap(tmp_path):
    taps = ["layer.0:all", "layer.1:all"]
    with running_engine(build("qwen3_vl", tmp_path, layers=6), taps=taps, pipeline_parallel=2) as running:
        running.check(ask(taps, CAT), ask(taps, DOG))
        assert [rank["decoder_blocks"] for rank in running.stats()["ranks"]] == [2, 2]
