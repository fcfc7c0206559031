"""Digests of whole files. Those of large files are remembered, so that a model is read only once."""

import hashlib
import logging
import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from blake3 import blake3

from vlmtap.actors.checkpoints.cache import cache_root
from vlmtap.errors import UsageError

_FILES_AT_ONCE = 16
_REMEMBERED_BYTES = 1 << 24
_ANNOUNCED_BYTES = 10**9
_CLOCK_TICK_NS = 2 * 10**9
"""On the coarsest file systems, two writes this far apart can leave the same times."""
_DIGEST_LENGTH = 64

# For a machine whose cache cannot be written.
_known: dict[str, str] = {}


def file_digests(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Each file's BLAKE3 digest, by its name in `folder`."""
    try:
        digests = {name: _recall(folder / name) for name in sorted(names)}
        unread = [name for name, digest in digests.items() if digest is None]
        if (size := sum((folder / name).stat().st_size for name in unread)) > _ANNOUNCED_BYTES:
            logging.getLogger(__name__).warning(f"Reading {size / 1e9:.1f} GB in {folder} to identify it")
        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            read = dict(zip(unread, pool.map(_read, [folder / name for name in unread]), strict=True))
    except OSError as error:
        raise UsageError(f"cannot read {error.filename or folder}: {error.strerror}") from error
    return {name: digest or read[name] for name, digest in digests.items()}


def _key(path: Path, status: os.stat_result) -> str:
    # A copy can keep the size and the modification time, but no writer can set the change time back.
    state = path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return hashlib.sha256(ascii(state).encode()).hexdigest()[:32]


def _recall(path: Path) -> str | None:
    key = _key(path, path.stat())
    with suppress(OSError, UnicodeError):
        digest = _known.get(key) or (cache_root() / "digests" / key).read_text()
        if len(digest) == _DIGEST_LENGTH:  # Another process may be writing it.
            return digest
    return None


def _read(path: Path) -> str:
    with path.open("rb") as file:
        started, status = time.time_ns(), os.fstat(file.fileno())
        digest = hashlib.file_digest(file, blake3).hexdigest()  # type: ignore[type-var]
    if status.st_size >= _REMEMBERED_BYTES and started - status.st_ctime_ns > _CLOCK_TICK_NS:
        note = cache_root() / "digests" / _key(path, status)
        _known[note.name] = digest
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(digest)
    return digest
