"""Finds the pages of a TIFF file."""

import struct
from typing import IO

from vlmtap.errors import BadRequestError

_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_NEW_SUBFILE_TYPE, _SUBFILE_TYPE = 254, 255
_THUMBNAIL_OR_MASK, _THUMBNAIL = 0b101, 2
_INTEGERS = {3: "H", 4: "I", 16: "Q"}


def is_tiff(start: bytes) -> bool:
    return start.startswith(_STARTS)


def page_frames(file: IO[bytes], most: int) -> list[int]:
    """Return the indices of the first `most` frames that are pages, and not thumbnails, overviews or masks.

    Pillow cannot count them: it fails at a mask, and takes a file that is cut short for a shorter one.
    """
    file.seek(0)
    header = file.read(4)
    order, is_big = "<" if header[:2] == b"II" else ">", b"+" in header
    count_code, offset_code = ("Q", "Q") if is_big else ("H", "I")
    entry = struct.Struct(f"{order}HH{offset_code}{8 if is_big else 4}s")

    def number(code: str) -> int:
        return struct.unpack(order + code, file.read(struct.calcsize(code)))[0]

    frames: list[int] = []
    seen: set[int] = set()
    try:
        file.seek(8 if is_big else 4)
        while (offset := number(offset_code)) and offset not in seen and len(frames) < most:
            file.seek(offset)
            tags = {
                tag: struct.unpack_from(order + _INTEGERS[kind], value)[0]
                for tag, kind, _, value in entry.iter_unpack(
                    file.read(min(number(count_code), 65535) * entry.size)
                )
                if tag in (_NEW_SUBFILE_TYPE, _SUBFILE_TYPE) and kind in _INTEGERS
            }
            is_extra = (
                tags.get(_NEW_SUBFILE_TYPE, 0) & _THUMBNAIL_OR_MASK or tags.get(_SUBFILE_TYPE) == _THUMBNAIL
            )
            if not (is_extra and frames):
                frames.append(len(seen))
            seen.add(offset)
    except (struct.error, OverflowError, ValueError):
        raise BadRequestError(
            f"the image is damaged: its list of pages breaks off at page {len(frames) + 1}"
        ) from None
    return frames
