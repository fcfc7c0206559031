"""Tokenises a prompt with the options of vLLM's embeddings request, such as truncation."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from vlmtap.actors.planning.plan import EnginePlan
from vlmtap.actors.preprocess.chat_template import needs_special_tokens, render_chat, tokenizer_of
from vlmtap.actors.preprocess.layout import PromptLayout
from vlmtap.deployments.threads import in_thread
from vlmtap.errors import BadRequestError
from vlmtap.types.recipe import recipe_points
from vlmtap.types.request import Message, Request


@dataclass(frozen=True)
class TokenizerOptions:
    """The options of one request. None selects the behaviour of every other route."""

    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    most_tokens: int | None = None
    cut_side: Literal["left", "right"] = "right"
    enable_thinking: bool | None = None

    @property
    def changes_template(self) -> bool:
        chosen = (self.add_generation_prompt, self.add_special_tokens, self.enable_thinking)
        return self.continue_final_message or any(flag is not None for flag in chosen)


class Retokenizer:
    """Applies `TokenizerOptions` to a prompt. `lay_out` tells it which tokens belong to images."""

    def __init__(self, plan: EnginePlan, lay_out: Callable[[Request], Awaitable[PromptLayout]]) -> None:
        self._plan, self._lay_out = plan, lay_out
        self._templating = asyncio.Lock()

    async def token_ids(self, request: Request, options: TokenizerOptions) -> list[int] | None:
        """Returns the prompt's new token ids, or None if the options change nothing."""
        token_ids = None
        if request.video or recipe_points(request.taps):
            raise BadRequestError(
                "a video, and the taps embedding and score, have their own prompt; "
                "drop truncate_prompt_tokens and the template's flags"
            )
        if options.changes_template and isinstance(request.prompt, tuple):
            async with self._templating:
                token_ids = await in_thread(self._templated, request.prompt, options)
            request = replace(request, prompt=token_ids)
        if (most := options.most_tokens) is None:
            return token_ids
        layout = await self._lay_out(request)
        if len(layout.images) < len(request.images):
            raise BadRequestError("only the engine counts this model's images; drop truncate_prompt_tokens")
        if (count := len(layout.token_ids)) <= most:
            return token_ids
        start = count - most if options.cut_side == "left" else 0
        if any(not start <= position < start + most for position in layout.image_positions):
            raise BadRequestError(
                f"keeping {most} of the prompt's {count} tokens would cut into an image; "
                "raise truncate_prompt_tokens, or change truncation_side"
            )
        return layout.token_ids[start : start + most]

    def _templated(self, turns: tuple[Message, ...], options: TokenizerOptions) -> list[int]:
        """Returns the token ids of the chat, with one placeholder for each image."""
        processor = self._processor
        opens_answer = options.add_generation_prompt
        if opens_answer is None:
            opens_answer = turns[-1].role != "assistant" and not options.continue_final_message
        thinking: dict[str, Any] = {}
        if options.enable_thinking is not None:
            thinking["enable_thinking"] = options.enable_thinking
        text = render_chat(
            processor,
            turns,
            add_generation_prompt=opens_answer,
            continue_final_message=options.continue_final_message,
            **thinking,
        )
        add_start = options.add_special_tokens
        if add_start is None:
            add_start = needs_special_tokens(processor, text)
        return tokenizer_of(processor)(text, add_special_tokens=add_start)["input_ids"]

    @cached_property
    def _processor(self) -> Any:
        """Loaded when it is first needed, and not shared with the engine's threads."""
        return self._plan.load_processor(self._plan.load_family())
