"""The config of a language model inside a converted checkpoint."""

from dataclasses import fields
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

_OLD_SPELLINGS = {"rope_theta", "rope_scaling", "torch_dtype"}
_NOT_INHERITED = {"architectures", "transformers_version", "id2label", "label2id"}


def decoder_config(model_type: str, settings: dict[str, Any]) -> PreTrainedConfig:
    """Keep those of `settings` that a decoder of this type has, out of a config that mixes in others."""
    kind = CONFIG_MAPPING[model_type]
    known = ({field.name for field in fields(kind)} | _OLD_SPELLINGS) - _NOT_INHERITED
    return kind(**{key: value for key, value in settings.items() if key in known})


def shared_settings(decoder: PreTrainedConfig) -> dict[str, Any]:
    """What the enclosing model's config takes from its decoder."""
    return {
        "text_config": decoder,
        "dtype": decoder.dtype,
        "tie_word_embeddings": decoder.tie_word_embeddings,
    }
