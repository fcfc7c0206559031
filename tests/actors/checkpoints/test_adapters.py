"""A merged adapter against peft's unmerged model, and the adapters that are refused."""

import functools
import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.actors.checkpoints import adapters, cases
from tests.actors.checkpoints.test_resolve import edit_config, refused, resolve
from tests.verify.asking import ask
from vlmtap.actors.checkpoints.resolve import resolve_checkpoint
from vlmtap.types.settings import ModelSettings
from vlmtap.verify.reference import Reference

EVERYWHERE = {"target_modules": "all-linear"}
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
OLD_LLAVA = {
    r"^model\.language_model": "language_model.model",
    r"^model\.vision_tower": "vision_tower.vision_model",
    r"^model\.": "",
    r"^lm_head": "language_model.lm_head",
}
OLD_QWEN = {r"^model\.visual": "visual", r"^model\.language_model": "model"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    @functools.cache
    def base(family, tied=False):
        return tiny.build(family, tmp_path_factory.mktemp(family), layers=2, tie_word_embeddings=tied)

    return base


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "adapter"


def merge(**settings):
    checkpoint = resolve(**{name: str(value) for name, value in settings.items()})
    pickle.loads(pickle.dumps(checkpoint)).materialise()
    return Path(checkpoint.path)


def assert_merges(model, folder, unmerged):
    merged = merge(model=folder)
    expected = adapters.logits(unmerged, model)
    torch.testing.assert_close(adapters.logits(adapters.load(merged), merged), expected, atol=1e-4, rtol=1e-5)
    plain = adapters.logits(adapters.load(model), model)
    assert (plain - expected[..., : plain.shape[-1]]).abs().max() > 0.01
    return merged


@pytest.mark.parametrize(
    "family", ["llava_siglip", "llava_onevision", "idefics3", "qwen2_vl", "qwen3_vl", "qwen3"]
)
def test_every_linear_layer(family, base, folder):
    assert_merges(base(family), folder, adapters.train(base(family), folder, **EVERYWHERE))


def test_internvl(tmp_path, folder):
    model = tiny.build("internvl_hf", tmp_path / "model", layers=2)
    edit_config({"model": model}, tie_word_embeddings=True)  # Its default, though it saves a head.
    assert_merges(
        model, folder, adapters.train(model, folder, target_modules=["q_proj", "linear_1", "embed_tokens"])
    )


KINDS = {
    "tower alone": {"target_modules": r".*vision_tower.*\.(fc1|out_proj)"},
    "projector alone": {"target_modules": ["linear_1", "linear_2"]},
    "convolution": {"target_modules": ["patch_embedding"]},
    "DoRA": {"target_modules": ["q_proj", "fc2", "patch_embedding", "embed_tokens"], "use_dora": True},
    "rsLoRA": ATTENTION | {"use_rslora": True},
    "embeddings and head": {"target_modules": ["embed_tokens", "lm_head"]},
    "patterns": ATTENTION | {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\.self_attn\.q_proj": 20}},
    "saved modules": ATTENTION | {"modules_to_save": ["multi_modal_projector", "lm_head", "input_layernorm"]},
    "trained biases": ATTENTION | {"bias": "all"},
    "LoRA's bias": {"target_modules": ["fc1"], "lora_bias": True},
}


@pytest.mark.parametrize("kind", KINDS)
def test_kinds(kind, base, folder):
    assert_merges(base("llava_next"), folder, adapters.train(base("llava_next"), folder, **KINDS[kind]))


TIED = {
    "neither": ATTENTION,
    "embeddings": {"target_modules": ["embed_tokens"]},
    "head": {"target_modules": ["lm_head"]},
    "both as one": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "saved embeddings": ATTENTION | {"modules_to_save": ["embed_tokens"]},
    "saved head": ATTENTION | {"modules_to_save": ["lm_head"]},
    "saved as one": ATTENTION | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "added tokens": ATTENTION | {"added_tokens": 3},
    "added tokens, adapted": {"target_modules": ["embed_tokens"], "added_tokens": 3},
    "added tokens, one saved": ATTENTION | {"modules_to_save": ["embed_tokens"], "added_tokens": 3},
    "added tokens, saved": ATTENTION | {"modules_to_save": ["embed_tokens", "lm_head"], "added_tokens": 3},
}


@pytest.mark.parametrize("kind", TIED)
def test_tied_embeddings(kind, base, folder):
    model = base("qwen2_5_vl", tied=True)
    assert not any("lm_head" in key for key in load_file(model / "model.safetensors"))
    merged = assert_merges(model, folder, adapters.train(model, folder, **TIED[kind]))
    assert transformers.AutoConfig.from_pretrained(merged).tie_word_embeddings == (kind == "neither")


@pytest.mark.parametrize(("family", "names"), [("llava_next", OLD_LLAVA), ("qwen2_5_vl", OLD_QWEN)])
def test_names_of_an_older_transformers(family, names, base, folder):
    module = "model.language_model.layers.1.mlp.up_proj"
    patterns = {"rank_pattern": {module: 2}, "alpha_pattern": {module: 30}}
    unmerged = adapters.train(base(family), folder, **EVERYWHERE, **patterns, modules_to_save=["lm_head"])
    adapters.rename(folder, names)
    torch.save(load_file(folder / adapters.WEIGHTS), folder / "adapter_model.bin")
    (folder / adapters.WEIGHTS).unlink()
    assert_merges(base(family), folder, unmerged)


def test_an_adapter_that_transformers_saved(base, folder):
    model = adapters.load(base("llava_next"))
    module = "model.language_model.layers.1.self_attn.q_proj"
    torch.manual_seed(0)
    model.add_adapter(adapters.LoraConfig(**ATTENTION, init_lora_weights=False, alpha_pattern={module: 30}))
    model.save_pretrained(folder)
    assert_merges(base("llava_next"), folder, model.eval())


def test_a_16_bit_base_in_shards(base, tmp_path, folder):
    model = tmp_path / "model"
    adapters.load(base("llava_next")).bfloat16().save_pretrained(model, max_shard_size="100KB")
    transformers.AutoProcessor.from_pretrained(base("llava_next")).save_pretrained(model)
    merged = assert_merges(model, folder, adapters.train(model, folder, **KINDS["LoRA's bias"]))
    assert {path.is_symlink() for path in merged.glob("*.safetensors")} == {True, False}
    assert transformers.AutoConfig.from_pretrained(merged).dtype == torch.bfloat16


def test_it_is_merged_once_however_it_is_named(base, folder):
    adapters.train(base("qwen3"), folder, **ATTENTION)
    random = torch.get_rng_state()
    merged = merge(model=folder)
    assert torch.equal(torch.get_rng_state(), random)
    written = {path: path.stat().st_ino for path in merged.iterdir()}
    assert merge(model=base("qwen3"), adapter=folder) == merged
    assert {path: path.stat().st_ino for path in merged.iterdir()} == written
    adapters.configure(folder, lora_alpha=7)
    assert merge(model=folder) != merged


def test_the_processor_that_was_saved_with_it(base, folder):
    model = base("llava_next")
    adapters.train(model, folder, **ATTENTION)
    saved = transformers.AutoProcessor.from_pretrained(model)
    template = saved.chat_template

    def merged():
        return transformers.AutoProcessor.from_pretrained(resolve(model=str(folder)).path)

    saved.tokenizer.add_tokens(["<box>"])
    saved.tokenizer.chat_template = "text alone"
    saved.tokenizer.save_pretrained(folder)
    assert (merged().tokenizer.tokenize("<box>"), merged().chat_template) == (["<box>"], template)
    (folder / "chat_template.jinja").unlink()
    saved.image_processor.image_mean = (0.25, 0.25, 0.25)
    saved.image_processor.save_pretrained(folder)
    assert list(merged().image_processor.image_mean) == [0.25] * 3
    saved.chat_template = template + "Well:"
    saved.save_pretrained(folder)
    assert merged().chat_template == template + "Well:"


def loaded_weights(checkpoint):
    """As vLLM and transformers find them. Both would pick up an adapter's files."""
    checkpoint.materialise()
    assert not list(Path(checkpoint.path).glob("adapter*"))
    files = Path(checkpoint.path).glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def test_a_whole_model_with_an_adapter_beside_it(base, folder):
    adapters.train(base("qwen3"), folder, **ATTENTION)
    shutil.copy(base("qwen3") / "config.json", folder)
    assert "adapter" in resolve(model=str(folder)).identity
    merged = loaded_weights(resolve(model=str(folder)))
    refused("is an adapter alone", model=str(folder), adapter="none")

    shutil.copytree(base("qwen3"), folder, dirs_exist_ok=True)
    refused(f"--adapter {folder} .* --adapter none", model=str(folder))
    alone = resolve(model=str(folder), adapter="none")
    assert "adapter" not in alone.identity
    torch.testing.assert_close(loaded_weights(alone), load_file(folder / "model.safetensors"), atol=0, rtol=0)
    both = resolve(model=str(folder), adapter=str(folder))
    torch.testing.assert_close(loaded_weights(both), merged, atol=0, rtol=0)
    # transformers loads such an adapter unasked, so the reference could apply it twice.
    references = Reference(both.path, "float32", identity=both.identity), Reference(both.path, "float32")
    unmerged, expected = (one.model(torch.arange(9)[None]).logits for one in references)
    torch.testing.assert_close(unmerged, expected, atol=1e-4, rtol=0)
    # A store or a service that records the model alone has answered the question.
    assert resolve_checkpoint(ModelSettings(model=str(folder)), alone.identity).path == alone.path


def test_a_base_that_holds_another_adapter_is_not_taken_unasked(base, folder, tmp_path_factory):
    holder = tmp_path_factory.mktemp("holder")
    adapters.train(base("qwen3"), holder, **ATTENTION)
    shutil.copytree(base("qwen3"), holder, dirs_exist_ok=True)
    adapters.train(base("qwen3"), folder, **ATTENTION)
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": str(holder)}))
    refused(f"holds another adapter.*--model {holder} --adapter {folder}", model=str(folder))
    named = resolve(model=str(holder), adapter=str(folder))
    assert resolve_checkpoint(ModelSettings(model=str(folder)), named.identity).path == named.path


def test_an_adapter_beside_a_model_with_its_own_code_is_never_loaded(base, folder):
    adapters.train(base("qwen3"), folder, **ATTENTION)
    shutil.copytree(base("qwen3"), folder, dirs_exist_ok=True)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"auto_map": {"AutoModel": "own.Model"}}))
    assert not Path(resolve(model=str(folder), adapter="none").path, adapters.WEIGHTS).exists()
    refused("without its adapter_", model=str(folder), adapter="none", trust_remote_code=True)


def test_tensors_that_do_not_fit_are_refused(base, folder):
    adapters.train(base("qwen3"), folder, **ATTENTION)
    whole = {key: tensor.clone() for key, tensor in load_file(folder / adapters.WEIGHTS).items()}
    layer = "base_model.model.model.layers.0.self_attn.q_proj"
    first = f"{layer}.lora_A.weight"
    for cause, tensors in {
        "no place for .*score.weight": whole | {"base_model.model.score.weight": torch.ones(2, 256)},
        "no place for .*layers.9": whole | {first.replace(".0.", ".9."): whole[first].clone()},
        r"magnitude_vector is \[256\], and must be absent": whole
        | {f"{layer}.lora_magnitude_vector": torch.ones(256)},
        r"lora_A.weight is absent, and must be \[4, 256\]": {k: v for k, v in whole.items() if k != first},
        r"is \[256, 4\], and must be \[4, 256\]": whole | {first: whole[first].T.contiguous()},
        r"norm.weight is \[3\], and must be \[256\]": whole | {"model.norm.weight": torch.ones(3)},
        "peft cannot adapt model.norm": whole | {"model.norm.lora_A.weight": torch.ones(4, 256)},
        "under two names": whole | {first.removeprefix("base_model.model."): whole[first] + 1},
        "is not finite": whole | {first: whole[first] / 0},
        "has no weights": {},
    }.items():
        save_file(tensors, folder / adapters.WEIGHTS)
        refused(cause, model=str(folder))
    save_file(whole, folder / adapters.WEIGHTS)
    torch.save({"projector.weight": torch.ones(1)}, folder / "non_lora_trainables.bin")
    refused("keeps weights in non_lora_trainables.bin", model=str(folder))


def test_settings_that_cannot_be_merged_are_refused(base, folder):
    adapters.train(base("qwen3"), folder, **ATTENTION)
    original = (folder / "adapter_config.json").read_text()
    for key, value in {
        "peft_type": "PREFIX_TUNING",
        "init_lora_weights": "pissa",
        "alora_invocation_tokens": [3],
        "layer_replication": [[0, 2]],
        "of_a_later_release": True,
    }.items():
        adapters.configure(folder, **{key: value})
        refused(f"has {key}=.*merge_and_unload", model=str(folder))
        (folder / "adapter_config.json").write_text(original)


def test_wrong_bases_are_refused(base, tmp_path, folder):
    model = shutil.copytree(base("qwen3"), tmp_path / "base")
    adapters.train(model, folder, **ATTENTION)
    refused("has no adapter_config.json", model=str(model), adapter=str(model))
    refused("is an adapter too", model=str(folder), adapter=str(folder))
    refused("must load unconverted", **cases.tarsier(tmp_path)[0], adapter=str(folder))
    edit_config({"model": model}, quantization_config={"quant_method": "bitsandbytes"})
    refused("is quantised", model=str(folder))
    shutil.rmtree(model)
    refused("base model .* is not a folder.*--adapter", model=str(folder))


@pytest.mark.parametrize(
    ("family", "names"), [("llava_next", None), ("llava_next", OLD_LLAVA), ("qwen2_5_vl", OLD_QWEN)]
)
def test_the_reference_runs_it_unmerged(family, names, base, folder):
    saved = ["multi_modal_projector", "merger", "embed_tokens", "lm_head"]
    targets = ["q_proj", "down_proj", "fc1", "qkv"]
    adapters.train(base(family), folder, target_modules=targets, modules_to_save=saved, added_tokens=2)
    if names:
        adapters.rename(folder, names)
    merged = merge(model=folder)
    unmerged = Reference(merged, "float32", identity=resolve(model=str(folder)).identity)
    assert any("lora_A" in name for name, _ in unmerged.model.named_parameters())
    taps = [
        f"{point}:all"
        for point in ("vision.1", "projector", "embed", "layer.1.q", "layer.0.mlp_act", "final")
    ]
    found, expected = (
        ask(reference, *taps, images=[tiny.picture(70, 50)], max_new_tokens=2).features
        for reference in (Reference(merged, "float32"), unmerged)
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
