"""The settings of a checkpoint's generation_config.json that change which tokens are generated."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vlmtap.errors import BadRequestError

# Each setting, with the values that switch it off.
_ALWAYS_UNSUPPORTED: dict[str, object] = {
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "min_length": 0,
    "num_beams": 1,
    "watermarking_config": None,
    "guidance_scale": 1,
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "stop_strings": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
}
_UNSUPPORTED_IN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "min_p": 0, "top_h": None}
_MOST_SUPPRESSED = 1024
"""The size of vLLM's table of logit biases. A request with more would end the engine."""

TRANSFORMERS_DEFAULTS = {"top_k": 50}
"""The values that transformers' `generate` uses for settings that the checkpoint omits."""


@dataclass(frozen=True)
class GenerationConfig:
    """A checkpoint's sampling settings. Each default switches its setting off.

    The temperature and the length are not here, because each request chooses them.
    """

    repetition_penalty: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_new_tokens: int = 0
    suppress_tokens: tuple[int, ...] = ()
    unsupported: tuple[str, ...] = ()
    """The checkpoint's settings that vLLM cannot apply as transformers does."""

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> "GenerationConfig":
        off = _ALWAYS_UNSUPPORTED | _UNSUPPORTED_IN_SAMPLING
        return cls(
            repetition_penalty=config.get("repetition_penalty") or 1.0,
            top_k=config.get("top_k") or 0,
            top_p=config.get("top_p") or 1.0,
            min_new_tokens=config.get("min_new_tokens") or 0,
            suppress_tokens=tuple(config.get("suppress_tokens") or ()),
            unsupported=tuple(name for name in off if config.get(name) not in (None, off[name])),
        )

    def check(self, max_new_tokens: int, temperature: float) -> None:
        """Refuse a request whose tokens would not be those of transformers' `generate`."""
        if max_new_tokens and len(self.suppress_tokens) > _MOST_SUPPRESSED:
            raise BadRequestError(
                f"this model has {len(self.suppress_tokens)} suppress_tokens, and vLLM can apply at most "
                f"{_MOST_SUPPRESSED}; to generate without them, use the engine argument "
                'override_generation_config={"suppress_tokens":null}'
            )
        for name in self.unsupported if max_new_tokens else ():
            if temperature or name in _ALWAYS_UNSUPPORTED:
                raise BadRequestError(
                    f"this model's generation_config.json sets {name}, which vLLM cannot apply; to generate "
                    f'without it, use the engine argument override_generation_config={{"{name}":null}}'
                )

    def in_effect(self, max_new_tokens: int, temperature: float) -> dict[str, Any]:
        """The settings that can change the tokens of such a request, as a store records them."""
        names = ["repetition_penalty", "min_new_tokens", "suppress_tokens"]
        if temperature:
            names += ["top_k", "top_p"]
        neutral = GenerationConfig()
        changed = {
            name: getattr(self, name) for name in names if getattr(self, name) != getattr(neutral, name)
        }
        return changed if max_new_tokens else {}
