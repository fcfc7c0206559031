"""Reads caption files beside images, such as `a.txt` beside `a.jpg` in img2dataset's `files` format."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

from vlmtap.corpus.readers.text import encoding_of
from vlmtap.corpus.schema import Entry
from vlmtap.errors import UsageError
from vlmtap.io import locations

CAPTION = "txt"
"""The name of the caption column, the same as for a tar's `.txt` members."""

_MAX_BYTES = 1 << 20
_AT_ONCE = 1024
_REMOTE_THREADS = 32


def has_caption(image: Entry) -> bool:
    return locations.is_file(_beside(image))


def with_captions(images: Iterator[Entry], encoding: str | None, needed: bool) -> Iterator[Entry]:
    """Add each image's caption. An unreadable one fails its row only if it is `needed` for the request."""
    add = partial(_add_caption, encoding=encoding, needed=needed)
    with ThreadPoolExecutor(_REMOTE_THREADS) as threads:
        while some := list(islice(images, _AT_ONCE)):
            yield from threads.map(add, some) if locations.is_remote(_beside(some[0])) else map(add, some)


def _add_caption(image: Entry, encoding: str | None, needed: bool) -> Entry:
    location, text, error = _beside(image), None, None
    try:
        data = locations.read_range(location, 0, _MAX_BYTES)
        encoding = encoding_of(data, encoding)
        text = data.decode(encoding, "strict" if needed else "backslashreplace").strip()
    except UnicodeError:
        error = f"{location} is not {encoding}; pass --encoding"
    except UsageError as cause:
        error = str(cause) if needed and locations.is_file(location) else None
    return Entry(image.number, {**image.values, CAPTION: text or None}, error)


def _beside(image: Entry) -> str:
    file = image.values.get("image") or image.values["video"]
    return os.fsdecode(file.blob["location"]).rpartition(".")[0] + ".txt"
