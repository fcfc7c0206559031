"""What the HTTP routes need from the rest of the service."""

from collections.abc import AsyncGenerator
from typing import Protocol

from vlmtap.deployments.tokenizer_options import TokenizerOptions
from vlmtap.types.engine_info import EngineInfo, ImageView, Limits
from vlmtap.types.record import Record
from vlmtap.types.request import Request
from vlmtap.types.streaming import AnswerOptions, Delta


class Backend(Protocol):
    info: EngineInfo

    async def extract(self, request: Request, limits: Limits) -> Record: ...

    def generate(self, request: Request, limits: Limits, options: AnswerOptions) -> AsyncGenerator[Delta]: ...

    async def prompt_token_ids(self, request: Request) -> list[int]: ...

    async def tokenize(self, request: Request, options: TokenizerOptions) -> list[int] | None: ...

    async def detokenize(self, token_ids: list[int]) -> list[str]: ...

    async def image_view(self) -> ImageView: ...

    async def max_tokens(self) -> int: ...

    async def is_ready(self) -> bool: ...

    def record_upload(self, seconds: float) -> None: ...
