"""Bounds a JSON text before it is parsed, which holds the interpreter and takes many times its size."""

from vlmtap.errors import TooLargeError

_MOST_ITEMS = 50_000
"""Strings, lists and objects. The longest conversation that a request may hold has half as many."""
_MOST_VALUES = 2_000_000
"""Those and numbers, which cost far less."""
_MOST_DIGITS = 100

_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)


def check_json_size(text: bytes, what: str) -> None:
    # Without its escapes, every other quote opens a string.
    pieces = text.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 2 * _MOST_ITEMS + 2)
    structure = b"".join(pieces[::2])
    if len(pieces) // 2 + structure.count(b"[") + structure.count(b"{") > _MOST_ITEMS:
        raise TooLargeError(
            f"{what} has more than {_MOST_ITEMS:,} strings, lists and objects; split the request"
        )
    if structure.count(b",") >= _MOST_VALUES:
        raise TooLargeError(f"{what} has more than {_MOST_VALUES:,} values; split the request")
    if b"0" * (_MOST_DIGITS + 1) in structure.translate(_DIGITS_AS_ZEROS):
        raise TooLargeError(f"{what} has a number of more than {_MOST_DIGITS} digits; shorten it")
