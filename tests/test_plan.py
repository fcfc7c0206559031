"""What is refused before an engine starts."""

from importlib import metadata
from types import SimpleNamespace

import pytest

from tests.checkpoints import cases
from tests.tiny import build, picture
from vlmtap.actors import families
from vlmtap.actors.plan import measure, plan_engine
from vlmtap.errors import UsageError
from vlmtap.request import Request
from vlmtap.settings import EngineSettings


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
    assert [plan(taps).extent.vision_blocks for taps in (None, ["final"], ["vision.-1"])] == [4, 3, 4]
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
    assert (planned.extent.decoder_blocks, planned.extent.tower_stop) == (blocks, tower_stop)
    assert planned.info.can_generate == (blocks == 4)


def test_a_gpu_compiles_the_points_that_are_declared(plan):
    taps = ["layer.-1:all", "layer.3:last", "projector"]
    assert plan(taps, gpu=True).extent.compiled_points == ["layer.3"]
    for eager in (plan(taps), plan(gpu=True), plan(taps, gpu=True, engine_args={"enforce_eager": True})):
        assert eager.extent.compiled_points is None


def test_only_arguments_that_change_numbers_are_part_of_the_identity(plan):
    assert plan(engine_args={"max_num_seqs": 2}, tensor_parallel=2).info.identity == plan().info.identity
    assert plan(engine_args={"kv_cache_dtype": "fp8"}).info.identity != plan().info.identity


def test_rows_are_measured_without_weights(plan):
    request = Request("row", "<image>", (picture(30, 20),), ("a=final:image", "b=vision.0", "c=final"))
    assert measure(plan(), request) == {"a": 576, "b": 577, "c": 1}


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


def test_a_package_can_add_a_family(monkeypatch):
    class Mine(families.Llava):
        architectures = ("MyModel",)

    monkeypatch.setattr(families, "entry_points", lambda group: [SimpleNamespace(load=lambda: Mine)])
    assert (
        type(families.find_family(SimpleNamespace(architectures=["MyModel"], get_text_config=dict))) is Mine
    )
