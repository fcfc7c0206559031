"""JSON Lines, JSON arrays of any length (LLaVA's conversations), and COCO files."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import IO, Any

from vlmtap.corpus.files import is_reference
from vlmtap.corpus.schema import DamagedFileError, Entry
from vlmtap.corpus.settings import CorpusSettings
from vlmtap.corpus.text import open_text

_CHUNK = 1 << 20
_DECODER = json.JSONDecoder(strict=False)
_BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff\x1a]+|(?://|#)[^\n]*\n|```(?:[^\n]*\n|\Z))*")


def read_json(location: str, settings: CorpusSettings) -> Iterator[Entry]:
    with open_text(location, settings.encoding) as file:
        head = file.read(4096).lstrip()
        file.seek(0)
        by_name = location.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson"))
        if by_name and not head.startswith(("[", "{\n")):
            yield from _lines(file)
        else:
            for number, value in enumerate(_unwrap(_values(file, location), location), 1):
                yield _entry(number, value)


def _entry(number: int, value: Any) -> Entry:
    if isinstance(value, dict):
        return Entry(number, value)
    if is_reference(value):
        return Entry(number, {"image": value})
    return Entry(number, {}, f"row {number} must be a JSON object, not {value!r:.60}")


def _lines(file: IO[str]) -> Iterator[Entry]:
    for number, line in enumerate(file, 1):
        text = line.strip(" \t\n,\ufeff\x1a")
        if text and not text.startswith(("#", "//", "```")):
            try:
                yield _entry(number, _DECODER.decode(text))
            except json.JSONDecodeError as error:
                yield Entry(number, {}, f"line {number} is not JSON: {error.msg}, at column {error.colno}")


def _values(file: IO[str], location: str) -> Iterator[Any]:
    """Each item of a top-level array, or each top-level value, without holding the whole file."""
    text, position, lines_before = "", 0, 0
    in_array = at_end = False
    last_failure = None
    while True:
        start = position
        position = _BETWEEN_VALUES.match(text, position).end()  # type: ignore[union-attr]
        if text[position : position + 1] == ("]" if in_array else "["):
            in_array, position, last_failure = not in_array, position + 1, None
            continue
        try:
            value, end = _DECODER.raw_decode(text, position)
            if end < len(text) or at_end:  # otherwise a number may go on in the next chunk
                position, last_failure = end, None
                yield value
                continue
        except json.JSONDecodeError as error:
            if at_end and position == len(text) and not in_array:
                return
            # More text cures a value that was merely cut off.
            failure = (error.pos - start, error.msg)
            if at_end or (failure == last_failure and not error.msg.startswith("Unterminated")):
                reason = "it is cut short" if position == len(text) else error.msg
                line = lines_before + error.lineno
                raise DamagedFileError(f"{location} is not valid JSON at line {line}: {reason}") from None
            last_failure = failure
        lines_before += text.count("\n", 0, start)
        more = file.read(max(_CHUNK, 3 * (len(text) - start)))
        text, position, at_end = text[start:] + more, 0, not more


def _unwrap(values: Iterator[Any], location: str) -> Iterator[Any]:
    """The rows, also where one object wraps them."""
    head = [value for _, value in zip(range(2), values, strict=False)]
    if len(head) != 1 or not isinstance(head[0], dict):
        return chain(head, values)
    document = head[0]
    lists = [key for key, value in document.items() if isinstance(value, list) and _holds_rows(value)]
    if "images" in lists and "file_name" in document["images"][0]:
        return _coco(document)
    if len(lists) > 1:
        raise DamagedFileError(f"{location} holds several lists of rows ({', '.join(lists)}); save one alone")
    if lists:
        return iter(document[lists[0]])
    if document and all(isinstance(value, dict) for value in document.values()):
        return ({"id": key, **value} for key, value in document.items())
    return iter(head)


def _holds_rows(items: list[Any]) -> bool:
    return bool(items) and isinstance(items[0], dict) and not {"from", "role"} & items[0].keys()


def _coco(document: dict[str, Any]) -> Iterator[Any]:
    """One row for each image, with its captions."""
    captions = defaultdict(list)
    for annotation in document.get("annotations") or ():
        if isinstance(annotation, dict) and "caption" in annotation:
            captions[str(annotation.get("image_id"))].append(annotation["caption"])
    for image in document["images"]:
        if isinstance(image, dict):
            image["image"] = image.pop("file_name", None)
            if captions:
                image["captions"] = captions[str(image.get("id"))]
        yield image
