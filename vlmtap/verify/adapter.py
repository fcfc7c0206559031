"""Attaches a LoRA adapter to the reference model with peft, without merging it."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from transformers import AutoConfig, PreTrainedConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from vlmtap.errors import UsageError


def attaches_adapter(identity: Mapping[str, Any], merged: str) -> bool:
    """Whether `identity` names an adapter that peft can attach to its base, in the class of `merged`.

    An adapter that was trained on a retriever or a classifier fits only that class, which has another head.
    The merged checkpoint is then the reference.
    """
    if "adapter" not in identity:
        return False
    from peft import PeftConfig

    base, _ = PreTrainedConfig.get_config_dict(identity["model"], revision=identity["revision"])
    adapter = PeftConfig.from_pretrained(identity["adapter"], revision=identity["adapter_revision"])
    same_class = base.get("architectures") == AutoConfig.from_pretrained(merged).architectures
    return same_class and adapter.task_type != "SEQ_CLS"


def attach_adapter(model: Any, identity: Mapping[str, Any], merged: str) -> None:
    """Load the adapter that `identity` names into `model`.

    Only the vocabulary size is read from the `merged` checkpoint, since training may have changed it.
    """
    from peft import PeftModel, load_peft_weights

    vocab_size = AutoConfig.from_pretrained(merged).get_text_config().vocab_size
    if vocab_size != model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    adapter, commit = identity["adapter"], identity["adapter_revision"]
    names = _new_names(model, load_peft_weights(adapter, "cpu", revision=commit))
    try:
        PeftModel.from_pretrained(
            model,
            adapter,
            revision=commit,
            key_mapping=names,
            torch_device="cpu",
        )
    except (ValueError, KeyError, RuntimeError) as error:
        raise UsageError(
            f"peft cannot load {adapter}, so it cannot be the judge: {str(error)[:300]}"
        ) from error


def _new_names(model: Any, keys: Iterable[str]) -> dict[str, str]:
    """Map the adapter's keys from older transformers module names to current ones. peft maps only some."""
    renamings = [one for one in get_model_conversion_mapping(model) if isinstance(one, WeightRenaming)]
    modules = dict(model.named_modules())
    return {
        f"^{re.escape(key)}$": rename_source_key(key, renamings, [])[0]
        for key in (key.removeprefix("base_model.model.") for key in keys)
        if re.sub(r"\.(lora_.*|base_layer\..*|\w+)$", "", key) not in modules
    }
