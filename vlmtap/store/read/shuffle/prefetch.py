"""Prefetches rows in a background thread, while the caller works on earlier ones."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from vlmtap.store.format.token_row_group import Rows


def read_ahead(pieces: Iterator[Rows], most_bytes: int) -> Iterator[Rows]:
    """Yield `pieces`, reading about `most_bytes` ahead.

    They pass between the threads in lists, because each handover is slow.
    """

    def read_some() -> list[Rows]:
        taken, size = [], 0
        while size <= most_bytes // 4 and (piece := next(pieces, None)) is not None:
            taken.append(piece)
            size += piece["features"].nbytes
        return taken

    with ThreadPoolExecutor(1, "read-ahead") as thread:
        waiting = deque(thread.submit(read_some) for _ in range(2))
        while taken := waiting.popleft().result():
            waiting.append(thread.submit(read_some))
            yield from taken
