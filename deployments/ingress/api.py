"""The HTTP routes, over any backend."""

from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from vlmtap.deployments.ingress import access, guards, openapi, replies, schema
from vlmtap.deployments.ingress.backend import Backend
from vlmtap.deployments.ingress.completions.handlers import CompletionHandlers
from vlmtap.deployments.ingress.completions.schema import ChatBody, CompletionBody, RenderBody
from vlmtap.deployments.ingress.dispatcher import Dispatcher
from vlmtap.deployments.ingress.event_stream import EventStream
from vlmtap.deployments.ingress.handlers import Handlers
from vlmtap.deployments.ingress.pooling import PoolingBody
from vlmtap.deployments.ingress.rerank import RerankBody
from vlmtap.deployments.service_settings import ServiceSettings
from vlmtap.errors import UnavailableError, VlmtapError
from vlmtap.types import wire
from vlmtap.types.engine_info import ImageView

_PAGE = Path(__file__).parent / "page"
_PAGE_POLICY = "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'"


def build_api(backend: Backend, settings: ServiceSettings) -> FastAPI:
    refusals = (VlmtapError, HTTPException, ClientDisconnect, Exception)
    api = FastAPIOffline(
        title="vlmtap",
        summary="Internal features of a vision-language model",
        version=metadata.version("vlmtap"),
        redoc_url=None,
        exception_handlers=dict.fromkeys(refusals, guards.error_response),
        generate_unique_id_function=lambda route: route.name,
    )
    api.include_router(_model_routes(backend, settings))

    @api.get("/healthz", responses=openapi.errors(503))
    async def health() -> dict[str, str]:
        """Whether an engine is running. It needs no key and waits behind no other request."""
        if not await backend.is_ready():
            raise UnavailableError("no engine is running yet; try again")
        return {"status": "ok"}

    @api.get("/", include_in_schema=False)
    async def page() -> Response:
        return FileResponse(_PAGE / "index.html", headers={"Content-Security-Policy": _PAGE_POLICY})

    api.mount("/page", StaticFiles(directory=_PAGE, follow_symlink=True))
    api.openapi = cache(partial(openapi.describe, api, settings.api_key is not None))  # type: ignore[method-assign]
    return api


def _model_routes(backend: Backend, settings: ServiceSettings) -> APIRouter:
    async def check_caller(http: Request) -> None:
        access.check_caller(http, settings)

    routes = APIRouter(dependencies=[Depends(check_caller)], responses=openapi.errors(401, 403))
    dispatcher = Dispatcher(backend, settings)
    handlers, generation = Handlers(dispatcher, settings), CompletionHandlers(dispatcher, settings)

    async def answer(
        http: Request, handle: Callable[[Headers, bytes], Coroutine[Any, Any, Response]]
    ) -> Response:
        with ExitStack() as held:
            held.enter_context(dispatcher.admission.slot())
            content = await guards.read_body(http, settings.max_body_mb)
            response = await guards.while_connected(http, handle(http.headers, content))
            if isinstance(response, EventStream):  # Its work is done while it is sent.
                response.held = held.pop_all()
            return response

    @routes.post(
        "/v1/features",
        openapi_extra=openapi.request_body(schema.FeaturesBody),
        responses={
            200: {"model": replies.FeaturesReply, "content": openapi.SAFETENSORS_REPLY},
            201: {"model": wire.Stored, "description": "With `store`, once the row is durable."},
            **openapi.errors(),
        },
    )
    async def features(http: Request) -> Response:
        """Run one prompt and return its taps, as JSON or, if `Accept` asks for it, as safetensors."""
        return await answer(http, handlers.features)

    @routes.post(
        "/v1/embeddings",
        openapi_extra=openapi.request_body(schema.EmbeddingsBody),
        responses={200: {"model": replies.EmbeddingsReply, "headers": openapi.WARNING}, **openapi.errors()},
    )
    async def embeddings(http: Request) -> Response:
        """One vector for each text or image, as OpenAI's and vLLM's clients expect."""
        return await answer(http, handlers.embeddings)

    @routes.post(
        "/pooling",
        openapi_extra=openapi.request_body(PoolingBody),
        responses={200: {"model": replies.PoolingReply, "content": openapi.BYTES_REPLY}, **openapi.errors()},
    )
    async def pooling(http: Request) -> Response:
        """Token vectors, one vector or a score for each input, as vLLM's clients expect."""
        return await answer(http, handlers.pooling)

    @routes.post("/rerank", include_in_schema=False)
    @routes.post("/v2/rerank", include_in_schema=False)
    @routes.post(
        "/v1/rerank",
        openapi_extra=openapi.request_body(RerankBody),
        responses={200: {"model": replies.RerankReply}, **openapi.errors()},
    )
    async def rerank(http: Request) -> Response:
        """Order documents by their relevance to a query, as vLLM's clients expect."""
        return await answer(http, handlers.rerank)

    @routes.post(
        "/v1/chat/completions",
        openapi_extra=openapi.request_body(ChatBody),
        responses={200: {"model": replies.ChatReply, "content": openapi.EVENTS_REPLY}, **openapi.errors()},
    )
    async def chat_completions(http: Request) -> Response:
        """Answer a conversation, as OpenAI's clients expect, with optional taps and edits."""
        return await answer(http, generation.chat)

    @routes.post(
        "/v1/chat/completions/render",
        openapi_extra=openapi.request_body(RenderBody),
        responses={200: {"model": replies.RenderReply}, **openapi.errors()},
    )
    async def render(http: Request) -> Response:
        """The token ids of a conversation, with its images expanded. The model does not run."""
        return await answer(http, generation.render)

    @routes.post(
        "/v1/completions",
        openapi_extra=openapi.request_body(CompletionBody),
        responses={
            200: {"model": replies.CompletionReply, "content": openapi.EVENTS_REPLY},
            **openapi.errors(),
        },
    )
    async def completions(http: Request) -> Response:
        """Continue or score raw texts, as OpenAI's clients expect, with optional taps and edits."""
        return await answer(http, generation.completions)

    @routes.post(
        "/v1/detokenize",
        openapi_extra=openapi.request_body(schema.DetokenizeBody),
        responses={200: {"model": replies.DetokenizeReply}, **openapi.errors()},
    )
    async def detokenize(http: Request) -> Response:
        """The text of each token."""
        return await answer(http, handlers.detokenize)

    @routes.post(
        "/v1/picture",
        openapi_extra=openapi.FILE_BODY,
        response_class=Response,
        responses={200: {"content": openapi.PICTURE_REPLY}, **openapi.errors(400, 403, 408, 413, 429)},
    )
    async def picture(http: Request) -> Response:
        """An image file as the model's processor gets it, upright and opaque, and scaled down to be shown."""
        return await answer(http, handlers.picture)

    @routes.get("/v1/models")
    async def models() -> replies.ModelsReply:
        """The served model, as OpenAI's clients expect."""
        return await handlers.models()

    @routes.get("/v1/taps")
    async def taps() -> replies.TapsReply:
        """The model, its points and the service's limits."""
        return await handlers.describe()

    @routes.get("/v1/image-view", responses=openapi.errors(400, 429, 503))
    async def image_view() -> ImageView:
        """How to lay a reply's `patches` over the picture."""
        with dispatcher.admission.slot():
            return await backend.image_view()

    return routes
