"""Detects a truncated video file, which ends before its container says that it does.

FFmpeg reads such a file up to the cut and reports no error, so its first part would be taken for the whole
video.
"""

from collections.abc import Callable

_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")


def is_cut_short(file: bytes, container: str) -> bool:
    """Return whether the file is truncated. `container` is FFmpeg's name for its format."""
    check = _CHECKS.get(container.partition(",")[0])
    return check is not None and check(file)


def _mp4(file: bytes) -> bool:
    at = 0
    while at + 8 <= len(file):
        size, kind = int.from_bytes(file[at : at + 4]), file[at + 4 : at + 8]
        if size == 1:
            size = int.from_bytes(file[at + 8 : at + 16])
        if size < 8:  # The box runs to the end of the file.
            return False
        if (at := at + size) > len(file):
            return kind in (b"mdat", b"moof", b"moov")  # Phones append data of their own, which is no box.
    return False


def _matroska(file: bytes) -> bool:
    at = 0
    while at < len(file) and file[at]:
        size_at = at + 9 - file[at].bit_length()
        if size_at >= len(file):
            return True
        width = 9 - file[size_at].bit_length()
        unknown = 2 ** (7 * width) - 1
        size = int.from_bytes(file[size_at : size_at + width]) & unknown
        # A live recording leaves its segment and clusters without sizes, so their elements are walked.
        end = size_at + width + (0 if size == unknown else size)
        if size != unknown and file[at:size_at] == _MATROSKA_SEGMENT:
            return end > len(file)
        at = end
    return at > len(file)


def _avi(file: bytes) -> bool:
    at = 0
    while file[at : at + 4] == b"RIFF":  # A large file has several.
        size = int.from_bytes(file[at + 4 : at + 8], "little")
        if size == 2**32 - 1:  # It was written to a pipe.
            return False
        if at + 8 + size > len(file):
            return True
        at += 8 + size + size % 2
    return False


def _mpeg_ts(file: bytes) -> bool:
    """MPEG-TS declares no length, but its packets have one size and start with the same byte."""
    layouts = ((188, 188), (192, 188), (204, 204))
    return not any(set(file[-last::-size][:3]) == {0x47} for size, last in layouts)


def _mpeg_ps(file: bytes) -> bool:
    """MPEG-PS declares no total length, but each packet has one, and the last must be complete."""
    at = 0
    while (start := file.find(b"\0\0\1", at)) >= 0:
        if int.from_bytes(file[start + 3 : start + 4]) < 0xBB:  # A pack's header, or the end mark.
            at = start + 4
        elif (at := start + 6 + int.from_bytes(file[start + 4 : start + 6])) > len(file):
            return True
    return False


def _flv(file: bytes) -> bool:
    """Each tag is followed by its size."""
    size = int.from_bytes(file[-4:])
    return int.from_bytes(file[-4 - size :][1:4]) + 11 != size


def _ogg(file: bytes) -> bool:
    page = file[file.rfind(b"OggS\0") :]
    if len(page) < 27 or not page[5] & 4:  # The flag of a stream's last page.
        return True
    return 27 + page[26] + sum(page[27 : 27 + page[26]]) > len(page)


def _asf(file: bytes) -> bool:
    at = file.find(_ASF_FILE_PROPERTIES)
    return at >= 0 and int.from_bytes(file[at + 40 : at + 48], "little") > len(file)


def _gif(file: bytes) -> bool:
    def after_palette(flags_at: int, end: int) -> int:
        flags = int.from_bytes(file[flags_at : flags_at + 1])
        return end + (6 << (flags & 7) if flags & 128 else 0)

    at = after_palette(10, 13)
    while (mark := file[at : at + 1]) in (b"!", b","):
        at = at + 2 if mark == b"!" else after_palette(at + 9, at + 10) + 1
        while at < len(file) and file[at]:
            at += 1 + file[at]
        at += 1
    return at > len(file)


_CHECKS: dict[str, Callable[[bytes], bool]] = {
    "mov": _mp4,
    "matroska": _matroska,
    "avi": _avi,
    "mpegts": _mpeg_ts,
    "mpeg": _mpeg_ps,
    "flv": _flv,
    "ogg": _ogg,
    "asf": _asf,
    "gif": _gif,
}
