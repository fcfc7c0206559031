"""One store is one model: what a job, a search and a starting engine make of a model that changed."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from transformers import Qwen2Tokenizer

from tests.actors.checkpoints import adapters, builders, cases
from tests.jobs.mock_engine import png
from vlmtap.actors.checkpoints import fingerprint, weight_files
from vlmtap.actors.checkpoints.resolve import resolve_checkpoint
from vlmtap.actors.planning.engine_args import check_engine_args, numeric_engine_args
from vlmtap.errors import UsageError
from vlmtap.jobs.job import Job
from vlmtap.store import WriteSession, open_location
from vlmtap.store.format.manifest import read_manifest
from vlmtap.tools.search.local_engine import plan_query_engine
from vlmtap.types.request import Request
from vlmtap.types.settings import ModelSettings

OLD, NEW = "a" * 40, "b" * 40
QUERY = Request("query", "Why?", (), ("final:last",))


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    cases.joined(root)
    return root


@pytest.fixture
def joined(originals, tmp_path):
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)
    names = {"model": "model", "vision_tower": "tower", "projector": "projector.pth"}
    return {setting: str(tmp_path / name) for setting, name in names.items()}


@pytest.fixture
def model(joined):
    return Path(joined["model"])


@pytest.fixture
def job(tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/a.png").write_bytes(png(1))
    return lambda **settings: Job.check(tmp_path / "photos", tmp_path / "store", None, settings)


@pytest.fixture
def start(job):
    """Takes a job as far as the store's lease, and gives its plan."""

    def start(gpu=False, **settings):
        continued = job(**settings).continuing()
        plan = continued.plan(gpu)
        with WriteSession(continued.output, continued.manifest(plan.info)):
            return plan

    return start


@pytest.fixture
def publish(joined, tmp_path, offline_hub):
    """Adds a commit of the model or the tower to a hub cache, which is all the hub there is."""
    return lambda name, commit, branch="main": offline_hub(tmp_path / name, commit, branch)


def flip_a_bit(path):
    """Changes the file's last value, and keeps its size and times."""
    status, content = path.stat(), bytearray(path.read_bytes())
    content[-4] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def change(path):
    if path.suffix == ".safetensors":
        flip_a_bit(path)
    elif path.suffix == ".pth":
        torch.save(builders.projector_weights(linear=True, seed=9), path)
    else:
        path.write_text((path.read_text() if path.exists() else "{}") + " ")


def stored(tmp_path):
    return read_manifest(open_location(tmp_path / "store"))


def as_released(tmp_path):
    path = tmp_path / "store/_vlmtap.json"
    content = json.loads(path.read_text())
    keys = ("format_version", "settings", "columns", "meta_schema", "versions")
    path.write_text(json.dumps({key: content[key] for key in keys}))


@pytest.mark.parametrize(
    "name",
    ["model.safetensors", "tokenizer.json", "chat_template.jinja", "processor_config.json", "config.json"],
)
def test_a_changed_file_is_named_by_a_job_and_by_an_engine(start, model, name):
    plan = start(model=str(model))
    change(model / name)
    with pytest.raises(UsageError, match=f"the model's file {name} (has changed|is new)"):
        start(model=str(model))
    with pytest.raises(UsageError, match=f"^{model / name} "):
        plan.source.materialise()


@pytest.mark.parametrize("name", ["tower/preprocessor_config.json", "projector.pth"])
def test_so_is_one_of_the_tower_or_the_projector(start, joined, tmp_path, name):
    plan = start(**joined)
    change(tmp_path / name)
    with pytest.raises(UsageError, match=f"'s file {Path(name).name} has changed"):
        start(**joined)
    with pytest.raises(UsageError, match=f"^{tmp_path / name} differs"):
        plan.source.materialise()


def test_what_changes_no_number_blocks_nothing(start, model):
    (model / "model.safetensors.index.json").write_text('{"weight_map": {"a": "model.safetensors"}}')
    plan = start(model=str(model))
    for name in (
        *("README.md", "train.log", "train.py", "trainer_state.json", "optimizer.pt", "training_args.bin"),
        *("optimizer.safetensors", "pytorch_model.bin", "._model.safetensors"),
    ):
        (model / name).write_text("new")
    shutil.copytree(model.rename(model.with_name("moved")), model, copy_function=shutil.copyfile)
    start(model=str(model))
    plan.source.materialise()


def test_an_adapter_is_part_of_the_model(start, model, tmp_path):
    adapter, moved = tmp_path / "adapter", tmp_path / "moved"
    adapters.train(model, adapter, target_modules=["q_proj"])
    plan = start(model=str(adapter))
    store = read_manifest(open_location(str(tmp_path / "store")))
    assert plan_query_engine(store, {}, QUERY).checkpoint == plan.checkpoint
    with pytest.raises(UsageError, match=f"adapter was '{adapter}', now absent"):
        start(model=str(model))

    shutil.copytree(adapter, moved)
    start(model=str(model), adapter=str(moved))
    assert plan_query_engine(store, {"adapter": str(moved)}, QUERY).settings.adapter == str(moved)
    adapters.train(model, adapter, target_modules=["q_proj"], seed=1)
    changed = "the adapter's file adapter_model.safetensors has changed"
    with pytest.raises(UsageError, match=changed):
        start(model=str(adapter))
    with pytest.raises(UsageError, match=changed):
        plan_query_engine(store, {}, QUERY)
    with pytest.raises(UsageError, match=r"adapter_model\.safetensors differs"):
        plan.source.materialise()


def test_a_store_without_an_adapter_takes_none(start, model, tmp_path):
    plan = start(model=str(model))
    assert list(plan.source.identity) == ["model", "revision"]
    adapters.train(model, tmp_path / "adapter", target_modules=["q_proj"])
    with pytest.raises(UsageError, match="adapter was absent"):
        start(model=str(tmp_path / "adapter"))
    store = read_manifest(open_location(str(tmp_path / "store")))
    with pytest.raises(UsageError, match="not the store's None"):
        plan_query_engine(store, {"adapter": str(tmp_path / "adapter")}, QUERY)


def test_a_hub_adapter_and_its_base_stay_at_their_commits(start, publish, model, tmp_path):
    adapters.train(model, tmp_path / "adapter", target_modules=["q_proj"])
    adapters.configure(tmp_path / "adapter", base_model_name_or_path="org/model")
    first = {"model": "org/model", "revision": OLD, "adapter": "org/adapter", "adapter_revision": "c" * 40}
    publish("model", OLD)
    publish("adapter", "c" * 40)
    assert start(model="org/adapter").source.identity == first
    publish("model", NEW)
    publish("adapter", "d" * 40)
    assert start(model="org/adapter").source.identity == first
    assert start(model="org/model", adapter="org/adapter").source.identity == first
    newest = resolve_checkpoint(ModelSettings(model="org/adapter"))
    assert newest.identity == first | {"revision": NEW, "adapter_revision": "d" * 40}
    newest.materialise()


def test_a_tower_and_a_projector_may_move(start, joined, tmp_path):
    start(**joined)
    moved = {
        name: shutil.move(joined[name], f"{tmp_path}/[{name}]") for name in ("vision_tower", "projector")
    }
    start(**joined | moved)


def test_a_search_and_a_job_on_a_service_name_the_file(start, job, model, tmp_path):
    service = start(model=str(model), engine_args={"generation_config": "vllm"}).info
    client = job(model=str(model), service="running")
    client.check_model(service, gpu=False)
    assert plan_query_engine(stored(tmp_path), {}, QUERY).info.identity == service.identity
    change(model / "tokenizer.json")
    with pytest.raises(UsageError, match=r"tokenizer\.json has changed"):
        client.check_model(service, gpu=False)
    with pytest.raises(UsageError, match=r"tokenizer\.json has changed"):
        plan_query_engine(stored(tmp_path), {}, QUERY)


def test_a_store_that_lists_no_files_is_refused_for_a_folder(start, model, tmp_path):
    start(model=str(model))
    as_released(tmp_path)
    with pytest.raises(UsageError, match="does not list its model's files"):
        start(model=str(model))


def test_a_store_that_lists_no_files_resumes_for_a_hub_model(start, publish, tmp_path):
    publish("model", OLD)
    architecture = start(model="org/model").info.catalog.architecture
    as_released(tmp_path)
    start(model="org/model")
    assert stored(tmp_path).architecture == architecture


def test_the_listed_files_count_and_not_their_summaries(start, joined, tmp_path):
    start(**joined)
    path = tmp_path / "store/_vlmtap.json"
    content = json.loads(path.read_text())
    content["settings"] |= {"revision": OLD, "vision_tower": NEW}
    path.write_text(json.dumps(content))
    assert start(**joined).source.identity["revision"] != stored(tmp_path).settings["revision"]


def test_a_folder_s_revision_covers_every_bit_of_its_weights(model):
    before = resolve_checkpoint(ModelSettings(model=str(model))).identity["revision"]
    flip_a_bit(model / "model.safetensors")
    assert resolve_checkpoint(ModelSettings(model=str(model))).identity["revision"] != before


def test_auto_takes_the_store_s_dtype(start, model):
    start(model=str(model), dtype="bfloat16")
    assert start(model=str(model)).info.catalog.dtype == "bfloat16"
    with pytest.raises(UsageError, match="dtype was 'bfloat16', now 'float32'"):
        start(model=str(model), dtype="float32")


@pytest.mark.parametrize(("first", "later"), [(None, None), (None, "main"), ("dev", "dev")])
def test_a_job_stays_at_the_store_s_commit(start, publish, caplog, first, later):
    publish("model", OLD, first or "main")
    start(model="org/model", revision=first)
    publish("model", NEW, first or "main")
    assert start(model="org/model", revision=later).source.revision == OLD
    assert f"now at commit {NEW}; going on with the recorded commit {OLD}" in caplog.text


def test_another_commit_or_branch_is_another_model(start, publish):
    publish("model", OLD)
    start(model="org/model")
    publish("model", NEW, "step2000")
    for revision in (NEW, "step2000"):
        with pytest.raises(UsageError, match=f"revision was '{OLD}', now '{NEW}'"):
            start(model="org/model", revision=revision)


def test_a_hub_tower_stays_at_its_commit(start, publish, joined, tmp_path):
    settings = joined | {"vision_tower": "org/tower"}
    publish("tower", OLD)
    start(**settings)
    publish("tower", NEW)
    assert start(**settings).source.conversion.tower.commit == OLD
    del settings["model"]
    assert plan_query_engine(stored(tmp_path), settings, QUERY).source.conversion.tower.commit == OLD


def test_a_source_that_changes_under_a_conversion_leaves_no_weights(joined, model, cache, monkeypatch):
    checkpoint, read = resolve_checkpoint(ModelSettings(**joined)), weight_files.read_tensors

    def overwritten_meanwhile(path):
        if path.parent == model:
            flip_a_bit(path)
        return read(path)

    monkeypatch.setattr(weight_files, "read_tensors", overwritten_meanwhile)
    with pytest.raises(UsageError, match=r"model\.safetensors differs"):
        checkpoint.materialise()
    assert not list(cache.rglob("model*"))
    assert resolve_checkpoint(ModelSettings(**joined)).path != checkpoint.path


def test_a_digest_is_remembered_until_the_file_is_written(model, monkeypatch):
    monkeypatch.setattr(fingerprint, "_REMEMBERED_BYTES", 0)
    monkeypatch.setattr(fingerprint, "_CLOCK_TICK_NS", -1)
    checkpoint = resolve_checkpoint(ModelSettings(model=str(model)))
    with monkeypatch.context() as another_process:
        another_process.setattr(fingerprint, "_known", {})
        another_process.setattr(fingerprint, "_read", pytest.fail)
        checkpoint.check_unchanged()
    weights = model / "model.safetensors"
    changed_at = weights.stat().st_ctime_ns
    flip_a_bit(weights)
    while weights.stat().st_ctime_ns == changed_at:
        weights.chmod(0o600)
    with pytest.raises(UsageError, match=r"model\.safetensors differs"):
        checkpoint.check_unchanged()


def test_a_file_that_was_just_written_is_not_remembered(model, cache, monkeypatch):
    monkeypatch.setattr(fingerprint, "_REMEMBERED_BYTES", 0)
    monkeypatch.setattr(fingerprint, "_CLOCK_TICK_NS", 10**18)
    resolve_checkpoint(ModelSettings(model=str(model)))
    assert not cache.exists()


@pytest.mark.parametrize(
    "args",
    [
        {"hf_config_path": "other"},
        {"model_weights": "other"},
        {"load_format": "tensorizer"},
        {"load_format": "model_share"},
        {"model_share_config": {"peers": ["other"]}},
    ],
)
def test_parts_of_another_model_are_refused(args):
    with pytest.raises(UsageError, match=next(iter(args))):
        check_engine_args(args)


@pytest.mark.parametrize(
    ("name", "on", "off"),
    [
        ("monokernel", True, False),
        ("kernel_config", {"monokernel": True}, {"monokernel": False, "moe_backend": "triton"}),
        ("enable_extensible_kv_cache", True, False),
        ("checkpoint_prepare_on_startup", True, False),
        ("video_pruning_rate", 0.5, 0),
    ],
)
def test_modes_that_capture_cannot_follow_are_refused(name, on, off):
    check_engine_args({name: off})
    with pytest.raises(UsageError, match=f"cannot follow.*{name}"):
        check_engine_args({name: on})


def test_arguments_that_alter_the_model_are_recorded():
    args = {
        "masked_token_ids": [7],
        "tokenizer_revision": "v2",
        "code_revision": "v2",
        "generation_config": "vllm",
        "override_generation_config": {"top_k": 1},
        "load_format": "pt",
        "mm_encoder_attn_dtype": "fp8",
        "logits_processors": ["a:B"],
        "attention_config": {"use_non_causal": True},
    }
    assert numeric_engine_args(args) == args
    harmless = {
        "load_format": "safetensors",
        "generation_config": "auto",
        "attention_config": {"backend": "X"},
    }
    assert numeric_engine_args(harmless) == {}


def test_so_is_a_generation_config_from_elsewhere(start, model, tmp_path):
    settings = {"model": str(model), "engine_args": {"generation_config": str(tmp_path)}}
    change(tmp_path / "generation_config.json")
    start(**settings)
    change(tmp_path / "generation_config.json")
    with pytest.raises(UsageError, match=r"generation_config\.json has changed"):
        start(**settings)


@pytest.mark.parametrize("removed", [["tokenizer.json"], ["tokenizer.json", "tokenizer_config.json"]])
def test_a_folder_without_a_vocabulary_is_refused(start, model, removed):
    config = model / "config.json"
    qwen = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
    config.write_text(json.dumps(json.loads(config.read_text()) | qwen))
    for name in removed:
        (model / name).unlink()
    with pytest.raises(UsageError, match=r"no tokenizer vocabulary: it lacks tokenizer\.json, .*merges\.txt"):
        start(model=str(model))


def test_so_is_one_whose_empty_tokenizer_was_saved(start, joined, model):
    Qwen2Tokenizer().save_pretrained(model)
    for settings in (joined, {"model": str(model)}):
        with pytest.raises(UsageError, match=r"tokenizer\.json is empty"):
            start(**settings)


@pytest.mark.parametrize("case", [cases.original_llava, cases.tarsier])
def test_a_store_of_the_earlier_conversation_format_is_refused(case, start, tmp_path):
    settings, _ = case(tmp_path)
    start(**settings)
    start(**settings)
    path = tmp_path / "store/_vlmtap.json"
    content = json.loads(path.read_text())
    content["settings"].pop("conversation_version", None)
    path.write_text(json.dumps(content))
    with pytest.raises(UsageError, match="conversation"):
        start(**settings)
