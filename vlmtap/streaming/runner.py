"""Runs a corpus's rows on an engine, several at once, and delivers their results in order."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

import pyarrow as pa

from vlmtap.errors import RequestError
from vlmtap.streaming.engines import Run, StreamEngine
from vlmtap.types.keyword_errors import with_keywords
from vlmtap.types.record import Failure, Record

if TYPE_CHECKING:
    from vlmtap.jobs.digests import Loader

_MOST_THREADS = 128
_MOST_ROWS_AHEAD = 4096
_RECORD_BYTES = 4096
"""About what a waiting row needs beside its tensors and token ids."""
_TOKEN_ID_BYTES = 40
_SIZES_REMEMBERED = 256


@dataclass(frozen=True)
class RowRunner:
    engine: StreamEngine
    load: "Loader"
    read_ahead_bytes: int

    def results(self, rows: Iterator[pa.Table], sharers: int = 1) -> Generator[Record | Failure, None, None]:
        """Yield each row's record or failure. `sharers` is the number of processes that use the engine.

        A result's size is unknown until it arrives, so each row that is started is assumed to be as large as
        the largest of the recent ones. Until there is one, rows run one at a time.
        """
        threads = min(max(self.engine.most_requests // sharers, 1), _MOST_THREADS)
        pool = ThreadPoolExecutor(threads, "vlmtap-stream")
        started: deque[Future[Record | Failure]] = deque()
        sizes: deque[int] = deque(maxlen=_SIZES_REMEMBERED)

        def start_more(fewest: int) -> None:
            most = min(self.read_ahead_bytes // max(sizes), _MOST_ROWS_AHEAD) if sizes else 0
            for row in islice(rows, max(max(most, fewest) - len(started), 0)):
                started.append(pool.submit(self._run_row, run, row))

        with self.engine.connect(threads) as run:
            try:
                start_more(1)
                while started:
                    result = started.popleft().result()
                    if isinstance(result, Record):
                        sizes.append(_size_of(result))
                    start_more(0)
                    yield result
                    start_more(1)
            finally:
                pool.shutdown(wait=False, cancel_futures=True)

    def _run_row(self, run: Run, row: pa.Table) -> Record | Failure:
        requests, failures = self.load(row)
        if failures:
            return failures[0]
        try:
            record = run(requests[0])
        except RequestError as error:
            return Failure(requests[0].id, error.stage, with_keywords(str(error)))
        record.meta, record.hashes = requests[0].meta, None
        return record


def _size_of(record: Record) -> int:
    parts = (record.features, record.positions, record.patches, record.indices)
    tensors = sum(tensor.nbytes for part in parts for tensor in part.values() if tensor is not None)
    tokens = len(record.prompt_token_ids) + len(record.output_token_ids)
    return _RECORD_BYTES + tensors + _TOKEN_ID_BYTES * tokens
