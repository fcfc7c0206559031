"""Finds the rows in a JSON file that is a single object, such as a COCO file or a pandas DataFrame."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from vlmtap.corpus.columns.guess import known_names
from vlmtap.corpus.columns.roles import plain_name
from vlmtap.corpus.columns.value_kinds import first_item
from vlmtap.corpus.readers.csv_cells import holds_media
from vlmtap.corpus.schema import DamagedFileError
from vlmtap.corpus.settings import CorpusSettings

_QUESTIONS = {"prompt", "question", "instruction"}


def is_conversation(value: Any) -> bool:
    """Whether a value is a list of LLaVA's or OpenAI's turns."""
    return _holds_objects(value) and all(
        isinstance(turn, dict) and (turn.keys() >= {"from", "value"} or turn.keys() >= {"role", "content"})
        for turn in value
    )


def rows_in_object(document: dict[str, Any], location: str, settings: CorpusSettings) -> Iterable[Any]:
    lists = [key for key, value in document.items() if _holds_objects(value) and not is_conversation(value)]
    if "images" in lists and "file_name" in document["images"][0]:
        return _coco(document)
    if document.keys() - {"index"} == {"columns", "data"} and not lists:  # pandas, with orient="split"
        return (dict(zip(document["columns"], row, strict=False)) for row in document["data"])
    if _has_question_lists(document):
        return (dict(zip(document, row, strict=True)) for row in zip(*document.values(), strict=True))
    if document and all(isinstance(value, dict) for value in document.values()):
        return _from_nested(document, known_names(settings))
    if not lists or _is_row(document):
        return [document]
    if len(lists) > 1:
        raise DamagedFileError(f"{location} holds several lists of rows ({', '.join(lists)}); save one alone")
    if shared := [key for key in document if plain_name(key) in _QUESTIONS and key not in lists]:
        raise DamagedFileError(
            f"{location} has {shared[0]!r} beside the list {lists[0]!r}; if the file is one row, "
            f"put it in [ ], and otherwise move {shared[0]!r} into each row"
        )
    return document[lists[0]]


def _holds_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _is_row(document: dict[str, Any]) -> bool:
    """Whether the object is itself a row, with its own image or conversation.

    A `url` does not count, since that of a wrapper object may be the data set's home page.
    """
    for key, value in document.items():
        first = first_item(value)
        is_media = isinstance(first, str) and holds_media(first)
        if is_conversation(value) or (is_media and (key.startswith("image") or "://" not in first)):
            return True
    return False


def _has_question_lists(document: dict[str, Any]) -> bool:
    """Whether the object maps columns to lists of equal length.

    One must hold questions, or it could be a single row with several images.
    """
    return (
        all(isinstance(value, list) for value in document.values())
        and len({len(value) for value in document.values()}) == 1
        and any(plain_name(key) in _QUESTIONS and not _holds_objects(document[key]) for key in document)
    )


def _from_nested(document: dict[str, dict[str, Any]], known: set[str]) -> Iterator[dict[str, Any]]:
    """Yield the rows of nested objects: rows by id, or columns by index as in pandas' `to_json()`."""
    index = next(iter(document.values())).keys()
    are_columns = (
        all(column.keys() == index for column in document.values())
        and known.isdisjoint(map(plain_name, index))
        and (all(map(str.isdecimal, index)) or not known.isdisjoint(map(plain_name, document)))
    )
    if not are_columns:
        return ({"id": key, **row} for key, row in document.items())
    has_ids = not all(map(str.isdecimal, index))
    rows = ((key, {name: column[key] for name, column in document.items()}) for key in index)
    return ({"id": key, **row} if has_ids else row for key, row in rows)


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
