"""ColPali-style checkpoints and their adapters: the converted model, its projection and its prompts."""

import importlib.util
import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.actors.checkpoints import adapters
from tests.actors.checkpoints.test_embedders import planned, prepared
from tests.actors.checkpoints.test_scorers import assert_close, output_of
from tests.tiny import colpali, picture
from tests.tiny.colpali import PAGE, QUERY
from tests.tiny.retrievers import QWEN_PAGE, add_adapter, edit_json, retriever, token_vectors
from vlmtap.errors import UsageError

PADDING = "<|endoftext|>" * 10
END = "<|im_end|><|endoftext|>"


def rename_weights(folder, pattern, replacement):
    weights = load_file(path := folder / "model.safetensors")
    renamed = {re.sub(pattern, replacement, key): tensor.clone() for key, tensor in weights.items()}
    assert renamed.keys() != weights.keys()
    save_file(renamed, path)


@pytest.fixture(scope="module")
def saved_by_colpali_engine(tmp_path_factory):
    if importlib.util.find_spec("colpali_engine") is None:
        pytest.skip("colpali-engine pins an older torch; put it on PYTHONPATH without its dependencies")
    folder = tmp_path_factory.mktemp("colpali")
    subprocess.run([sys.executable, "-m", colpali.__name__, str(folder)], check=True)
    return folder


@pytest.mark.parametrize("name", ["base", "adapter"])
@pytest.mark.parametrize("family", colpali.CLASSES)
def test_against_colpali_engine(saved_by_colpali_engine, family, name):
    folder = saved_by_colpali_engine / family
    embedding, expected = output_of(folder / name), load_file(folder / f"{name}.safetensors")
    assert_close(embedding(images=[PAGE]), expected["page"])
    assert_close(embedding(prompt=QUERY), expected["query"])


@pytest.mark.parametrize(
    ("family", "architecture"), [("qwen3_vl_moe", "ColQwen3"), ("qwen3_5", "ColQwen3_5")]
)
def test_colqwen3(family, architecture, tmp_path):
    theirs = retriever(family, architecture, tmp_path / "model")
    weights = load_file(path := tmp_path / "model/model.safetensors")
    save_file({key: one.clone() for key, one in weights.items()} | {"mtp.fc.weight": torch.ones(2, 2)}, path)
    embedding = output_of(tmp_path / "model")
    assert_close(embedding(images=[PAGE]), token_vectors(*theirs, QWEN_PAGE + END, PAGE))
    assert_close(embedding(prompt=QUERY), token_vectors(*theirs, QUERY + PADDING))


def test_tomoro_s_layout(tmp_path):
    own_code = {"AutoConfig": "configuration_colqwen3.ColQwen3Config"}
    folder = tmp_path / "model"
    theirs = retriever("qwen3_vl", "ColQwen3", folder, model_type="colqwen3", embed_dim=32, auto_map=own_code)
    rename_weights(folder, r"^(model\.)?(visual|language_model)", r"vlm.model.\2")
    rename_weights(folder, ".*custom_text_proj", "embedding_proj_layer")
    edit_json(
        folder / "processor_config.json",
        auto_map={"AutoProcessor": "processing_colqwen3.ColQwen3Processor"},
        visual_prompt_prefix=QWEN_PAGE,
        visual_prompt_suffix="<|im_end|>",
        query_prefix="",
    )
    embedding = output_of(folder)
    assert_close(embedding(prompt=f" {QUERY}\n"), token_vectors(*theirs, QUERY + PADDING))
    both = token_vectors(*theirs, f"{QWEN_PAGE} {QUERY}<|im_end|>", PAGE)
    assert_close(embedding(prompt=QUERY, images=[PAGE]), both)
    assert len(prepared(planned(folder), picture(1400, 1400)).layout.image_positions) == 35 * 35


def test_opensearch_s_layout(tmp_path):
    folder = tmp_path / "model"
    theirs = retriever("qwen3_vl", "OpsColQwen3Model", folder, model_type="ops_colqwen3", dims=16)
    rename_weights(folder, r"^(model\.)?language_model", "language_model.model")
    embedding, page = output_of(folder), f"{QWEN_PAGE}<|im_end|><|im_start|>assistant\n<|endoftext|>"
    assert_close(embedding(images=[PAGE]), token_vectors(*theirs, page, PAGE, columns=16))
    assert_close(embedding(prompt=QUERY), token_vectors(*theirs, f"Query: {QUERY}{PADDING}", columns=16))


@pytest.mark.parametrize(
    "config",
    [
        {"architectures": ["Qwen3VLNemotronEmbedModel"]},
        {"architectures": ["ColQwen3_5"], "retrieval_attention_contract": "bidirectional"},
        {"architectures": ["ColQwen3"], "is_causal": False},
    ],
)
def test_a_retriever_that_attends_both_ways_is_refused(config, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    edit_json(tmp_path / "config.json", **config)
    with pytest.raises(UsageError, match="attends both ways"):
        planned(tmp_path)


@pytest.mark.parametrize(
    ("settings", "old_names"),
    [
        ({}, {"^language_model": "model"}),
        ({"use_dora": True}, None),
        ({"target_modules": ["q_proj"], "modules_to_save": ["custom_text_proj"]}, None),
    ],
    ids=["older names", "dora", "whole projection"],
)
def test_an_adapter_changes_the_decoder_and_the_projection(settings, old_names, tmp_path):
    theirs = retriever("qwen2_vl", "ColQwen2", tmp_path / "base")
    add_adapter(theirs[0], tmp_path / "base", tmp_path / "adapter", **settings)
    if old_names:
        adapters.rename(tmp_path / "adapter", old_names)
    assert_close(
        output_of(tmp_path / "adapter")(images=[PAGE]), token_vectors(*theirs, QWEN_PAGE + END, PAGE)
    )
    base, adapted = (planned(tmp_path / name).info.catalog.op_sizes.heads for name in ("base", "adapter"))
    assert base["embedding_1"].digest != adapted["embedding_1"].digest


def test_an_adapter_of_a_projection_that_its_base_lacks_is_refused(tmp_path):
    model, _ = retriever("qwen2_vl", "ColQwen2", tmp_path / "base")
    add_adapter(model, tmp_path / "plain", tmp_path / "adapter")
    with pytest.raises(UsageError, match=r"no place for .*custom_text_proj"):
        planned(tmp_path / "adapter")
