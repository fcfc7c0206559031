"""Builds transformers' model on the meta device, to learn the names and shapes of its weights."""

import copy
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

_SAME_WEIGHTS = {"TarsierForConditionalGeneration": "LlavaForConditionalGeneration"}


def model_class(config: dict[str, Any]) -> Any:
    """The class that `config` names, or None if transformers lacks it."""
    name = (config.get("architectures") or [""])[0]
    return getattr(transformers, _SAME_WEIGHTS.get(name, name), None)


def is_quantised(config: dict[str, Any]) -> bool:
    parts = (config, config.get("text_config") or {})
    return any(part.get(key) for part in parts for key in ("quantization_config", "compression_config"))


class MetaModel:
    def __init__(self, config: transformers.PreTrainedConfig) -> None:
        kind = model_class({"architectures": config.architectures})
        with torch.device("meta"):  # Another dtype would become the whole process's default while this runs.
            self.model = kind._from_config(
                copy.deepcopy(config), dtype=torch.get_default_dtype(), attn_implementation="eager"
            )
        self.tensors: dict[str, torch.Tensor] = self.model.state_dict()
        tied = self.model.all_tied_weights_keys
        self.twins: dict[str, str] = tied | {source: target for target, source in tied.items()}
        """Maps each of two tied weights to the other. A checkpoint needs only one of them."""
        transforms = get_model_conversion_mapping(self.model)
        self._renamings = [one for one in transforms if isinstance(one, WeightRenaming)]
        self._converters = [one for one in transforms if isinstance(one, WeightConverter)]

    def name(self, key: str) -> str | None:
        """Return the model's name for the saved tensor `key`, or None unless it loads unchanged."""
        if self.rearranged_into(key):
            return None
        names = (self._rename(key, renamings, [])[0] for renamings in (self._renamings, []))
        return next((name for name in names if name in self.tensors), None)

    def rearranged_into(self, key: str) -> list[str]:
        """The weights that transformers makes of `key` by splitting, stacking or transposing it."""
        name, pattern = self._rename(key, self._renamings, self._converters)
        targets: list[str] = next(
            (one.target_patterns for one in self._converters if pattern in one.source_patterns), []
        )
        return [name.replace(targets[0], target) for target in targets]

    def _rename(self, key: str, renamings: list[Any], converters: list[Any]) -> tuple[str, str | None]:
        return rename_source_key(key, renamings, converters, self.model.base_model_prefix, self.tensors)
