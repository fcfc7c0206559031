"""Converts a checkpoint that lacks the language model's head, or wraps the model in a class of its own."""

import json
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_MAPPING_NAMES,
)

from vlmtap.actors.checkpoints.convert.own_head import (
    CLASSIFIER_HEAD,
    RETRIEVER_HEADS,
    REWARD_HEADS,
    HeadLayer,
    MetaModelWithHead,
    head_weight_name,
    spellings,
    write_linear,
)
from vlmtap.actors.checkpoints.fingerprint import PROCESSOR_FILES, TEMPLATE_FILES, TOKENIZER_FILES
from vlmtap.actors.checkpoints.meta_model import is_quantised
from vlmtap.actors.checkpoints.source import ModelSource
from vlmtap.actors.checkpoints.weight_files import (
    Tensors,
    WeightShard,
    convert_shards,
    read_shapes,
    read_tensor,
    shard_path,
)
from vlmtap.errors import UsageError

CLASSIFIER_SUFFIX = "ForSequenceClassification"

_WHOLE_MODELS = {**MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, **MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
# Some publishers give these architectures a model_type of their own.
_MODEL_TYPES = {"ColQwen3": "qwen3_vl", "OpsColQwen3Model": "qwen3_vl", "ColQwen3_5": "qwen3_5"}
_RETRIEVAL_PROCESSOR_SETTINGS = re.compile(
    r"auto_map|processor_class|query_prefix|\w+_prompt_(prefix|suffix)"
)
_DRAFT_HEAD = "mtp."


def find_wrapped(model: ModelSource, config: dict[str, Any]) -> "UnwrappedModel | None":
    """Return the conversion of a bare model, a retriever, a classifier or a reward model, or else None."""
    architecture, kind = (config.get("architectures") or [""])[0], config.get("model_type")
    _refuse_bidirectional(model, architecture, config)
    if architecture in RETRIEVER_HEADS:
        return UnwrappedModel(model, RETRIEVER_HEADS[architecture])
    if kind not in _WHOLE_MODELS or is_quantised(config):
        return None
    if architecture in REWARD_HEADS:
        return UnwrappedModel(model, REWARD_HEADS[architecture])
    if _is_plain_classifier(architecture, config):
        return UnwrappedModel(model, CLASSIFIER_HEAD)
    is_bare = architecture == MODEL_MAPPING_NAMES.get(kind) != _WHOLE_MODELS[kind]
    return UnwrappedModel(model) if is_bare else None


def _is_plain_classifier(architecture: str, config: dict[str, Any]) -> bool:
    """Whether it is transformers' classifier, or is named after the whole model, as vLLM's are."""
    whole = _WHOLE_MODELS[config["model_type"]].rpartition("For")[0]
    is_known = architecture == whole + CLASSIFIER_SUFFIX or hasattr(transformers, architecture)
    has_own_code = f"AutoModel{CLASSIFIER_SUFFIX}" in config.get("auto_map", {})
    return architecture.endswith(CLASSIFIER_SUFFIX) and is_known and not has_own_code


def _refuse_bidirectional(model: ModelSource, architecture: str, config: dict[str, Any]) -> None:
    declared = architecture in RETRIEVER_HEADS and any(
        part.get("is_causal") is False or part.get("retrieval_attention_contract") not in (None, "causal")
        for part in (config, config.get("text_config") or {})
    )
    if declared or architecture == "Qwen3VLNemotronEmbedModel":
        raise UsageError(
            f"{model.name!r} attends both ways over its whole prompt, and vlmtap runs only causal decoders; "
            "use its authors' code for it"
        )


@dataclass(frozen=True)
class UnwrappedModel:
    """Gives a checkpoint the class of the whole model, and saves the layers of its own head apart."""

    model: ModelSource
    head_layers: tuple[HeadLayer, ...] = ()

    def write_metadata(self, folder: Path) -> None:
        head, config = self.read_head(), self.config()
        config.save_pretrained(folder)
        for name in (*PROCESSOR_FILES, *TEMPLATE_FILES, *TOKENIZER_FILES):
            if path := self.model.file(name):
                shutil.copyfile(path, folder / name)
        self.finish_metadata(folder, config, head)

    def shards(self, config: dict[str, Any]) -> Iterator[WeightShard]:
        meta_model = MetaModelWithHead(transformers.AutoConfig.for_model(**config), (), {})

        def placed(key: str, tensor: torch.Tensor) -> Tensors:
            if head_weight_name(self.head_layers, key) or key.startswith(_DRAFT_HEAD):
                return {}
            stacked = (
                one
                for one in spellings(key)
                if not meta_model.tensors.keys().isdisjoint(meta_model.rearranged_into(one))
            )
            if name := meta_model.name(key) or next(stacked, None):
                return {name: tensor}
            raise UsageError(f"{key} of {self.model.name!r} has no place in {config['architectures'][0]}")

        return convert_shards(self.model, placed)

    def config(self) -> transformers.PreTrainedConfig:
        outer = self.model.json("config.json")
        inner = outer.get("vlm_config") or outer
        kind = inner["model_type"]
        if kind not in _WHOLE_MODELS:
            kind = _MODEL_TYPES.get(outer["architectures"][0], kind)
        if kind not in _WHOLE_MODELS:
            raise UsageError(f"transformers lacks the model_type of {self.model.name!r}, {kind}")
        settings = {name: value for name, value in inner.items() if name not in ("auto_map", "model_type")}
        config = transformers.AutoConfig.for_model(
            kind, **settings | {"architectures": [_WHOLE_MODELS[kind]]}
        )
        config.dtype = outer.get("dtype") or outer.get("torch_dtype") or config.dtype
        return config

    def read_head(self) -> Tensors:
        """Return the weights that the checkpoint has of its head, under `head_weight_name`."""
        names = self.model.shard_names() if self.head_layers else []
        return {
            name: read_tensor(path, key)
            for path in (shard_path(self.model, name) for name in names)
            for key in read_shapes(path)
            if (name := head_weight_name(self.head_layers, key))
        }

    def finish_metadata(self, folder: Path, config: transformers.PreTrainedConfig, head: Tensors) -> None:
        """Save the head, and replace a retriever's processor, whose files must be in `folder` already."""
        for layer in self.head_layers:
            weights = {
                part: head[name] for part in ("weight", "bias") if (name := f"{layer.name}.{part}") in head
            }
            if "weight" not in weights:
                raise UsageError(
                    f"{self.model.name!r} lacks {layer.modules[0]}.weight; vlmtap needs a decoder that was "
                    "saved with this head, and cannot run an encoder such as BERT"
                )
            write_linear(folder / layer.file, weights, layer.activation)
        if self.head_layers in RETRIEVER_HEADS.values():
            _write_plain_processor(folder, config)


def _write_plain_processor(folder: Path, config: Any) -> None:
    """Save the model's ordinary processor, since a retrieval one wraps every text in its own prompt."""
    for path in folder.glob("*_config.json"):
        settings = json.loads(path.read_bytes(), object_hook=_without_retrieval_settings)
        path.write_text(json.dumps(settings, sort_keys=True))
    parts = {
        "image_processor": transformers.AutoImageProcessor.from_pretrained(folder),
        "tokenizer": transformers.AutoTokenizer.from_pretrained(folder),
    }
    kind = transformers.PROCESSOR_MAPPING[type(config)]
    if "video_processor" in kind.get_attributes():
        is_qwen3 = kind is transformers.Qwen3VLProcessor
        video = transformers.Qwen3VLVideoProcessor() if is_qwen3 else transformers.Qwen2VLVideoProcessor()
        kind(**parts, video_processor=video).save_pretrained(folder)


def _without_retrieval_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value for name, value in settings.items() if not _RETRIEVAL_PROCESSOR_SETTINGS.fullmatch(name)
    }
