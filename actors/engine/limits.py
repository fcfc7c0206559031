"""The limits of a service that can be checked only once a request's rows are known."""

from vlmtap.actors.engine.budget import BUDGET_BYTES
from vlmtap.actors.engine.cost import prompt_cost
from vlmtap.actors.engine.record_builder import RecordBuilder
from vlmtap.errors import TooLargeError
from vlmtap.types.engine_info import EngineInfo, Limits


def most_tokens(limits: Limits, info: EngineInfo) -> int:
    return min(info.max_tokens, limits.max_tokens or info.max_tokens)


def check_limits(builder: RecordBuilder, limits: Limits, info: EngineInfo) -> None:
    if limits.max_feature_bytes is not None:
        if builder.record_bytes > limits.max_feature_bytes:
            raise TooLargeError(
                f"these taps make {builder.record_bytes} bytes, past the limit of "
                f"{limits.max_feature_bytes} on a reply's size; tap fewer rows or layers, or pool them"
            )
        if builder.feature_bytes > (most := max(limits.max_feature_bytes, BUDGET_BYTES)):
            raise TooLargeError(
                f"these taps need {builder.feature_bytes} bytes before they are pooled, past the limit of "
                f"{most}; tap fewer rows or layers, or generate fewer tokens"
            )
    if limits.max_tap_cost is not None:
        tokens = most_tokens(limits, info)
        prompts = builder.cost(info.catalog.op_sizes) / prompt_cost(info.catalog, tokens)
        if prompts > limits.max_tap_cost:
            raise TooLargeError(
                f"these taps are as much work as {prompts:.1f} prompts of {tokens} tokens, past the limit of "
                f"{limits.max_tap_cost:g}; tap fewer rows or layers, or split the taps among requests"
            )
