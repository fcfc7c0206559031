"""The point `score`: the converted checkpoint, its heads and its prompt, against the authors' libraries."""

import pickle
import shutil
from dataclasses import replace

import PIL.Image
import pytest
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from tests.actors.checkpoints.test_embedders import planned
from tests.tiny import build, picture
from tests.tiny.retrievers import add_adapter, edit_json
from tests.tiny.scorers import (
    JUDGE,
    classifier,
    cross_encoder,
    qwen3_vl_reranker,
    qwen3_vl_score,
    qwen_reranker,
)
from vlmtap.actors.checkpoints.checkpoint import Pooler
from vlmtap.actors.checkpoints.fingerprint import PROCESSOR_FILES, TEMPLATE_FILES, TOKENIZER_FILES
from vlmtap.actors.checkpoints.resolve import resolve_checkpoint
from vlmtap.actors.preprocess.prompt_processor import PromptProcessor
from vlmtap.errors import BadRequestError, UsageError
from vlmtap.taps.heads import read_head
from vlmtap.types.request_fields import RequestFields
from vlmtap.types.settings import ModelSettings
from vlmtap.verify.reference import Reference

PAGE, PHOTO = picture(120, 90, seed=1), picture(70, 100, seed=2)
QUERY, DOCUMENT = "A red {cat}", "It is a dog"
CHAT = [{"role": "user", "content": "What is it?"}, {"role": "assistant", "content": "A cat"}]


def pair(query=QUERY, document=DOCUMENT):
    return [{"role": "query", "content": query}, {"role": "document", "content": document}]


def output_of(folder, **settings):
    """Return a function from a request's fields to its one feature, as the reference computes it.

    The function also checks that the engine would get the same tokens.
    """
    plan = planned(folder, **settings)
    plan.source.materialise()
    reference = Reference(plan.checkpoint, "float32", heads=plan.settings.heads, identity=plan.info.identity)
    prompt_processor = PromptProcessor(plan)

    def output(**fields):
        request, images = RequestFields(**fields).to_request(plan.info)
        request = replace(request, images=tuple(images))
        token_ids = prompt_processor.prepare(request).layout.token_ids
        record = reference.extract(request, plan.info.catalog.bind(request.taps))
        assert record.prompt_token_ids == token_ids
        (feature,) = record.features.values()
        return feature

    return output


def assert_close(got, expected):
    expected = torch.as_tensor(expected).detach()
    torch.testing.assert_close(got, expected.reshape(-1) if got.ndim == 1 else expected, atol=1e-4, rtol=0)


def test_qwen3_vl_reranker(tmp_path):
    folder = qwen3_vl_reranker(tmp_path)
    score = output_of(folder)
    assert_close(score(prompt=QUERY, images=[PAGE]), qwen3_vl_score(folder, [QUERY], [PAGE]))
    assert_close(score(messages=pair()), qwen3_vl_score(folder, [QUERY], [DOCUMENT]))
    assert_close(score(messages=pair(document="")), qwen3_vl_score(folder, [QUERY], []))
    assert_close(
        score(messages=pair("<image>", f"{DOCUMENT}<image>"), images=[PHOTO, PAGE], system="Find it"),
        qwen3_vl_score(folder, [PHOTO], [PAGE, DOCUMENT], "Find it"),
    )
    for fields in ({"images": [PAGE]}, {"prompt": QUERY}, {"messages": CHAT}, {"messages": pair()[:1]}):
        with pytest.raises(BadRequestError, match="needs a query and a document"):
            score(**fields)
    with pytest.raises(BadRequestError, match="are for the tap score"):
        score(messages=pair(), taps=["final:last"])
    with pytest.raises(BadRequestError, match="at most 10240 tokens"):
        score(messages=pair(document="\x01" * 10240))


@torch.no_grad()
def test_qwen3_reranker_follows_its_authors_even_with_a_module_list(tmp_path):
    base = qwen_reranker("qwen3", tmp_path / "base")
    folder, _ = cross_encoder(base, tmp_path / "Qwen3-Reranker-0.6B", activation_fn=torch.nn.Identity())
    model, tokenizer = hf.AutoModelForCausalLM.from_pretrained(base), hf.AutoTokenizer.from_pretrained(base)
    prompt = (
        f"<|im_start|>system\n{JUDGE}<|im_end|>\n<|im_start|>user\n<Instruct>: Given a web search query, "
        f"retrieve relevant passages that answer the query\n<Query>: {QUERY}\n<Document>: {DOCUMENT}"
        "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    logits = model(**tokenizer(prompt, return_tensors="pt")).logits[0, -1]
    expected = logits[tokenizer.convert_tokens_to_ids(["no", "yes"])].softmax(0)[1]
    assert_close(output_of(folder)(messages=pair()), expected)

    copy = hf.AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    no, yes = model.lm_head.weight[tokenizer.convert_tokens_to_ids(["no", "yes"])]
    copy.score.weight.copy_(yes - no)
    for part in (copy, tokenizer):
        part.save_pretrained(tmp_path / "Qwen3-Reranker-0.6B-seq-cls")
    assert_close(output_of(tmp_path / "Qwen3-Reranker-0.6B-seq-cls")(messages=pair()), expected)


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_a_classifier(family, tmp_path):
    folder, model, processor = classifier(family, tmp_path, labels=3)
    tokenizer, score = getattr(processor, "tokenizer", processor), output_of(folder)
    assert_close(score(prompt=QUERY), model(**tokenizer(QUERY, return_tensors="pt")).logits)
    both = model(**tokenizer(QUERY, DOCUMENT, return_tensors="pt")).logits
    assert_close(score(messages=pair(), taps=["score+softmax"]), both.softmax(-1))
    if family != "llama":
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUERY}]}
        inputs = processor(text=[processor.apply_chat_template([turn])], images=[PAGE], return_tensors="pt")
        assert_close(score(prompt=QUERY, images=[PAGE]), model(**inputs).logits)


def test_a_reward_is_read_at_the_last_token_that_is_not_padding(tmp_path):
    folder, model, tokenizer = classifier("llama", tmp_path, pads_with_end=True)
    tokenizer.chat_template = tokenizer.chat_template.replace("{{ '\\n' }}", "")
    tokenizer.save_pretrained(folder)
    inputs = tokenizer.apply_chat_template(CHAT, return_tensors="pt")
    assert inputs["input_ids"][0, -1] == model.config.pad_token_id
    assert_close(output_of(folder)(messages=CHAT), model(**inputs).logits)


@pytest.mark.parametrize(("name", "labels"), [("Qwen2ForRewardModel", 1), ("Qwen2ForProcessRewardModel", 2)])
def test_a_head_of_two_layers(name, labels, tmp_path):
    folder, model, tokenizer = classifier("qwen3", tmp_path)
    head = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, labels))
    weights = load_file(folder / "model.safetensors")
    del weights["score.weight"]
    save_file(weights | head.state_dict(prefix="score."), folder / "model.safetensors")
    edit_json(
        folder / "config.json", architectures=[name], auto_map={"AutoModel": f"modeling_qwen2_rm.{name}"}
    )
    expected = head(
        model.model(**tokenizer.apply_chat_template(CHAT, return_tensors="pt")).last_hidden_state[0]
    )
    assert_close(output_of(folder)(messages=CHAT), expected[-1] if labels == 1 else expected)
    if labels == 2:
        (steps,) = planned(folder).info.catalog.bind(['score:match["<extra_0>"]+softmax'])
        assert (steps.column.width, steps.column.one_row) == (2, False)


@torch.no_grad()
def test_an_adapter_that_makes_a_classifier_of_a_language_model(tmp_path):
    base = build("qwen3", tmp_path / "base", layers=2)
    model = hf.AutoModelForSequenceClassification.from_pretrained(base, num_labels=2)
    model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=4, target_modules="all-linear")).eval()
    for weight in model.parameters():
        weight += 0.03 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(tmp_path / "adapter")
    inputs = hf.AutoTokenizer.from_pretrained(base)(QUERY, return_tensors="pt")
    assert_close(output_of(tmp_path / "adapter")(prompt=QUERY), model(**inputs).logits)


def test_an_adapter_of_a_classifier_with_its_own_code_has_no_score(tmp_path):
    base, _, _ = classifier("qwen3", tmp_path)
    model = hf.AutoModelForSequenceClassification.from_pretrained(base)
    add_adapter(model, base, tmp_path / "adapter", task_type="SEQ_CLS", target_modules=["q_proj"])
    inputs = hf.AutoTokenizer.from_pretrained(base)(QUERY, return_tensors="pt")
    assert_close(output_of(tmp_path / "adapter")(prompt=QUERY), model(**inputs).logits)
    edit_json(base / "config.json", auto_map={"AutoModelForSequenceClassification": "own.Classifier"})
    with pytest.raises(BadRequestError, match="has its own code"):
        planned(tmp_path / "adapter").info.catalog.bind(["score"])


def test_a_cross_encoder_of_token_logits(tmp_path):
    from sentence_transformers.cross_encoder import modules

    first = modules.Transformer(
        str(build("qwen3_vl", tmp_path / "base", layers=2)), transformer_task="any-to-any"
    )
    first.processor.chat_template = {
        "default": "unused",
        "pairs": first.processor.chat_template.replace("ASSISTANT:", "Answer:"),
    }
    first.processing_kwargs = {"chat_template": {"chat_template": "pairs", "add_generation_prompt": True}}
    folder, theirs = cross_encoder(
        None,
        tmp_path / "model",
        modules=[first, modules.LogitScore(40, 41)],
        activation_fn=torch.nn.Identity(),
        prompts={"find": "Find it."},
        default_prompt_name="find",
    )
    score = output_of(folder)
    assert_close(score(messages=pair()), theirs.predict((QUERY, DOCUMENT)))
    assert_close(score(prompt=QUERY, images=[PAGE]), theirs.predict((QUERY, PIL.Image.fromarray(PAGE))))
    assert_close(score(messages=pair(), system="No"), theirs.predict((QUERY, DOCUMENT), prompt="No"))


@pytest.mark.parametrize("has_template", [False, True])
def test_a_cross_encoder_of_a_classifier(has_template, tmp_path):
    base, _, _ = classifier("llama", tmp_path)
    if not has_template:
        (base / "chat_template.jinja").unlink()
    folder, theirs = cross_encoder(base, tmp_path / "saved", prompts={"a": "Q: "}, default_prompt_name="a")
    assert_close(output_of(folder)(messages=pair()), theirs.predict((QUERY, DOCUMENT)))
    if has_template:
        (folder / "chat_template.jinja").write_text("{{ messages[0]['content'] }}")
        with pytest.raises(BadRequestError, match="leaves out the document"):
            planned(folder).info.catalog.bind(["score"])


def test_a_cross_encoder_that_pools(tmp_path):
    from sentence_transformers.sentence_transformer import modules

    steps = [
        modules.Transformer(str(build("qwen3", tmp_path / "base", layers=2))),
        modules.Pooling(256, "lasttoken"),
    ]
    steps.append(modules.Dense(256, 1, activation_function=torch.nn.Identity(), module_output_name="scores"))
    folder, theirs = cross_encoder(None, tmp_path / "model", modules=steps)
    assert_close(output_of(folder)(messages=pair()), theirs.predict((QUERY, DOCUMENT)))


def test_each_node_writes_the_fixed_heads(tmp_path, cache):
    plan = planned(qwen_reranker("qwen3", tmp_path / "Qwen3-Reranker-0.6B"))
    shutil.rmtree(cache)
    pickle.loads(pickle.dumps(plan)).source.materialise()
    assert (
        read_head("score_1", str(plan.settings.heads["score_1"])).shape()
        == plan.info.catalog.op_sizes.heads["score_1"]
    )


def test_a_cache_without_sentence_transformers_files_serves_offline(tmp_path, offline_hub):
    snapshot = offline_hub(build("qwen3", tmp_path / "plain", layers=1), listed=False)
    absent = snapshot.parents[1] / ".no_exist" / snapshot.name
    absent.mkdir(parents=True)
    for name in ("modules.json", "adapter_config.json", *PROCESSOR_FILES, *TEMPLATE_FILES, *TOKENIZER_FILES):
        if not (snapshot / name).exists():
            (absent / name).touch()
    assert resolve_checkpoint(ModelSettings(model="org/plain")).pooler == Pooler()


def test_what_has_no_score_says_why(tmp_path):
    folder, _, _ = classifier("qwen3", tmp_path)
    with pytest.raises(BadRequestError, match=r"the score of .* is not defined by its authors"):
        planned(tmp_path / "base").info.catalog.bind(["score"])
    with pytest.raises(BadRequestError, match=r"the embedding of .* is not defined by its authors"):
        planned(folder).info.catalog.bind(["embedding"])
    edit_json(folder / "config.json", sentence_transformers={"activation_fn": "own.Activation"})
    info = planned(folder).info
    assert (info.default_taps, info.checked_taps) == (("score",), ("final:last",))
    with pytest.raises(BadRequestError, match=r"its activation is own\.Activation"):
        info.catalog.bind(["score"])

    config = hf.BertConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    hf.BertForSequenceClassification(config).save_pretrained(tmp_path / "bert")
    with pytest.raises(UsageError, match="cannot run an encoder"):
        planned(tmp_path / "bert")
