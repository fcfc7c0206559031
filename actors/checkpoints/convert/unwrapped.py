"""Converts an embedding checkpoint that lacks its output head, or wraps the model in its own class."""

import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_MAPPING_NAMES,
)

from vlmtap.actors.checkpoints.fingerprint import PROCESSOR_FILES, TEMPLATE_FILES, TOKENIZER_FILES
from vlmtap.actors.checkpoints.meta_model import MetaModel, is_quantised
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

HEAD_FILE = "embedding/head.safetensors"
TOKEN_HEADS = {
    "ColQwen2ForRetrieval": "embedding_proj_layer.",
    "ColQwen2": "custom_text_proj.",
    "ColQwen2_5": "custom_text_proj.",
    "ColIdefics3": "linear.",
}
"""For each architecture, the prefix of the linear layer that projects each token to its vector."""

_WHOLE_MODELS = {**MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, **MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}


def is_wrapped(config: dict[str, Any]) -> bool:
    architecture, kind = (config.get("architectures") or [""])[0], config.get("model_type")
    bare = kind in _WHOLE_MODELS and architecture == MODEL_MAPPING_NAMES.get(kind) != _WHOLE_MODELS[kind]
    return architecture in TOKEN_HEADS or (bare and not is_quantised(config))


@dataclass(frozen=True)
class UnwrappedEmbedder:
    model: ModelSource

    def write_metadata(self, folder: Path) -> None:
        outer = self.model.json("config.json")
        inner = outer.get("vlm_config") or outer
        settings = {name: value for name, value in inner.items() if name not in ("auto_map", "model_type")}
        settings["architectures"] = [_WHOLE_MODELS[inner["model_type"]]]
        config = transformers.AutoConfig.for_model(inner["model_type"], **settings)
        config.dtype = outer.get("dtype") or outer.get("torch_dtype") or config.dtype
        config.save_pretrained(folder)
        for name in (*PROCESSOR_FILES, *TEMPLATE_FILES, *TOKENIZER_FILES):
            if path := self.model.file(name):
                shutil.copyfile(path, folder / name)
        if self._head:
            self._write_head(folder / HEAD_FILE)
            _write_plain_processor(folder, config)

    def shards(self, config: dict[str, Any]) -> Iterator[WeightShard]:
        meta_model = MetaModel(transformers.AutoConfig.for_model(**config))

        def placed(key: str, tensor: torch.Tensor) -> Tensors:
            if self._head and key.startswith(self._head):
                return {}
            inner = key.removeprefix("vlm.")
            for spelling in (inner, f"model.{inner}", inner.removeprefix("model.")):
                if name := meta_model.name(spelling):
                    return {name: tensor}
            raise UsageError(f"{key} of {self.model.name!r} has no place in {config['architectures'][0]}")

        return convert_shards(self.model, placed)

    @property
    def _head(self) -> str | None:
        return TOKEN_HEADS.get(self.model.json("config.json")["architectures"][0])

    def _write_head(self, file: Path) -> None:
        start = str(self._head)
        paths = [shard_path(self.model, name) for name in self.model.shard_names()]
        head = {
            key: read_tensor(path, key)
            for path in paths
            for key in read_shapes(path)
            if key.startswith(start)
        }
        if not head:
            raise UsageError(f"{self.model.name!r} lacks {start}weight; save the whole model")
        file.parent.mkdir()
        save_file(head, file)


def _write_plain_processor(folder: Path, config: Any) -> None:
    """Save the model's ordinary processor, since a retrieval one wraps every text in its own prompt."""
    for path in folder.glob("*_config.json"):
        settings = json.loads(path.read_bytes())
        kept = settings.keys() - {"processor_class", "visual_prompt_prefix", "query_prefix"}
        path.write_text(json.dumps({name: settings[name] for name in sorted(kept)}))
    parts = {
        "image_processor": transformers.AutoImageProcessor.from_pretrained(folder),
        "tokenizer": transformers.AutoTokenizer.from_pretrained(folder),
    }
    kind = transformers.PROCESSOR_MAPPING[type(config)]
    if "video_processor" in kind.get_attributes():
        kind(**parts, video_processor=transformers.Qwen2VLVideoProcessor()).save_pretrained(folder)
