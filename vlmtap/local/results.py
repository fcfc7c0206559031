"""The iterator that `LocalEngine.map` returns."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, Self

from vlmtap.errors import RequestError, UsageError
from vlmtap.types.keyword_errors import with_keywords
from vlmtap.types.record import Record

Submit = Callable[[int, Any], tuple[str, "Future[Record]"]]
"""Starts a row, given its number. Returns its id and its result."""


class OrderedResults:
    """Yields one result for each row, in order. It can go on after a failed row and after Ctrl-C."""

    def __init__(self, rows: Iterator[Any], submit: Submit, read_ahead: int, return_exceptions: bool) -> None:
        self._rows, self._submit = rows, submit
        self._read_ahead, self._return_exceptions = read_ahead, return_exceptions
        self._running: deque[tuple[str, Future[Record]]] = deque()
        self._submitted = 0
        self._unsubmitted: list[Any] = []
        """The row that has been read but not started, if an interrupt came between the two."""
        self._source_error: Exception | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Record | RequestError:
        self._fill()
        if not self._running:
            # The rows that were read before the source failed have all been delivered.
            error, self._source_error = self._source_error, None
            raise error or StopIteration
        name, future = self._running[0]
        if not future.done():
            wait([future])  # An interrupt leaves the row in place for the next call.
        try:
            return future.result()
        except RequestError as error:
            named = type(error)(f"row {name!r}: {with_keywords(str(error))}")
        finally:
            self._running.popleft()
        if self._return_exceptions:
            return named
        raise named

    def __del__(self) -> None:
        for _, future in self._running:
            future.cancel()

    def _fill(self) -> None:
        while len(self._running) < self._read_ahead and (self._unsubmitted or self._read()):
            try:
                self._running.append(self._submit(self._submitted, self._unsubmitted[0]))
                self._submitted += 1
            except Exception as error:
                self._stop_reading(error)
            self._unsubmitted.clear()

    def _read(self) -> bool:
        try:
            self._unsubmitted.append(next(self._rows))
        except StopIteration:
            self._rows = iter(())
        except Exception as error:
            self._stop_reading(error)
        except BaseException:
            # An interrupted generator ends, and other iterators may drop the row that they were making.
            cause = f"the rows were interrupted while they made row {self._submitted}, which may be lost"
            self._stop_reading(UsageError(f"{cause}; call map again with the rows from that one on"))
            raise
        return bool(self._unsubmitted)

    def _stop_reading(self, error: Exception) -> None:
        self._rows, self._source_error = iter(()), error
