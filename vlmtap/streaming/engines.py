"""What a stream needs of whatever runs its requests, and that interface for an engine from `load`."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn, Protocol

from vlmtap.errors import UsageError
from vlmtap.types.fingerprint import fingerprint
from vlmtap.types.keywords import EditKeywords
from vlmtap.types.record import Record
from vlmtap.types.request import Request
from vlmtap.types.settings import EditSettings, take_settings

if TYPE_CHECKING:
    from vlmtap.local.engine import LocalEngine

Run = Callable[[Request], Record]
"""Runs a request. Several threads may call it at once."""

_BATCHES_AT_ONCE = 2
_NO_WORKERS = (
    "an engine from load() belongs to the process that loaded it; "
    "give the DataLoader num_workers=0, or stream from a service"
)


class StreamEngine(Protocol):
    default_taps: tuple[str, ...]
    most_requests: int
    """How many requests keep it busy."""
    is_shared: bool
    """Whether all ranks use the same one."""
    reads_files: bool
    """Whether it can be given the path of an image in place of its bytes."""
    fingerprint: str | None
    """Identifies the model. It is known once a request has been answered."""

    def connect(self, threads: int) -> AbstractContextManager[Run]: ...


class LoadedEngine:
    """An engine in this process. Unless `edits` names some, the engine's own apply."""

    is_shared = False
    reads_files = True

    def __init__(self, engine: "LocalEngine", edits: EditKeywords) -> None:
        self._engine, self._process = engine, os.getpid()
        own = engine.info.default_edit_settings
        tensors = {**own.tensors, **(edits.get("tensors") or {})}
        given = {"edits": edits.get("edits", own.edits), "tensors": tensors}
        self._edit_settings = take_settings(EditSettings, given).loaded()
        self.default_taps = engine.info.default_taps
        self.most_requests = _BATCHES_AT_ONCE * engine.info.batch_size
        self.fingerprint: str | None = fingerprint(engine.info)

    @contextmanager
    def connect(self, threads: int) -> Iterator[Run]:
        if os.getpid() != self._process:
            raise UsageError(_NO_WORKERS)
        yield lambda request: self._engine.run(replace(request, edit_settings=self._edit_settings))

    def __reduce__(self) -> NoReturn:
        raise UsageError(_NO_WORKERS)
