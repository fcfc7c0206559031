"""Reads a remote tar's headers and sidecars without its images, which are fetched later by range.

Each header says where the next one is, so a single reader would wait for a request at every image. Threads
therefore prefetch from several offsets at once. They only fill a cache: `tarfile` still follows the headers
from the start, so a thread that mistakes an image's bytes for a header does no harm.
"""

import io
import tarfile
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context

from vlmtap.errors import VlmtapError
from vlmtap.io import locations

_THREADS = 32
_SHORTEST_STRETCH = 2 << 20
_SEARCH_STEP = 16 << 10
_MOST_AHEAD = 1 << 20
_GAP = 2 * tarfile.BLOCKSIZE

_Reads = dict[tuple[int, int], bytes]
"""Prefetched bytes, by offset and size."""


class _SkippingFile(io.RawIOBase):
    """A remote file that, after a seek, reads ahead by as much as was read after the last few seeks."""

    def __init__(self, location: str, known: _Reads, keep: bool) -> None:
        self._location, self._known, self._keep = location, known, keep
        self._position = self._window_start = self._run_start = self._run_end = 0
        self._window = b""
        self._runs = deque[int](maxlen=8)

    def read(self, size: int = -1, /) -> bytes:
        start = self._position
        if (data := self._known.get((start, size))) is None:
            data = self._fetch(start, size)
            if self._keep:
                self._known[start, size] = data
        self._position += len(data)
        return data

    def _fetch(self, start: int, size: int) -> bytes:
        if not self._run_start <= start <= self._run_end + _GAP:
            self._runs.append(self._run_end - self._run_start)
            self._run_start = start
        self._run_end = start + size
        if not self._window_start <= start <= self._window_start + len(self._window) - size:
            ahead = min(max(self._run_end - self._run_start, _GAP, *self._runs), _MOST_AHEAD)
            self._window_start, self._window = (
                start,
                locations.read_range(self._location, start, max(size, ahead)),
            )
        return self._window[start - self._window_start :][:size]

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position}[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


def open_without_images(
    location: str, length: int, is_read: Callable[[tarfile.TarInfo], bool]
) -> io.RawIOBase:
    """Open a tar, after prefetching the headers and `is_read` members of its first `length` bytes."""
    known: _Reads = {}
    stretch = max(_SHORTEST_STRETCH, length // _THREADS // tarfile.BLOCKSIZE * tarfile.BLOCKSIZE)

    def prefetch(start: int) -> None:
        file = _SkippingFile(location, known, keep=True)
        # The reader that follows meets the same damage, and reports it.
        with suppress(tarfile.TarError, ValueError, VlmtapError):
            if (header := _first_header(location, start, stretch // 16)) is None:
                return
            file.seek(header)
            with tarfile.open(fileobj=file, mode="r:", ignore_zeros=True) as tar:
                for member in tar:
                    if is_read(member) and (content := tar.extractfile(member)):
                        content.read()
                    if member.offset >= min(start + stretch, length):
                        return

    with ThreadPoolExecutor(_THREADS) as threads:
        for done in [
            threads.submit(copy_context().run, prefetch, start) for start in range(0, length, stretch)
        ]:
            done.result()
    return _SkippingFile(location, known, keep=False)


def _first_header(location: str, start: int, reach: int) -> int | None:
    if not start:
        return 0
    for offset in range(start, start + reach, _SEARCH_STEP):
        data = locations.read_range(location, offset, _SEARCH_STEP)
        for place in range(0, len(data), tarfile.BLOCKSIZE):
            if data[place + 257 : place + 262] == b"ustar":
                return offset + place
    return None
