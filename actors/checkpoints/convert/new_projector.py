"""Replaces the projector of a LLaVA checkpoint that is in transformers' layout."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoProcessor, PreTrainedConfig

from vlmtap.actors.checkpoints.convert.projector import ProjectorFile, layer_name, two_layers
from vlmtap.actors.checkpoints.source import ModelSource
from vlmtap.actors.checkpoints.vocabulary import check_vocabulary
from vlmtap.actors.checkpoints.weight_files import Tensors, WeightShard, convert_shards

MODEL_TYPES = ("llava", "llava_next", "llava_onevision")


@dataclass(frozen=True)
class NewProjector:
    model: ModelSource
    projector: ProjectorFile | None

    def write_metadata(self, folder: Path) -> None:
        self._config(folder).save_pretrained(folder)
        check_vocabulary(self.model.name, self.model.commit, trust_remote_code=False)
        AutoProcessor.from_pretrained(
            self.model.name, revision=self.model.commit, trust_remote_code=False
        ).save_pretrained(folder)

    def shards(self, config: dict[str, Any]) -> Iterator[WeightShard]:
        def rule(name: str, tensor: torch.Tensor) -> Tensors:
            return {} if self.projector and layer_name(name) else {name: tensor}

        yield from convert_shards(self.model, rule)
        if self.projector:
            yield WeightShard(two_layers(self.projector.layers()))

    def _config(self, folder: Path) -> PreTrainedConfig:
        """The model's config, fitted to the projector. Its generation config is copied to `folder`."""
        config = AutoConfig.from_pretrained(
            self.model.name, revision=self.model.commit, trust_remote_code=False
        )
        if self.projector:
            layers = config.vision_feature_layer
            features = config.vision_config.hidden_size * (1 if isinstance(layers, int) else len(layers))
            width = config.text_config.hidden_size
            config.update(self.projector.settings(features, width, config.projector_hidden_act))
        if generation := self.model.file("generation_config.json"):
            shutil.copyfile(generation, folder / "generation_config.json")
        return config
