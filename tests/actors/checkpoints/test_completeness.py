"""A checkpoint that transformers saved passes, and one that vLLM would load wrongly does not."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.actors.checkpoints import adapters
from tests.actors.checkpoints.test_resolve import edit_config, resolve
from vlmtap.actors.planning.plan import plan_engine
from vlmtap.errors import UsageError
from vlmtap.types.settings import EngineSettings

KEY = "model.layers.0.self_attn.k_proj.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny.build("qwen2_5_vl", tmp_path_factory.mktemp("original"), layers=1)


@pytest.fixture
def model(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture
def weights(original):
    return load_file(original / "model.safetensors")


def check(model, weights=None):
    if weights is not None:
        save_file(
            {key: one.contiguous().clone() for key, one in weights.items()}, model / "model.safetensors"
        )
    resolve(model=str(model)).materialise()


def without(weights, name):
    return {key: tensor for key, tensor in weights.items() if key != name}


@pytest.mark.parametrize("family", [name for name in tiny.FAMILIES if name not in ("llava", "granite")])
def test_both_namings_of_every_family(family, tmp_path, caplog):
    model = tiny.build(family, tmp_path / "model", layers=4 if family == "gemma4" else 2)
    check(model)
    loaded = adapters.load(model)
    # The check cannot see a square matrix that is transposed, so saving must rearrange nothing.
    starts = [tensor.flatten()[:9].tolist() for tensor in loaded.state_dict().values()]
    weights = load_file(model / "model.safetensors")
    stacked = [
        key for key in weights if family == "qwen3_5_moe" and ".experts." in key
    ]  # Engine tests load these.
    assert all(weights[key].flatten()[:9].tolist() in starts for key in weights.keys() - stacked)
    loaded.save_pretrained(tmp_path / "new", save_original_format=False, max_shard_size="1MB")
    check(tmp_path / "new")
    assert not [record for record in caplog.records if record.name.startswith("vlmtap")]
    key = next(key for key in weights if key.endswith("model.layers.1.self_attn.k_proj.weight"))
    with pytest.raises(UsageError, match=r"lacks .*layers\.1\.self_attn\.k_proj\.weight;"):
        check(model, without(weights, key))


def test_experts_that_transformers_stacks(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(**sizes, num_hidden_layers=1, vocab_size=32)
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path)
    check(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    with pytest.raises(UsageError, match=r"lacks .*experts\.down_proj"):
        check(tmp_path, {key: tensor for key, tensor in weights.items() if ".w2." not in key})


def test_wrong_weights_are_refused(model, weights):
    renamed = without(weights, KEY) | {KEY.replace(".weight", ".base_layer.weight"): weights[KEY]}
    for cause, wrong in {
        r"is \[256, 128\], and its config.json makes it \[128, 256\]": weights | {KEY: weights[KEY].T},
        r"is \[256, 256\]": weights | {KEY: weights[KEY].repeat(2, 1)},
        "lacks .*k_proj.weight.*merge_and_unload": renamed,
        "lacks model.visual.* more weights": {k: v for k, v in weights.items() if "visual" not in k},
    }.items():
        with pytest.raises(UsageError, match=cause):
            check(model, wrong)
    (model / "model.safetensors").write_bytes((model / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(UsageError, match="is damaged"):
        check(model)


def test_a_stale_file_is_refused(model, weights):
    save_file({KEY: weights[KEY]}, model / "old.safetensors")
    check(model)
    save_file({KEY: weights[KEY] + 1}, model / "old.safetensors")
    with pytest.raises(UsageError, match=r"two values of .* in model\.safetensors and old\.safetensors"):
        check(model)


def test_a_tensor_with_no_place_is_named(model, weights, caplog):
    check(model, weights | {"model.layers.0.self_attn.o_proj.bias": torch.ones(256)})
    assert "o_proj.bias, have no place" in caplog.text


def test_a_missing_head_stops_only_what_reads_it(model, weights):
    save_file(without(weights, "lm_head.weight"), model / "model.safetensors")

    def start(tap, generate=False):
        return plan_engine(EngineSettings(model=str(model)), [tap], generate, gpu=False).source.materialise()

    for tap, generate in (("final:last", True), ("layer.0:last+logits", False), ("logprob:last", False)):
        with pytest.raises(UsageError, match=r"lacks lm_head\.weight"):
            start(tap, generate)
    assert "lacks lm_head.weight" in start("final:last")


def test_tied_weights(model, weights):
    edit_config({"model": model}, tie_word_embeddings=True)
    check(model, without(weights, "lm_head.weight"))
    with pytest.raises(UsageError, match=r"lacks .*embed_tokens"):
        check(model, without(weights, "model.embed_tokens.weight"))
    check(model, weights)
    (model / "model.safetensors").unlink()
    torch.save(
        weights | {"lm_head.weight": weights["model.embed_tokens.weight"]}, model / "pytorch_model.bin"
    )
    check(model)
    torch.save(weights, model / "pytorch_model.bin")
    with pytest.raises(UsageError, match="vLLM would drop"):
        check(model)


def test_dummy_weights_are_not_read(model, weights):
    save_file(without(weights, KEY), model / "model.safetensors")
    settings = EngineSettings(model=str(model), engine_args={"load_format": "dummy"})
    plan_engine(settings, None, False, gpu=False).source.materialise()


def add_to_config(model, **settings):
    config = model / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))


def test_an_auto_map_is_no_excuse_unless_its_code_runs(model, weights):
    add_to_config(model, auto_map={"AutoModel": "own.Model"})
    with pytest.raises(UsageError, match=r"lacks .*k_proj"):
        check(model, without(weights, KEY))
    assert resolve(model=str(model), trust_remote_code=True).materialise() is None


@pytest.mark.parametrize(
    ("method", "name"), [("awq", "qweight"), ("compressed-tensors", "weight_packed"), ("fp8", "weight")]
)
def test_a_quantised_checkpoint_needs_every_weight_too(model, weights, method, name, caplog):
    add_to_config(model, quantization_config={"quant_method": method})
    module = KEY.removesuffix(".weight")
    scales_only = without(weights, KEY) | {f"{module}.scales": torch.ones(2)}
    check(model, scales_only | {f"{module}.{name}": torch.ones(3, 5, dtype=torch.int32)})
    assert not caplog.records
    with pytest.raises(UsageError, match=r"lacks .*k_proj"):
        check(model, scales_only)
    # Some quantisers split or fuse modules, and only vLLM knows their names.
    check(model, scales_only | {f"{module}_fused.{name}": torch.ones(3, 5)})
