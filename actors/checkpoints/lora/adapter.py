"""Reads and checks a LoRA adapter in the format that peft saves."""

from dataclasses import dataclass
from typing import Any

from vlmtap.actors.checkpoints.source import ADAPTER_CONFIG, ModelSource
from vlmtap.actors.checkpoints.weight_files import Tensors, read_tensors
from vlmtap.errors import UsageError

NO_ADAPTER = "none"
"""The value of --adapter that loads a model without the adapter that is in its folder."""
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# Some training scripts keep weights here, which only their own code loads.
SIDE_FILES = ("non_lora_trainables.bin", "non_lora_state_dict.bin")
MERGE_IT_YOURSELF = "merge it with peft's merge_and_unload(), save the result and pass that as --model"

# Merging follows these settings, or they mattered only in training. Any other must be off.
_KNOWN_SETTINGS = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias", "bias"),
    *("fan_in_fan_out", "modules_to_save", "ensure_weight_tying", "base_model_name_or_path", "revision"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "peft_type"),
    *("peft_version", "task_type", "auto_mapping", "inference_mode", "lora_dropout", "runtime_config"),
    *("init_lora_weights", "eva_config", "megatron_core", "qalora_group_size"),
    *("modules_to_tie", "target_modules_to_tie"),
}
# Other initialisations, such as PiSSA, also rewrite the base model's weights.
_MERGEABLE_INITS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class Adapter:
    """An adapter's files and its parsed adapter_config.json."""

    source: ModelSource
    config: dict[str, Any]

    @classmethod
    def read(cls, source: ModelSource) -> "Adapter":
        """Read an adapter's config, and refuse one that cannot be merged exactly."""
        config = source.json(ADAPTER_CONFIG)
        if not config:
            raise UsageError(
                f"adapter {source.name!r} has no {ADAPTER_CONFIG}; name the folder that peft saved"
            )
        refused = [key for key, value in config.items() if value and key not in _KNOWN_SETTINGS]
        if config.get("init_lora_weights", True) not in _MERGEABLE_INITS:
            refused.insert(0, "init_lora_weights")
        if config.get("peft_type") != "LORA":
            refused.insert(0, "peft_type")
        if refused:
            raise UsageError(
                f"adapter {source.name!r} has {refused[0]}={config.get(refused[0])!r}, which vlmtap cannot "
                f"merge; {MERGE_IT_YOURSELF}"
            )
        return cls(source, config)

    def find_base(self, recorded: str | None) -> ModelSource:
        name = self.config.get("base_model_name_or_path")
        fix = "name the base with --model, and the adapter with --adapter"
        if not name:
            raise UsageError(f"adapter {self.source.name!r} does not say what its base model is; {fix}")
        try:
            return ModelSource.find(name, self.config.get("revision"), role="base model", recorded=recorded)
        except UsageError as error:
            raise UsageError(f"the adapter's {error}; or {fix}") from error

    def revision_of(self, model: str) -> str | None:
        """Return the revision that the adapter was trained on, if it records one and `model` is its base."""
        return self.config.get("revision") if model == self.config.get("base_model_name_or_path") else None

    def tensors(self) -> Tensors:
        for name in SIDE_FILES:
            if (side := self.source.file(name)) and read_tensors(side):
                raise UsageError(
                    f"adapter {self.source.name!r} keeps weights in {name}, which peft does not load; merge "
                    "it with the code that trained it, and pass the result as --model"
                )
        path = next(filter(None, map(self.source.file, WEIGHT_FILES)), None)
        if path is None or not (tensors := read_tensors(path)):
            raise UsageError(f"adapter {self.source.name!r} has no weights in {' or '.join(WEIGHT_FILES)}")
        return tensors


def is_adapter(source: ModelSource) -> bool:
    """Whether `source` is an adapter alone, without a whole model beside it."""
    return source.has(ADAPTER_CONFIG) and not source.has_weights()
