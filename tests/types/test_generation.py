"""Generation settings that vLLM's sampler has no room for."""

import pytest

from vlmtap.errors import BadRequestError
from vlmtap.types.generation import GenerationConfig


def test_more_suppressed_tokens_than_the_sampler_holds_are_refused_when_generating():
    GenerationConfig.from_dict({"suppress_tokens": list(range(1024))}).check(4, 0.0)
    too_many = GenerationConfig.from_dict({"suppress_tokens": list(range(1025))})
    too_many.check(0, 0.0)
    with pytest.raises(BadRequestError, match=r"1025 suppress_tokens.*override_generation_config"):
        too_many.check(4, 0.0)
