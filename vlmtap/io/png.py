"""Parses the PNG chunks that Pillow ignores or cannot handle."""

import zlib
from collections.abc import Iterator

from PIL import PngImagePlugin

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_ORIENTATION_KEYWORDS = (b"exif", b"Raw profile type exif", b"XML:com.adobe.xmp")


def significant_bits(data: bytes) -> int | None:
    """The depth that a PNG file declares for its first channel, if it declares one."""
    return next((body[0] for kind, body, _ in _chunks(data) if kind == b"sBIT" and body), None)


def transfer_function(data: bytes) -> int | None:
    """The transfer function that a PNG file declares, by its number in ITU-T H.273."""
    return next((body[1] for kind, body, _ in _chunks(data) if kind == b"cICP" and len(body) > 1), None)


def without_large_text_chunks(data: bytes) -> bytes:
    """Strip a PNG's colour profile and the text chunks that do not affect its pixels.

    Pillow reports a PNG as damaged if one of these unpacks to over 1 MB. That limit is a global, which
    belongs to the program that imports vlmtap. Other files are returned unchanged.
    """
    kept, position, room = [], 0, PngImagePlugin.MAX_TEXT_CHUNK
    for kind, body, start in _chunks(data):
        if kind not in (b"iCCP", b"zTXt", b"iTXt"):
            continue
        keyword, _, rest = bytes(body).partition(b"\0")
        if kind != b"iCCP" and keyword in _ORIENTATION_KEYWORDS and room > 0:
            room -= _unpacked_size(kind, rest, room)
            if room > 0:
                continue
        kept.append(data[position:start])
        position = start + len(body) + 12
    return b"".join([*kept, data[position:]]) if kept else data


def _chunks(data: bytes) -> Iterator[tuple[bytes, memoryview, int]]:
    """The type, the body and the start of each whole chunk."""
    start = len(_SIGNATURE) if data.startswith(_SIGNATURE) else len(data)
    while (end := start + 12 + int.from_bytes(data[start : start + 4])) <= len(data):
        yield data[start + 4 : start + 8], memoryview(data)[start + 8 : end - 4], start
        start = end


def _unpacked_size(kind: bytes, note: bytes, most: int) -> int:
    if kind == b"iTXt" and note.startswith(b"\0"):  # It is not compressed.
        return 0
    packed = note[1:] if kind == b"zTXt" else note[2:].split(b"\0", 2)[-1]
    try:
        return len(zlib.decompressobj().decompress(packed, most))
    except zlib.error:  # Pillow ignores such a chunk.
        return 0
