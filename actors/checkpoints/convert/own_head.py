"""The head that a retriever, a classifier or a reward model has in place of the language model's.

A conversion saves its layers beside the model, where a tap's `+head` reads them.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from vlmtap.actors.checkpoints.meta_model import MetaModel
from vlmtap.actors.checkpoints.weight_files import Tensors

_WRAPPERS = re.compile(r"^(base_model\.|vlm\.|model\.)*")


@dataclass(frozen=True)
class HeadLayer:
    """One linear layer of such a head."""

    name: str
    """Its name in `+head[NAME]`."""
    modules: tuple[str, ...]
    """The module paths under which checkpoints save it."""
    file: str
    """Its file in the converted checkpoint."""
    activation: str | None = None


_PROJECTION_FILE = "embedding/head.safetensors"
_PROJECTION = (HeadLayer("embedding_1", ("custom_text_proj", "embedding_proj_layer"), _PROJECTION_FILE),)
_TWO_LAYERS = (
    HeadLayer("score_1", ("score.0",), "score_1/head.safetensors", "ReLU"),
    HeadLayer("score_2", ("score.2",), "score_2/head.safetensors"),
)

RETRIEVER_HEADS = {
    **dict.fromkeys(("ColQwen2ForRetrieval", "ColQwen2", "ColQwen2_5"), _PROJECTION),
    **dict.fromkeys(("ColQwen3", "OpsColQwen3Model", "ColQwen3_5"), _PROJECTION),
    "ColIdefics3": (HeadLayer("embedding_1", ("linear",), _PROJECTION_FILE),),
}
"""For each architecture, the layer that projects each token to its vector."""
REWARD_HEADS = dict.fromkeys(("Qwen2ForRewardModel", "Qwen2ForProcessRewardModel"), _TWO_LAYERS)
CLASSIFIER_HEAD = (HeadLayer("score_1", ("score",), "score_1/head.safetensors"),)


def head_weight_name(layers: tuple[HeadLayer, ...], key: str) -> str | None:
    """Return `NAME.weight` or `NAME.bias` if the saved tensor `key` belongs to one of these layers."""
    module, _, part = _WRAPPERS.sub("", key).rpartition(".")
    return next((f"{layer.name}.{part}" for layer in layers if module in layer.modules), None)


def write_linear(file: Path, weights: Tensors, activation: str | None) -> None:
    """Save a `weight` and any `bias` as sentence-transformers saves a dense module."""
    file.parent.mkdir(exist_ok=True)
    save_file({f"linear.{part}": tensor.contiguous() for part, tensor in weights.items()}, file)
    if activation:
        config = {"in_features": weights["weight"].shape[1], "activation_function": f"torch.nn.{activation}"}
        file.with_name("config.json").write_text(json.dumps(config))


class MetaModelWithHead(MetaModel):
    """A meta model that also has the layers of `head`, and knows the names that wrappers give its weights."""

    def __init__(
        self, config: transformers.PreTrainedConfig, layers: tuple[HeadLayer, ...], head: Tensors
    ) -> None:
        super().__init__(config)
        self._layers = layers
        for layer in layers:
            if (weight := head.get(f"{layer.name}.weight")) is not None:
                has_bias = f"{layer.name}.bias" in head
                linear: Any = torch.nn.Linear(weight.shape[-1], len(weight), has_bias, device="meta")
                self.model.add_module(layer.name, linear)
        self.tensors = self.model.state_dict()

    def name(self, key: str) -> str | None:
        names = map(super().name, spellings(key))
        return head_weight_name(self._layers, key) or next(filter(None, names), None)


def spellings(key: str) -> tuple[str, ...]:
    """The names that a wrapped model's tensor may have in the whole model."""
    inner = key.removeprefix("vlm.")
    flat = inner.removeprefix("model.").replace("language_model.model.", "language_model.", 1)
    return inner, f"model.{inner}", inner.removeprefix("model."), f"model.{flat}"
