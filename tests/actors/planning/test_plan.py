"""What is refused before an engine starts."""

import asyncio
import json
import os
from importlib import metadata
from types import SimpleNamespace

import joblib
import pytest
import torch
import transformers as hf

from tests.actors.checkpoints import cases
from tests.tiny import build, picture
from tests.tiny.tokenizer import byte_tokenizer
from vlmtap.actors import families
from vlmtap.actors.engine import Engine
from vlmtap.actors.engine.first_use_check import refuse_unverifiable
from vlmtap.actors.engine.record_builder import RecordBuilder
from vlmtap.actors.engine.self_test import SelfTest
from vlmtap.actors.planning import hardware
from vlmtap.actors.planning.plan import plan_engine
from vlmtap.actors.preprocess.pool import preparer_count
from vlmtap.actors.preprocess.prompt_processor import PromptProcessor
from vlmtap.cli import main
from vlmtap.errors import BadRequestError, UsageError
from vlmtap.types.request import Request
from vlmtap.types.settings import EngineSettings, take_settings


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    model = str(build("llava", tmp_path_factory.mktemp("llava")))

    def plan(taps=None, generate=False, gpu=False, **settings):
        return plan_engine(EngineSettings(model=model, **settings), taps, generate, gpu=gpu)

    return plan


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tensor_parallel": 3}, "3 tensor-parallel ranks cannot share; use 1 or 2"),
        ({"pipeline_parallel": 5}, "too few for 5 stages"),
        ({"engine_args": {"speculative_config": {"method": "ngram"}}}, "cannot follow speculative decoding"),
        ({"engine_args": {"enforce_eager": False}}, "declare them with --tap"),
        ({"engine_args": {"tensor_parallel_size": 2}}, "use --tensor-parallel"),
        ({"engine_args": {"max_model_len": "long"}}, "positive whole number"),
        ({"processor_args": {"do_image_spliting": False}}, "no argument do_image_spliting"),
    ],
)
def test_wrong_settings(plan, settings, cause):
    with pytest.raises(UsageError, match=cause):
        plan(**settings)


def test_another_vllm_release_is_refused_by_name(plan, monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda package: "0.35.0")
    with pytest.raises(UsageError, match=r"cannot follow vllm 0\.35\.0"):
        plan()


def test_the_tower_is_built_as_deep_as_its_taps(plan):
    assert [plan(taps).load_scope.vision_blocks for taps in (None, ["final"], ["vision.-1"])] == [4, 3, 4]
    with pytest.raises(UsageError, match="loaded only the 3 tower blocks"):
        plan(["final"]).info.catalog.bind(["vision.-1"])


@pytest.mark.parametrize(
    ("taps", "settings", "blocks", "tower_stop"),
    [
        (None, {}, 4, None),
        (["final"], {}, 4, None),
        (["layer.-3.q", "embed"], {}, 2, None),
        (["embed"], {}, 1, None),
        (["projector", "vision.0"], {}, 0, None),
        (["vision.1"], {}, 0, 2),
        (["vision.1"], {"generate": True}, 4, None),
        (["vision.1"], {"pipeline_parallel": 2}, 2, None),
    ],
)
def test_the_decoder_runs_as_deep_as_its_taps(plan, taps, settings, blocks, tower_stop):
    planned = plan(taps, **settings)
    assert (planned.load_scope.decoder_blocks, planned.load_scope.tower_stop) == (blocks, tower_stop)
    assert planned.info.can_generate == (blocks == 4)


def test_a_gpu_compiles_the_points_that_are_declared(plan):
    taps = ["layer.-1:all", "layer.3:last", "projector"]
    assert plan(taps, gpu=True).load_scope.compiled_points == ["layer.3"]
    for eager in (plan(taps), plan(gpu=True), plan(taps, gpu=True, engine_args={"enforce_eager": True})):
        assert eager.load_scope.compiled_points is None


def test_only_arguments_that_change_numbers_are_part_of_the_identity(plan):
    assert plan(engine_args={"max_num_seqs": 2}, tensor_parallel=2).info.identity == plan().info.identity
    assert plan(engine_args={"kv_cache_dtype": "fp8"}).info.identity != plan().info.identity


def measure(plan, request):
    layout = PromptProcessor(plan).prepare(request).layout
    return RecordBuilder(0, request, plan.info.catalog.bind(request.taps), layout).most_rows()


def test_rows_are_measured_without_weights(plan):
    request = Request("row", "<image>", (picture(30, 20),), ("a=final:image", "b=vision.0", "c=final"))
    assert measure(plan(), request) == {"a": 576, "b": 577, "c": 1}


def plan_for(config, folder, taps=None, gpu=False, bfloat16=None, **settings):
    config.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return plan_engine(EngineSettings(model=str(folder), **settings), taps, False, gpu=gpu, bfloat16=bfloat16)


@pytest.mark.parametrize(
    ("config", "gpu", "cause"),
    [
        ("AyaVisionConfig", False, "needs a family file"),
        ("AyaVisionConfig", True, "needs a family file"),
        ("PaliGemmaConfig", False, "on any device"),
        ("PaliGemmaConfig", True, "on any device"),
    ],
)
def test_attention_that_vllm_does_not_follow_is_refused(config, gpu, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        plan_for(getattr(hf, config)(is_mm_prefix_lm=True), tmp_path, gpu=gpu)


def test_only_a_model_without_a_family_file_is_verified_on_first_use(plan, tmp_path):
    assert plan_for(hf.AyaVisionConfig(), tmp_path / "aya", gpu=True).needs_verification
    assert plan_for(hf.GraniteConfig(), tmp_path / "granite").needs_verification
    assert not plan_for(hf.Qwen3Config(), tmp_path / "qwen").needs_verification
    assert not plan().needs_verification and plan(unverified=True).info.identity == plan().info.identity


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["AcmeForCausalLM"]}, "transformers does not implement it"),
        (
            {"architectures": ["GraniteForCausalLM"], "quantization_config": {"quant_method": "awq"}},
            "quantised",
        ),
    ],
)
def test_a_model_that_cannot_be_verified_needs_the_flag_which_a_store_records(changes, cause, tmp_path):
    with pytest.raises(UsageError, match=f"{cause}.*add --unverified"):
        asyncio.run(Engine.start(plan_for(hf.GraniteConfig(**changes), tmp_path)))
    allowed = plan_for(hf.GraniteConfig(**changes), tmp_path, unverified=True)
    refuse_unverifiable(allowed)
    assert allowed.info.identity["unverified"] is True


@pytest.mark.parametrize("method", ["awq", "fp8"])
def test_verify_refuses_a_quantised_checkpoint_before_its_engine_starts(method, tmp_path, capsys):
    config = hf.LlamaConfig(architectures=["LlamaForCausalLM"], quantization_config={"quant_method": method})
    assert main(["verify", "--model", plan_for(config, tmp_path).checkpoint]) == 2
    assert f"quantised with {method}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "median"),
    [
        ({"engine_args": {"kv_cache_dtype": "auto", "disable_sliding_window": True}}, 3.5e-4),
        ({"engine_args": {"generation_config": "vllm"}}, 3.5e-4),
        ({"engine_args": {"kv_cache_dtype": "fp8"}}, 0.15),
        ({"engine_args": {"quantization": "fp8"}}, 0.15),
        ({"dtype": "bfloat16"}, 0.15),
    ],
)
def test_only_rounding_loosens_the_compiled_self_check(plan, settings, median):
    planned = plan(**settings)
    assert SelfTest(SimpleNamespace(plan=planned, info=planned.info), [1])._limits.median == median


def test_gemma_3_never_runs_in_float16(tmp_path):
    config = hf.Gemma3TextConfig(dtype="bfloat16")
    assert plan_for(config, tmp_path, gpu=True, bfloat16=False).info.catalog.dtype == "float32"
    with pytest.raises(UsageError, match="only in float32 or bfloat16"):
        plan_for(config, tmp_path, gpu=True, dtype="float16")


def test_longrope_keeps_to_the_factors_that_transformers_gives_a_short_prompt(tmp_path):
    factors = {
        "short_factor": [1.0] * 64,
        "long_factor": [4.0] * 64,
        "original_max_position_embeddings": 4096,
    }
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 32, **factors}
    config = hf.LlamaConfig(max_position_embeddings=131072, rope_parameters=rope)
    short, shorter, long = (
        plan_for(config, tmp_path, engine_args=args).info
        for args in ({}, {"max_model_len": 512}, {"max_model_len": 8192})
    )
    assert short.max_tokens == 4096
    assert short.identity == shorter.identity != long.identity


def test_dynamic_rope_is_refused_past_the_length_where_it_starts_to_scale(tmp_path):
    config = hf.LlamaConfig(rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0})
    assert plan_for(config, tmp_path).info.max_tokens == 2048
    with pytest.raises(UsageError, match="set max_model_len to 2048 or less"):
        plan_for(config, tmp_path, engine_args={"max_model_len": 4096})


def test_a_max_model_len_of_minus_one_starts_from_the_whole_context(tmp_path):
    config = hf.LlamaConfig(max_position_embeddings=50_000)
    assert plan_for(config, tmp_path, engine_args={"max_model_len": -1}).info.max_tokens == 50_000


def test_the_generation_config_counts_only_where_it_changes_tokens(tmp_path):
    def generation(config, **engine_args):
        (tmp_path / "generation_config.json").write_text(json.dumps(config))
        return plan_for(hf.LlamaConfig(), tmp_path, engine_args=engine_args).info.generation

    qwen = {"repetition_penalty": 1.05, "top_p": 0.8, "temperature": 0.7, "do_sample": True}
    assert generation(qwen).in_effect(0, 1.0) == generation({"do_sample": True}).in_effect(4, 0.0) == {}
    assert generation(qwen).in_effect(4, 0.0) == {"repetition_penalty": 1.05}
    assert generation(qwen).in_effect(4, 1.0) == {"repetition_penalty": 1.05, "top_k": 50, "top_p": 0.8}
    assert generation(qwen, generation_config="vllm").in_effect(4, 1.0) == {}

    odd = {"no_repeat_ngram_size": 3, "typical_p": 0.9}
    generation(odd).check(0, 0.0)
    with pytest.raises(BadRequestError, match="sets no_repeat_ngram_size"):
        generation(odd).check(4, 0.0)
    overridden = generation(odd, override_generation_config={"no_repeat_ngram_size": None})
    overridden.check(4, 0.0)
    with pytest.raises(BadRequestError, match="sets typical_p"):
        overridden.check(4, 1.0)
    with pytest.raises(BadRequestError, match="sets num_beams"):
        generation({"num_beams": 4}).check(4, 0.0)
    generation({"num_beams": 1}).check(4, 0.0)


def test_preparers_keep_within_the_cpu_quota_and_a_bound(plan, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(128))
    monkeypatch.setattr(joblib, "cpu_count", lambda: 8)
    assert preparer_count(plan(gpu=True), engines_on_node=1) == 6
    with pytest.raises(UsageError, match="preparers must be at most 64"):
        take_settings(EngineSettings, {"model": "any", "preparers": 10_000})


@pytest.mark.parametrize(
    ("saved", "gpu", "bfloat16", "chosen"),
    [
        ("bfloat16", True, True, "bfloat16"),
        ("bfloat16", True, False, "float16"),
        ("float16", True, True, "float16"),
        ("float16", False, True, "bfloat16"),
        ("bfloat16", False, False, "float32"),
    ],
)
def test_auto_is_a_dtype_that_the_engines_devices_run(saved, gpu, bfloat16, chosen, tmp_path):
    planned = plan_for(hf.LlamaConfig(dtype=saved), tmp_path, gpu=gpu, bfloat16=bfloat16)
    assert planned.info.catalog.dtype == chosen


def test_one_old_card_rules_out_bfloat16(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with monkeypatch.context() as old_driver, pytest.raises(UsageError, match="install an NVIDIA driver"):
        old_driver.setattr(torch.cuda, "is_available", lambda: False)
        hardware.runs_bfloat16(gpu=True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for second, runs in [((8, 0), True), ((7, 5), False)]:
        monkeypatch.setattr(torch.cuda, "get_device_capability", [(9, 0), second].__getitem__)
        assert hardware.runs_bfloat16(gpu=True) is runs


def test_the_first_stage_holds_the_blocks_that_take_deepstack_features(tmp_path):
    config = hf.Qwen3VLConfig(architectures=["Qwen3VLForConditionalGeneration"])
    assert plan_for(config, tmp_path, ["layer.0"], pipeline_parallel=2).load_scope.decoder_blocks == 6
    with pytest.raises(UsageError, match="too few for 16 stages"):
        plan_for(config, tmp_path, pipeline_parallel=16)


def test_a_row_s_thin_images_share_one_limit(plan):
    request = Request("row", "<image>" * 3, (picture(1, 700),) * 3, ("final",))
    with pytest.raises(UsageError, match="2,100 times as long"):
        measure(plan(), request)


def test_padding_to_a_square_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("VLMTAP_CACHE", str(tmp_path / "cache"))
    settings, _ = cases.original_llava(tmp_path, image_aspect_ratio="pad")
    padding = plan_engine(EngineSettings(**settings), None, False, gpu=False)
    with pytest.raises(UsageError, match="adds 255,840,000 pixels"):
        measure(padding, Request("row", "<image>", (picture(16_000, 10),), ("final",)))


# The family interface is public, so this plugin must keep working unchanged.
PLUGIN = """
from vlmtap.actors.families import DecoderTable, Site


class Granite(DecoderTable):
    model_types = ("granite",)

    def block(self, index):
        width, keys = self.config.hidden_size, self.kv_heads * self.head_size
        return {
            "mid": Site("post_attention_layernorm", width, reads_input=True, read=list),
            "mlp": Site("mlp", width, paths=("mlp",)),
            "k": Site("self_attn.qkv_proj", keys, fused=1, units=self.kv_heads),
        }
"""


def test_an_installed_plugin_adds_a_decoders_points(tmp_path, monkeypatch):
    (info := tmp_path / "acme-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[vlmtap.families]\ngranite = released_plugin:Granite\n")
    (tmp_path / "released_plugin.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    settings = EngineSettings(model=str(build("granite", tmp_path / "model")))
    points = plan_engine(settings, ["layer.0.k:all", "layer.0.mid"], False, gpu=False).info.catalog.points
    assert points["layer.0.k"].width < points["layer.0.mid"].width == points["embed"].width


def test_a_package_can_add_a_family(monkeypatch):
    class Mine(families.Llava):
        architectures = ("MyModel",)

    monkeypatch.setattr(families, "entry_points", lambda group: [SimpleNamespace(load=lambda: Mine)])
    assert (
        type(families.find_family(SimpleNamespace(architectures=["MyModel"], get_text_config=hf.LlamaConfig)))
        is Mine
    )


@pytest.mark.parametrize(
    ("family", "tap", "cause"),
    [
        ("qwen3_5", "layer.*.attention", r"tap those that have it, layer\.1\.attention"),
        ("qwen3_vl_moe", "layer.1.router", r"layer\.0,2,3\.router"),
        ("gemma4", "layer.3.k", r"layer\.0,1\.k"),
        ("gemma3", "layer.0.router", "no mixture of experts"),
        ("gemma3", "embedding", r"not defined by its authors; for one vector, tap final:last\+l2"),
    ],
)
def test_a_point_that_a_model_or_a_block_lacks(family, tap, cause, tmp_path):
    with pytest.raises(BadRequestError, match=cause):
        plan_engine(EngineSettings(model=str(build(family, tmp_path))), [tap], False, gpu=False)


def test_linear_attention_gets_a_dtype_that_has_kernels(tmp_path):
    config = hf.Qwen3_5TextConfig()
    assert plan_for(config, tmp_path, bfloat16=False).info.catalog.dtype == "float32"
    assert plan_for(config, tmp_path, gpu=True).info.catalog.dtype == "bfloat16"
    with pytest.raises(UsageError, match="only in bfloat16 or float16; drop --dtype float32"):
        plan_for(config, tmp_path, gpu=True, dtype="float32")


def test_a_two_way_image_that_no_step_could_hold_is_refused(tmp_path):
    settings = EngineSettings(
        model=str(build("gemma3", tmp_path)), engine_args={"max_num_batched_tokens": 32}
    )
    with pytest.raises(BadRequestError, match=r"36 tokens attend .* a step of 32"):
        measure(
            plan_engine(settings, None, False, gpu=False),
            Request("row", "<start_of_image>", (picture(9, 9),)),
        )


def test_a_text_model_that_attends_both_ways_is_refused(tmp_path):
    with pytest.raises(UsageError, match="both ways over its whole prompt"):
        plan_for(hf.Gemma3TextConfig(use_bidirectional_attention=True), tmp_path, gpu=True)
