"""Rewrites an error's advice for a Python caller, who gives keywords where the command takes flags."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from vlmtap.errors import VlmtapError
from vlmtap.types.keywords import ExtractKeywords

_KEYWORDS = {*ExtractKeywords.__annotations__, "model", "taps", "limit", "service", "batch_size"}
_SWITCHES = {name for name, kind in ExtractKeywords.__annotations__.items() if kind == bool | None}

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# A word after a flag is its value if it is no ordinary word: it has a capital, a digit or a sign.
_VALUE = rf"""{_QUOTED}|(?:none|final)\b(?![:.]\w)|[a-z_]*[A-Z0-9/:=][^\s,;)]*"""
_FLAG = re.compile(rf"--([a-z][a-z-]*)(?: ({_VALUE}))?")
# Shell commands and the user's own quoted text are matched too, so that they can be left as they are.
_PART = re.compile(rf"`[^`]*`|(?<!\w)(?:{_QUOTED})|(?<![^\s(])(?P<flag>{_FLAG.pattern})(?P<next> (?=--))?")
_PYTHON_HINT = re.compile(r" \(in Python, \w+=True\)")


@contextmanager
def errors_name_keywords() -> Iterator[None]:
    try:
        yield
    except VlmtapError as error:
        error.args = (with_keywords(str(error)),)
        raise


def with_keywords(message: str) -> str:
    """For example, `add --answer-column none` becomes `add answer_column='none'`."""
    return _PART.sub(_rewrite, _PYTHON_HINT.sub("", message))


def _rewrite(part: re.Match[str]) -> str:
    if not (flag := _FLAG.fullmatch(part["flag"] or "")):
        return part[0]
    name, value = flag[1].replace("-", "_"), flag[2] or ""
    is_repeated = name not in _KEYWORDS  # Such a flag is singular, and its keyword is plural.
    keyword = name + "s" * is_repeated
    if keyword not in _KEYWORDS:
        return part[0]
    if keyword in _SWITCHES:
        text = f"{keyword}=True {value}".rstrip()
    elif is_repeated and "=" in value:
        key, _, item = value.partition("=")
        text = f"{keyword}={{{_literal(key)}: {_literal(item)}}}"
    else:
        text = f"{keyword}={value and _literal(value)}"
    return text + (", " if part["next"] else "")


def _literal(word: str) -> str:
    """Writes a word of the command line in Python. A placeholder such as PATH stays as it is."""
    if word in ("true", "false"):
        return word.title()
    is_placeholder = word.isalpha() and word.isupper() and len(word) > 1
    return word if is_placeholder or word.isdecimal() or word.startswith(("'", '"')) else repr(word)
