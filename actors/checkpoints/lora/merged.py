"""Merges a LoRA adapter into a model that is in transformers' layout, a retriever or a classifier."""

import json
import logging
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import AutoConfig, PreTrainedConfig

from vlmtap.actors.checkpoints.convert.own_head import MetaModelWithHead, head_weight_name
from vlmtap.actors.checkpoints.convert.unwrapped import UnwrappedModel
from vlmtap.actors.checkpoints.fingerprint import PROCESSOR_FILES, TEMPLATE_FILES, TOKENIZER_FILES
from vlmtap.actors.checkpoints.lora.adapter import MERGE_IT_YOURSELF, Adapter
from vlmtap.actors.checkpoints.meta_model import MetaModel, is_quantised, model_class
from vlmtap.actors.checkpoints.source import ModelSource
from vlmtap.actors.checkpoints.weight_files import Tensors, WeightShard, read_shards
from vlmtap.errors import UsageError

if TYPE_CHECKING:
    from vlmtap.actors.checkpoints.lora.deltas import LoraDeltas

_SHARD_BYTES = 1 << 30


@dataclass(frozen=True)
class MergedAdapter:
    model: ModelSource
    adapter: Adapter
    unwrapped: UnwrappedModel | None = None
    """The conversion that the model needs first. The adapter may also change or supply its head."""

    def write_metadata(self, folder: Path) -> None:
        self._check_base()
        config, _, changes = self._plan()
        for name in ("config.json", "generation_config.json"):
            _copy(self.model, name, folder)
        if self.unwrapped or config.to_dict() != self._base_config().to_dict():
            config.save_pretrained(folder)
        self._write_processor(folder)
        if self.unwrapped:
            head = {name: changes.apply(name, tensor) for name, tensor in self._head().items()}
            self.unwrapped.finish_metadata(folder, config, head)

    def shards(self, config: dict[str, Any]) -> Iterator[WeightShard]:
        logging.getLogger(__name__).warning(
            f"Merging {self.adapter.source.name} into {self.model.name}, once"
        )
        _, meta_model, changes = self._plan()
        twins = meta_model.twins if changes.names & meta_model.twins.keys() else {}
        pending = (changes.names | twins.keys()) - self._head().keys()
        tied: dict[str, torch.Tensor] = {}
        for shard in self.unwrapped.shards(config) if self.unwrapped else read_shards(self.model):
            names = {key: meta_model.name(key) or key for key in shard.tensors}
            if pending.isdisjoint(names.values()):
                yield shard
                continue
            tied |= {name: shard.tensors[key] for key, name in names.items() if name in twins}
            yield from _in_shards(
                (key, changes.apply(name, shard.tensors[key]))
                for key, name in names.items()
                if name not in twins
            )
            pending -= set(names.values())
        if absent := sorted(pending - {twins[name] for name in tied}):
            raise UsageError(
                f"{self.model.name!r} has no {absent[0]}, which the adapter changes; download it again"
            )
        yield from _in_shards(_untie(twins, tied, changes))

    def _check_base(self) -> None:
        name, config = self.model.name, self.model.json("config.json")
        if is_quantised(config):
            raise UsageError(
                f"{name!r} is quantised, so no adapter can be merged into it; name the unquantised model "
                "with --model, and the adapter with --adapter"
            )
        if self.unwrapped is None and model_class(config) is None:
            raise UsageError(f"transformers lacks the adapter's base, {name!r}; {MERGE_IT_YOURSELF}")

    def _head(self) -> Tensors:
        """The weights of the model's own head before any LoRA. Those that the adapter saved whole prevail."""
        if self.unwrapped is None:
            return {}
        return self.unwrapped.read_head() | {
            name: tensor
            for key, tensor in self.adapter.tensors().items()
            if (name := head_weight_name(self.unwrapped.head_layers, key.replace(".modules_to_save.", ".")))
        }

    def _meta_model(self, config: PreTrainedConfig) -> MetaModel:
        if self.unwrapped is None:
            return MetaModel(config)
        return MetaModelWithHead(config, self.unwrapped.head_layers, self._head())

    def _base_config(self) -> PreTrainedConfig:
        if self.unwrapped:
            return self.unwrapped.config()
        return AutoConfig.from_pretrained(
            self.model.name, revision=self.model.commit, trust_remote_code=False
        )

    def _plan(self) -> tuple[PreTrainedConfig, MetaModel, "LoraDeltas"]:
        """Return the merged model's config, the meta model that the adapter fits, and its deltas."""
        from vlmtap.actors.checkpoints.lora.deltas import LoraDeltas  # peft takes seconds to import

        config = self._base_config()
        meta_model = self._meta_model(config)
        changes = LoraDeltas(self.adapter, meta_model)
        text, embeddings = config.get_text_config(), meta_model.model.get_input_embeddings()
        name = next(name for name, module in meta_model.model.named_modules() if module is embeddings)
        saved = changes.replaced.get(f"{name}.weight")
        if saved is not None and len(saved) != text.vocab_size:  # Training resized the vocabulary.
            text.vocab_size = len(saved)
            meta_model = self._meta_model(config)
            changes = LoraDeltas(self.adapter, meta_model)
        changes.check()
        if changes.names & meta_model.twins.keys():
            config.tie_word_embeddings = text.tie_word_embeddings = False
        return config, meta_model, changes

    def _write_processor(self, folder: Path) -> None:
        """Copy the processor's files, preferring those saved with the adapter, which it was trained with."""
        model, adapter = self.model, self.adapter.source

        def has(source: ModelSource, *names: str) -> bool:
            return any(map(source.has, names))

        # A tokenizer that is saved alone has the language model's template, which cannot take images.
        whole = has(adapter, *PROCESSOR_FILES) or not has(model, *PROCESSOR_FILES)
        template = adapter if whole and has(adapter, *TEMPLATE_FILES) else model
        tokenizer = adapter if has(adapter, "tokenizer.json", "tokenizer.model", "vocab.json") else model
        for source, names in ((tokenizer, TOKENIZER_FILES), (template, TEMPLATE_FILES)):
            for name in names:
                _copy(source, name, folder)
        for name in PROCESSOR_FILES:
            _copy(adapter if has(adapter, name) else model, name, folder)
        if has(adapter, "preprocessor_config.json") and not has(adapter, "processor_config.json"):
            nested = model.json("processor_config.json")
            if nested.pop("image_processor", None):  # It would hide the adapter's.
                (folder / "processor_config.json").write_text(json.dumps(nested))


def _copy(source: ModelSource, name: str, folder: Path) -> None:
    if path := source.file(name):
        shutil.copyfile(path, folder / name)


def _untie(
    twins: dict[str, str], saved: Tensors, changes: "LoraDeltas"
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield both weights of each tied pair, since the adapter may change them differently."""
    for name, twin in twins.items():
        own, other = saved.get(name, saved.get(twin)), saved.get(twin, saved.get(name))
        assert own is not None and other is not None
        # Whatever the config says, transformers does not tie two that were saved with different values.
        yield name, changes.apply(name, changes.shared.get(name, own) if torch.equal(own, other) else own)


def _in_shards(tensors: Iterator[tuple[str, torch.Tensor]]) -> Iterator[WeightShard]:
    """Group tensors into shards of about 1 GiB, since merging in float32 doubles a weight's size."""
    part: Tensors = {}
    for name, tensor in tensors:
        part[name] = tensor
        if sum(one.nbytes for one in part.values()) >= _SHARD_BYTES:
            yield WeightShard(part)
            part = {}
    yield WeightShard(part)
