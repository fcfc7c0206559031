"""Offline, a file that is not cached is an error, unless the cache knows that the checkpoint lacks it."""

import json
import shutil

import pytest

from tests.tiny import build
from vlmtap.actors.checkpoints.resolve import resolve_checkpoint
from vlmtap.actors.checkpoints.source import ModelSource
from vlmtap.errors import VlmtapError
from vlmtap.types.settings import ModelSettings

SETTINGS = ModelSettings(model="org/model")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = build("qwen3", tmp_path_factory.mktemp("offline") / "model", layers=1)
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode": "lasttoken"}')
    (folder / "config_sentence_transformers.json").write_text('{"prompts": {"query": "Query: "}}')
    return folder


def test_a_whole_download_loads(original, offline_hub):
    offline_hub(original)
    checkpoint = resolve_checkpoint(SETTINGS)
    assert (checkpoint.pooler.recipe.tap, checkpoint.materialise()) == ("final:last", None)


@pytest.mark.parametrize(
    "name",
    [
        *("modules.json", "1_Pooling/config.json", "config_sentence_transformers.json"),
        *("generation_config.json", "chat_template.jinja", "tokenizer_config.json", "model.safetensors"),
    ],
)
def test_a_file_that_was_not_downloaded_is_named(name, original, offline_hub):
    (offline_hub(original) / name).unlink()
    with pytest.raises(VlmtapError, match=f"{name} of 'org/model' is not cached.*hf download org/model"):
        resolve_checkpoint(SETTINGS).materialise()


def test_without_a_list_of_files_only_the_hub_s_earlier_answer_counts(original, offline_hub):
    snapshot = offline_hub(original, listed=False)
    source = ModelSource("org/model", snapshot.name)
    with pytest.raises(VlmtapError, match="not cached"):
        source.file("adapter_config.json")
    (answers := snapshot.parents[1] / ".no_exist" / snapshot.name).mkdir(parents=True)
    (answers / "adapter_config.json").touch()
    assert source.file("adapter_config.json") is None


def test_an_adapter_that_was_not_downloaded_is_not_ignored(original, offline_hub, tmp_path):
    folder = shutil.copytree(original, tmp_path / "model")
    (folder / "adapter_config.json").write_text("{}")
    (offline_hub(folder) / "adapter_config.json").unlink()
    with pytest.raises(VlmtapError, match="--adapter none"):
        resolve_checkpoint(SETTINGS)


def test_a_failed_download_does_not_skip_the_check_of_the_weights(original, offline_hub, monkeypatch):
    offline_hub(original)
    checkpoint = resolve_checkpoint(SETTINGS)

    def fail(source, name):
        raise VlmtapError(f"cannot download {name}")

    monkeypatch.setattr("vlmtap.actors.checkpoints.completeness.shard_path", fail)
    with pytest.raises(VlmtapError, match=r"cannot download model\.safetensors"):
        checkpoint.materialise()
