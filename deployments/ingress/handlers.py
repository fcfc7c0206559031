"""The handlers of the POST routes, which take a body's bytes and return the reply."""

import asyncio
import dataclasses
import time
from collections.abc import Callable
from typing import TypeVar

from fastapi import Response
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers

from vlmtap.deployments.ingress import embeddings, parsing, picture, pooling, rerank
from vlmtap.deployments.ingress.dispatcher import Dispatcher
from vlmtap.deployments.ingress.replies import ModelReply, ModelsReply, PointReply, TapsReply
from vlmtap.deployments.ingress.schema import DetokenizeBody, EmbeddingsBody, FeaturesBody
from vlmtap.deployments.ingress.stores import NamedStores
from vlmtap.deployments.service_settings import ServiceSettings
from vlmtap.deployments.threads import in_thread
from vlmtap.errors import BadRequestError, TooLargeError
from vlmtap.io.images import pixel_count
from vlmtap.types import wire
from vlmtap.types.engine_info import EngineInfo
from vlmtap.types.fingerprint import FINGERPRINT_HEADER, fingerprint
from vlmtap.types.record import Record
from vlmtap.types.request import Request
from vlmtap.types.settings import validate

_Body = TypeVar("_Body", bound=EmbeddingsBody)


class Handlers:
    def __init__(self, dispatcher: Dispatcher, settings: ServiceSettings) -> None:
        self._dispatcher, self._builder, self._settings = dispatcher, dispatcher.builder, settings
        self._backend, self._info = dispatcher.backend, dispatcher.backend.info
        self._fingerprint = {FINGERPRINT_HEADER: fingerprint(self._info)}
        self._stores = NamedStores(settings.store_root, self._info) if settings.store_root else None
        self._started = int(time.time())
        self._decoding = asyncio.Lock()  # The largest picture takes most of a gigabyte.

    async def features(self, headers: Headers, content: bytes) -> Response:
        uploads: list[bytes] = []
        if headers.get("content-type", "").lower().startswith("multipart/form-data"):
            fields, uploads = await parsing.parse_form(headers, content)
            body = await in_thread(validate, FeaturesBody, fields)
        else:
            body = await in_thread(parsing.parse_json, FeaturesBody, content)
        (request,) = await self._builder.build([body], uploads)
        if body.store is not None:
            return await self._store(body.store, request)
        record = await self._dispatcher.extract(request)
        if "safetensors" in headers.get("accept", "").lower():
            data = await in_thread(wire.record_to_safetensors, record)
            return Response(data, headers=self._fingerprint, media_type=wire.SAFETENSORS)
        return Response(
            await in_thread(wire.record_to_json, record), headers=self._fingerprint, media_type=wire.JSON
        )

    async def embeddings(self, _: Headers, content: bytes) -> Response:
        body = await in_thread(parsing.parse_json, EmbeddingsBody, content)
        records = await self._embed(body, embeddings.embedding_tap)
        data = await in_thread(embeddings.reply, records, body, self._info)
        return Response(data, headers=embeddings.warnings(body), media_type=wire.JSON)

    async def pooling(self, _: Headers, content: bytes) -> Response:
        body = await in_thread(parsing.parse_json, pooling.PoolingBody, content)
        response = await in_thread(
            pooling.reply, await self._embed(body, pooling.choose_tap), body, self._info
        )
        response.headers.update(embeddings.warnings(body))
        return response

    async def rerank(self, _: Headers, content: bytes) -> Response:
        body, catalog = await in_thread(parsing.parse_json, rerank.RerankBody, content), self._info.catalog
        self._dispatcher.check_call(body.model, len(body.documents))
        requests = await self._builder.build(await in_thread(rerank.as_features, body, catalog))
        records = await self._dispatcher.extract_all(rerank.to_run(requests, catalog))
        return await in_thread(lambda: JSONResponse(rerank.reply(records, body, catalog)))

    async def picture(self, _: Headers, content: bytes) -> Response:
        async with self._decoding:
            if await in_thread(pixel_count, content) > (most := self._settings.max_pixels):
                raise TooLargeError(f"the image has more than {most:,} pixels (max_pixels); scale it down")
            small = await in_thread(picture.preview, content, self._info.identity.get("white_level"))
        return Response(small, media_type=picture.JPEG)

    async def detokenize(self, _: Headers, content: bytes) -> Response:
        body = await in_thread(parsing.parse_json, DetokenizeBody, content)
        if len(body.token_ids) > (most := self._builder.max_tokens):
            raise TooLargeError(f"the request has more than {most} tokens (max_tokens); split it")
        texts = await self._backend.detokenize(body.token_ids)
        encoded = [text.encode(errors="surrogateescape") for text in texts]
        tokens = [one.decode(errors="replace") for one in encoded]
        return JSONResponse({"tokens": tokens, "bytes": list(map(list, encoded))})

    async def models(self) -> ModelsReply:
        model = ModelReply(
            id=self._info.catalog.model,
            created=self._started,
            max_model_len=await self._dispatcher.max_tokens(),
        )
        return ModelsReply(data=[model])

    async def describe(self) -> TapsReply:
        catalog = self._info.catalog
        limits = {name: value for name, value in self._settings if name.startswith("max_")}
        points = {
            point.name: PointReply(width=point.width, per_token=point.per_token)
            for point in catalog.points.values()
            if point.listed
        }
        if catalog.recipe and "final" in points:
            (own,) = catalog.bind([catalog.recipe.point])
            points[catalog.recipe.point] = PointReply(width=own.column.width, per_token=True)
        return TapsReply(
            model=catalog.model,
            revision=catalog.revision,
            dtype=catalog.dtype,
            identity=self._info.identity,
            model_files=self._info.model_files,
            default_taps=self._info.default_taps,
            default_edits=self._info.default_edit_settings.edits,
            head_digests=catalog.head_digests,
            clamp_digests=catalog.clamp_digests,
            heads={name: (head.inputs, head.outputs) for name, head in catalog.op_sizes.heads.items()},
            can_generate=self._info.can_generate,
            limits=limits
            | {
                "max_tokens": await self._dispatcher.max_tokens(),
                "max_requests": self._dispatcher.admission.capacity,
            },
            points=points,
        )

    async def _embed(self, body: _Body, choose_tap: Callable[[_Body, EngineInfo], str]) -> list[Record]:
        self._dispatcher.check_call(body.model, len(body.inputs))
        tap = await in_thread(choose_tap, body, self._info)
        bodies = await in_thread(embeddings.as_features, body, tap, self._info, self._settings)
        options = embeddings.tokenizing(
            body, self._info.catalog.bind([tap])[0], await self._dispatcher.max_tokens()
        )
        requests = await self._builder.build(bodies, to_be_cut=options.most_tokens is not None)
        return await self._dispatcher.extract_all(requests, options)

    async def _store(self, name: str, request: Request) -> Response:
        if self._stores is None:
            raise BadRequestError("this service stores nothing; drop store, or start it with --store-root")
        record = await self._dispatcher.extract(request)
        started = time.monotonic()
        stored = await self._stores.write(name, request, record)
        self._backend.record_upload(time.monotonic() - started)
        return JSONResponse(dataclasses.asdict(stored), 201)
