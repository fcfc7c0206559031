"""VLMEvalKit's tables hold an image once. Other rows about it have that row's `index` as their `image`."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache

from vlmtap.corpus.columns.blobs import is_inline, parse_list_cell
from vlmtap.corpus.file_types import is_reference
from vlmtap.corpus.schema import DamagedFileError, Entry

_LONGEST_INDEX = 64


def with_shared_images(read: Callable[[], Iterator[Entry]]) -> Iterator[Entry]:
    """Only a file that has such a row is read again, and only the images that are shared are held."""

    @cache
    def shared() -> dict[str, str]:
        wanted, images = set(), {}
        with suppress(DamagedFileError):  # The pass that yields rows reports it.
            for entry in read():
                wanted.add(_pointer(entry))
        with suppress(DamagedFileError):
            for entry in read():
                index, image = _whole(entry.values.get("index")), entry.values.get("image")
                if index and index in wanted and image and _is_held(image):
                    images[index] = image
        return images

    for entry in read():
        if (index := _pointer(entry)) and index in shared():
            entry.values["image"] = shared()[index]
        yield entry


def _pointer(entry: Entry) -> str | None:
    cell = entry.values.get("image") if "index" in entry.values else None
    return _whole(cell) if cell and len(cell) <= _LONGEST_INDEX and not is_reference(cell) else None


def _whole(index: str | None) -> str | None:
    return index and index.removesuffix(".0")  # as pandas writes a number in a column that has a gap


def _is_held(cell: str) -> bool:
    images = parse_list_cell(cell)
    return is_inline(str(images[0]) if isinstance(images, list) else cell)
