"""`LoraDeltas`, which applies an adapter to a model's weights, using peft's layers for the arithmetic."""

import copy
import re
from collections import defaultdict
from typing import Any

import torch
from peft import LoraConfig, get_peft_model_state_dict, inject_adapter_in_model, set_peft_model_state_dict
from peft.utils.other import get_pattern_key

from vlmtap.actors.checkpoints.lora.adapter import MERGE_IT_YOURSELF, Adapter
from vlmtap.actors.checkpoints.meta_model import MetaModel
from vlmtap.actors.checkpoints.weight_files import Tensors
from vlmtap.errors import UsageError

_FACTOR = re.compile(r"(.+)\.(lora_.+)")
_WRAPPER = re.compile(r"\.(base_layer|modules_to_save|original_module)\.")
_LAYER = "layer"
_LAYER_SETTINGS = ("use_rslora", "use_dora", "lora_bias", "fan_in_fan_out")


class LoraDeltas:
    """An adapter's tensors, grouped by the weight that they change. One that fits none is refused."""

    def __init__(self, adapter: Adapter, meta_model: MetaModel) -> None:
        self._adapter, self._meta_model = adapter, meta_model
        self.replaced: Tensors = {}
        """The weights that are replaced whole: `modules_to_save`, trained biases and saved embeddings."""
        self._factors: dict[str, Tensors] = defaultdict(dict)
        self._trained_as: dict[str, str] = {}
        self.shared: Tensors = {}
        """New values for weights that are tied to a replaced one."""
        for saved, tensor in adapter.tensors().items():
            key = saved.removeprefix("base_model.model.")
            factor = _FACTOR.fullmatch(key)
            name = meta_model.name(f"{factor[1]}.weight" if factor else _WRAPPER.sub(".", key))
            if name is None:
                raise self._misfit(f"the model has no place for {saved}")
            if not tensor.isfinite().all():
                raise UsageError(f"{saved} of adapter {adapter.source.name!r} is not finite; train it again")
            if factor:
                module = name.removesuffix(".weight")
                self._trained_as[module] = factor[1]
                held, slot = self._factors[module], f"{_LAYER}.{factor[2]}"
            else:
                held, slot = self.replaced, name
                if name in meta_model.twins and not self._is_own_copy(key):
                    self.shared[meta_model.twins[name]] = tensor
                if ".original_module." in key:  # Its trained copy runs in its place.
                    continue
            if slot in held and not torch.equal(held[slot], tensor):
                raise self._misfit(f"it holds {saved} under two names, with other values")
            held[slot] = tensor
        parts = ("weight", "bias") if adapter.config.get("lora_bias") else ("weight",)
        self._adapted = {f"{module}.{part}" for module in self._factors for part in parts}

    @property
    def names(self) -> set[str]:
        return self._adapted | self.replaced.keys()

    def check(self) -> None:
        """Refuse shapes that do not fit. Needs none of the model's weights."""
        for name in sorted(self.names):
            if name not in self._meta_model.tensors:
                raise self._misfit(f"the model has no {name}")
            shape = list(self._meta_model.tensors[name].shape)
            if name in self.replaced and list(self.replaced[name].shape) != shape:
                raise self._misfit(f"its {name} is {list(self.replaced[name].shape)}, and must be {shape}")
        for module, factors in self._factors.items():
            with torch.device("meta"):
                holder = self._wrap(module, copy.deepcopy(self._meta_model.model.get_submodule(module)))
            expected = get_peft_model_state_dict(holder, save_embedding_layers=False)
            for slot in sorted(expected | factors):
                found, needed = (
                    list(one[slot].shape) if slot in one else "absent" for one in (factors, expected)
                )
                if found != needed:
                    key = self._trained_as[module] + slot.removeprefix(_LAYER)
                    raise self._misfit(f"its {key} is {found}, and must be {needed}")

    @torch.no_grad()
    def apply(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Return the weight `name` with the adapter applied.

        A merged weight stays in float32, because 16 bits would round away much of a small update.
        """
        tensor = self.replaced.get(name, tensor)
        if name not in self._adapted:
            return tensor
        module, _, part = name.rpartition(".")
        layer = copy.deepcopy(self._meta_model.model.get_submodule(module)).float().to_empty(device="cpu")
        for parameter in layer.parameters():  # A bias and its weight may lie in different shards.
            parameter.zero_()
        if tensor.shape != (shape := layer.get_parameter(part).shape):
            raise self._misfit(
                f"the model's {name} is {list(tensor.shape)}, and its config says {list(shape)}"
            )
        layer.get_parameter(part).copy_(tensor)
        # Peft initialises its layers randomly, which must not disturb the user's random state.
        with torch.random.fork_rng(devices=[]):
            holder = self._wrap(module, layer)
        set_peft_model_state_dict(holder, self._factors[module])
        holder[_LAYER].merge()
        return layer.get_parameter(part).detach()

    def _wrap(self, module: str, layer: torch.nn.Module) -> Any:
        """Return a module that holds only `layer`, wrapped in peft's LoRA layer."""
        config, trained_as = self._adapter.config, self._trained_as[module]
        settings = {key: config[key] for key in _LAYER_SETTINGS if key in config}
        for key, by_module in (("r", "rank_pattern"), ("lora_alpha", "alpha_pattern")):
            # The patterns name modules as the release that trained the adapter did.
            patterns = config.get(by_module) or {}
            usual = config.get(key, getattr(LoraConfig, key))
            settings[key] = patterns.get(get_pattern_key(patterns, trained_as), usual)
        try:
            lora = LoraConfig(target_modules=[_LAYER], **settings)
            return inject_adapter_in_model(lora, torch.nn.ModuleDict({_LAYER: layer}))
        except (ValueError, TypeError) as error:
            cause = str(error).partition("\n")[0]
            raise self._misfit(f"peft cannot adapt {trained_as} ({cause})") from error

    def _is_own_copy(self, key: str) -> bool:
        """Whether `key` is in `modules_to_save`, which peft copies and so unties. Others stay tied."""
        copied = ("modules_to_save", *(self._adapter.config.get("modules_to_save") or ()))
        return key.rpartition(".")[0].endswith(copied)

    def _misfit(self, cause: str) -> UsageError:
        return UsageError(
            f"adapter {self._adapter.source.name!r} does not fit this "
            f"{type(self._meta_model.model).__name__}: "
            f"{cause}; check that --model is its base, or {MERGE_IT_YOURSELF}"
        )
