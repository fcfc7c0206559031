"""Writing requests' rows to named stores under the service's root."""

import asyncio
import hashlib
import json
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from weakref import WeakValueDictionary

import pyarrow as pa

from vlmtap.errors import BadRequestError, StoreError, UsageError
from vlmtap.store import Manifest, ShardTarget, ShardWriter, WriteSession, open_location
from vlmtap.store.backends.urls import SHORT_RETRY_SECONDS
from vlmtap.store.format.manifest import read_manifest
from vlmtap.store.format.shards import read_row
from vlmtap.store.write.new_manifest import build_manifest
from vlmtap.types import wire
from vlmtap.types.engine_info import EngineInfo
from vlmtap.types.generation import GenerationConfig
from vlmtap.types.record import Record
from vlmtap.types.request import Embeddings, ImageFile, Page, Prefill, Request

_DIGEST = "request_sha256"
_WRITES_AT_ONCE = 16


def checked_root(root: str) -> str:
    """Checks that the root is writable, and makes it absolute, since the ingress has another folder."""
    location = open_location(root, SHORT_RETRY_SECONDS)
    try:
        location.try_write()
    except StoreError as error:
        raise UsageError(f"store_root: {error}") from None
    return location.url


class NamedStores:
    """Writes rows to stores by name. Each row is a shard named after its id, so no id is stored twice."""

    def __init__(self, root: str, info: EngineInfo) -> None:
        self._root, self._info = root.rstrip("/"), info
        self._sessions: WeakValueDictionary[str, _SharedSession] = WeakValueDictionary()
        # Threads of their own, so that a slow store delays no other request.
        self._threads = ThreadPoolExecutor(_WRITES_AT_ONCE, "store")

    async def write(self, name: str, request: Request, record: Record) -> wire.Stored:
        session = self._sessions.setdefault(name, _SharedSession(f"{self._root}/{name}"))
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, self._write, session, request, record)

    def _write(self, session: "_SharedSession", request: Request, record: Record) -> wire.Stored:
        meta = {_DIGEST: _digest(request, self._info.generation)}
        with session.join(self._manifest(request, record)) as target, ExitStack() as cleanup:
            writer = ShardWriter(target, [record.id])
            cleanup.callback(writer.abort)
            writer.write(replace(record, meta=meta))
            created = writer.commit() > 0
        if not created:
            row = read_row(target.location, target.manifest, writer.name, record.id)
            if row is None or row["meta"].to_pylist() != [meta]:
                raise BadRequestError(
                    f"{target.url} already holds the id {record.id!r}, from a different request; "
                    "use another id"
                )
        return wire.Stored(record.id, target.url, f"{target.url}/{writer.name}", created)

    def _manifest(self, request: Request, record: Record) -> Manifest:
        return build_manifest(
            self._info,
            request.taps,
            tuple(record.columns.values()),
            request.edit_settings,
            # A job's shards hold many ids each, so the two kinds of writer must not share a store.
            writer_settings={"written_by": "service"},
            video_settings={} if request.video else None,
            meta_type=pa.struct({_DIGEST: pa.string()}),
        )


class _SharedSession:
    """Holds a store's lease for as long as any request is writing to it."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._lock = threading.Lock()
        self._writers = 0
        self._held = ExitStack()

    @contextmanager
    def join(self, manifest: Manifest) -> Iterator[ShardTarget]:
        with self._lock:
            if not self._writers:
                self._target = self._open(manifest)
            elif differences := manifest.differences(self._target.manifest):
                raise BadRequestError(
                    f"{self._url} was written with other settings: {differences[0]}; use another store"
                )
            self._writers += 1
        try:
            yield self._target
        finally:
            with self._lock:
                self._writers -= 1
                if not self._writers:
                    self._held.close()

    def _open(self, manifest: Manifest) -> ShardTarget:
        try:
            return self._held.enter_context(WriteSession(self._url, manifest)).target
        except UsageError:
            stored = read_manifest(open_location(self._url))
            if stored is not None and (flags := _flags_to_match(stored, manifest)):
                raise BadRequestError(
                    f"{self._url} was written with other settings: {manifest.differences(stored)[0]}; "
                    f"use another store, or start the service with {flags}"
                ) from None
            raise


def _flags_to_match(stored: Manifest, own: Manifest) -> str | None:
    """Returns the flags with which this service would match the store, or None if there are none.

    A service has many stores, so unlike a job it cannot take its commit or dtype from one of them.
    """
    on_hub = not str(own.settings.get("model")).startswith("/")
    names = ("revision", "dtype") if on_hub else ("dtype",)
    wanted = {
        name: stored.settings.get(name)
        for name in names
        if stored.settings.get(name) != own.settings.get(name)
    }
    if replace(own, settings=own.settings | wanted).differences(stored):
        return None
    return " ".join(f"--{name} {value}" for name, value in wanted.items())


def _digest(request: Request, generation: GenerationConfig) -> str:
    """Hashes a request, to tell a retry from another request with the same id.

    Stores keep this digest, so its definition must never change.
    """
    prompt: object = request.prompt
    if isinstance(request.prompt, tuple):
        prompt = [
            [turn.role, [part if isinstance(part, str) else None for part in turn.content]]
            + ["open"] * isinstance(turn, Prefill)
            for turn in request.prompt
        ]
    sampling = request.sampling.model_dump(exclude_defaults=True)
    digest = hashlib.sha256(json.dumps([prompt, sampling], sort_keys=True).encode())
    if applied := generation.in_effect(request.sampling.max_new_tokens, request.sampling.temperature):
        digest.update(json.dumps(applied, sort_keys=True).encode())
    if video := request.video:
        clip = [] if video.start is None and video.end is None else [video.start, video.end]
        digest.update(json.dumps([video.fps, video.frames, *clip]).encode())
    if pages := [
        [n, one.number or 1, one.dpi] for n, one in enumerate(request.images) if isinstance(one, Page)
    ]:
        digest.update(json.dumps(pages).encode())
    for image in request.files:
        if isinstance(image, Embeddings):
            fields = [wire.encode_tensor(image.values), image.stage, image.grid]
            image = json.dumps(fields, sort_keys=True).encode()
        assert not isinstance(image, ImageFile)
        digest.update(hashlib.sha256(bytes(image)).digest())
    return digest.hexdigest()
