"""The handlers of the POST routes, which take a body's bytes and return the reply."""

import asyncio
import dataclasses
import time
from collections.abc import Sequence

from fastapi import Response
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers

from vlmtap.deployments.ingress import embeddings, guards, parsing, picture
from vlmtap.deployments.ingress.backend import Backend
from vlmtap.deployments.ingress.replies import ModelReply, ModelsReply, PointReply, TapsReply
from vlmtap.deployments.ingress.request_builder import RequestBuilder
from vlmtap.deployments.ingress.schema import DetokenizeBody, EmbeddingsBody, FeaturesBody
from vlmtap.deployments.ingress.stores import NamedStores
from vlmtap.deployments.service_settings import ServiceSettings
from vlmtap.deployments.threads import in_thread
from vlmtap.deployments.tokenizer_options import TokenizerOptions
from vlmtap.errors import BadRequestError, TooLargeError
from vlmtap.io.images import pixel_count
from vlmtap.types import wire
from vlmtap.types.record import Record
from vlmtap.types.request import Request
from vlmtap.types.settings import validate


class Handlers:
    def __init__(self, backend: Backend, settings: ServiceSettings) -> None:
        self._backend, self._info, self._settings = backend, backend.info, settings
        self._builder = RequestBuilder(self._info, settings)
        self._stores = NamedStores(settings.store_root, self._info) if settings.store_root else None
        self.admission = guards.ConcurrencyLimiter(guards.request_capacity(self._info, settings))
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
        record = await self._extract(request)
        if "safetensors" in headers.get("accept", "").lower():
            data = await in_thread(wire.record_to_safetensors, record)
            return Response(data, media_type=wire.SAFETENSORS)
        return Response(await in_thread(wire.record_to_json, record), media_type=wire.JSON)

    async def embeddings(self, _: Headers, content: bytes) -> Response:
        body = await in_thread(parsing.parse_json, EmbeddingsBody, content)
        bodies = await in_thread(embeddings.as_features, body, self._info, self._settings)
        options = embeddings.tokenizing(body, await self._max_tokens())
        requests = await self._builder.build(bodies, to_be_cut=options.most_tokens is not None)
        records = await self._extract_all(requests, options)
        data = await in_thread(embeddings.reply, records, body, self._info)
        return Response(data, headers=embeddings.warnings(body), media_type=wire.JSON)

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
            id=self._info.catalog.model, created=self._started, max_model_len=await self._max_tokens()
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
            head_digests={name: head.digest for name, head in catalog.op_sizes.heads.items()},
            heads={name: (head.inputs, head.outputs) for name, head in catalog.op_sizes.heads.items()},
            can_generate=self._info.can_generate,
            limits=limits | {"max_tokens": await self._max_tokens(), "max_requests": self.admission.capacity},
            points=points,
        )

    async def _max_tokens(self) -> int:
        return min(self._builder.max_tokens, await self._backend.max_tokens())

    async def _store(self, name: str, request: Request) -> Response:
        if self._stores is None:
            raise BadRequestError("this service stores nothing; drop store, or start it with --store-root")
        record = await self._extract(request)
        started = time.monotonic()
        stored = await self._stores.write(name, request, record)
        self._backend.record_upload(time.monotonic() - started)
        return JSONResponse(dataclasses.asdict(stored), 201)

    async def _extract(self, request: Request) -> Record:
        return await self._backend.extract(request, self._builder.engine_limits)

    async def _extract_all(self, requests: Sequence[Request], options: TokenizerOptions) -> list[Record]:
        """Runs as many at once as there are free slots, up to a batch. The call already holds one."""
        with self.admission.slots(min(len(requests), self._info.batch_size) - 1) as more:
            turns = asyncio.Semaphore(1 + more)

            async def extract(request: Request) -> Record:
                async with turns:
                    if options.changes_template or options.most_tokens is not None:
                        token_ids = await self._backend.tokenize(request, options)
                        request = dataclasses.replace(request, prompt=token_ids or request.prompt)
                    return await self._extract(request)

            tasks = [asyncio.create_task(extract(request)) for request in requests]
            try:
                return await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
