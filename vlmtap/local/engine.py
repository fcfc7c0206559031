"""The engine that `vlmtap.load` returns."""

import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack

from vlmtap.client import Fields, GivenImage
from vlmtap.errors import RequestError, UsageError
from vlmtap.local.requests import build_request, row_fields
from vlmtap.local.results import OrderedResults
from vlmtap.local.thread import EngineThread
from vlmtap.types.engine_info import EngineInfo
from vlmtap.types.keyword_errors import errors_name_keywords
from vlmtap.types.record import Record
from vlmtap.types.request import Request

_BATCHES_AHEAD = 2


class LocalEngine:
    """An engine in this process. Several threads may use it at once, and their requests share its batch."""

    def __init__(self, thread: EngineThread) -> None:
        self._thread = thread
        weakref.finalize(self, thread.stop)

    @property
    def info(self) -> EngineInfo:
        """The engine's points, heads, defaults and limits."""
        return self._thread.engine.info

    def run(self, request: Request) -> Record:
        """Runs a request that is already built, as `vlmtap.stream` does."""
        return self._thread.extract(request)

    def extract(
        self, image: GivenImage | None = None, *, images: Sequence[GivenImage] = (), **fields: Unpack[Fields]
    ) -> Record:
        """Runs one request. An image is a path, an s3, http or data URL, bytes, pixels or `Embeddings`."""
        with errors_name_keywords():
            request = build_request({"image": image, "images": images, **fields}, self.info)
            return self._thread.run(self._thread.engine.extract(request))

    def map(
        self,
        rows: Iterable[Any],
        *,
        return_exceptions: bool = False,
        image: GivenImage | None = None,
        images: Sequence[GivenImage] | None = None,
        **defaults: Unpack[Fields],
    ) -> Iterator[Any]:
        """A record for each row, in order. A row is an image, or a dict of `extract`'s keywords.

        The keywords apply to each row that lacks its own. A row that fails raises its `RequestError`,
        and the iterator can go on after it. With `return_exceptions`, the error is yielded in the
        record's place.
        """
        if isinstance(rows, str | bytes | os.PathLike | Mapping):
            raise UsageError("map takes an iterable of rows; for one row, use extract")
        shared = {"image": image, "images": images, **defaults}
        shared = {name: value for name, value in shared.items() if value is not None}
        row_fields({}, shared)  # Refuse an unknown keyword before any row is read.

        read_ahead = _BATCHES_AHEAD * self.info.batch_size
        return OrderedResults(iter(rows), partial(self._submit, shared), read_ahead, return_exceptions)

    def add_head(self, name: str, path: str | os.PathLike[str]) -> None:
        """Loads a linear layer or an autoencoder, which later requests can name as in `+head[NAME]`."""
        if not isinstance(name, str) or not isinstance(path, str | os.PathLike):
            raise UsageError('add_head takes a name and the path of a saved head: add_head("sae", PATH)')
        self._thread.run(self._thread.engine.add_head(name, Path(path)))

    def close(self) -> None:
        """End the engine's processes, and free their memory."""
        self._thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<vlmtap engine: {self.info.catalog.model}, {self.info.catalog.dtype}>"

    def _submit(self, defaults: dict[str, Any], number: int, row: Any) -> tuple[str, "Future[Record]"]:
        defaults = {"id": str(number), **defaults}
        name = defaults["id"]
        try:
            fields = row_fields(row, defaults)
            name = fields["id"]
            return name, self._thread.submit(self._thread.engine.extract(build_request(fields, self.info)))
        except RequestError as error:
            failed: Future[Record] = Future()
            failed.set_exception(error)
            return name, failed
