"""The limit on a request's tokens, which an engine and a dry run both apply."""

from vlmtap.errors import TooLargeError


def check_token_limit(prompt_tokens: int, image_tokens: int, max_new_tokens: int, most: int) -> None:
    """`image_tokens` are among the prompt's. An engine samples one token even if none is asked for."""
    new_tokens = max(max_new_tokens, 1)
    if prompt_tokens + new_tokens <= most:
        return
    fix = "shorten the request"
    if 2 * image_tokens > prompt_tokens:
        fix = (
            f"images fill {image_tokens} of them, so have the processor scale them down "
            "(for Qwen-VL, --processor-arg max_pixels=1000000)"
        )
    raise TooLargeError(
        f"{prompt_tokens} prompt tokens and {new_tokens} new ones are past the limit of "
        f"{most} tokens; {fix}, or raise the limit (engine argument max_model_len)"
    )
