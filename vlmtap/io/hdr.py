"""Tells whether an image file is HDR, which Pillow would decode as if it were sRGB."""

import struct
from collections.abc import Iterator

from vlmtap.io.png import transfer_function

PQ, HLG = 16, 18
"""The transfer functions of HDR, as ITU-T H.273 numbers them."""


def is_hdr(data: bytes) -> bool:
    """Whether an AVIF, HEIC or PNG file is HDR. One with a gain map is not: its primary image is SDR."""
    if data[4:8] != b"ftyp":
        return transfer_function(data) in (PQ, HLG)
    return any(
        kind == b"colr" and body[:4] == b"nclx" and int.from_bytes(body[6:8]) in (PQ, HLG)
        for kind, body in _primary_properties(memoryview(data))
    )


def _primary_properties(file: memoryview) -> list[tuple[bytes, memoryview]]:
    """The boxes that describe the primary picture of a HEIF file. AVIF is one kind of HEIF."""
    meta = dict(_boxes(dict(_boxes(file)).get(b"meta", file[:0])[4:]))
    if not (b"pitm" in meta and b"iprp" in meta):
        return []
    primary, tables = int.from_bytes(meta[b"pitm"][4:]), list(_boxes(meta[b"iprp"]))
    properties = [box for kind, body in tables if kind == b"ipco" for box in _boxes(body)]
    numbers = {number for kind, body in tables if kind == b"ipma" for number in _associated(body, primary)}
    return [box for number, box in enumerate(properties, 1) if number in numbers]


def _associated(table: memoryview, item: int) -> list[int]:
    """The numbers of an item's properties. The top bit of each entry is a flag."""
    id_size, entry = (4 if table[0] else 2), struct.Struct(">H" if table[3] & 1 else ">B")
    start = 8
    while (entries := start + id_size + 1) <= len(table):
        end = entries + table[entries - 1] * entry.size
        if int.from_bytes(table[start : start + id_size]) == item:
            return [value % 2 ** (8 * entry.size - 1) for (value,) in entry.iter_unpack(table[entries:end])]
        start = end
    return []


def _boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """The type and the body of each box."""
    while len(data) >= 8:
        size, header = int.from_bytes(data[:4]) or len(data), 8
        if size == 1:
            size, header = int.from_bytes(data[8:16]), 16
        if size < header:
            return
        yield bytes(data[4:8]), data[header:size]
        data = data[size:]
