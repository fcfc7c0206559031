"""A search's queries, and the reading of a file that holds many of them."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from vlmtap.corpus.readers.text import encoding_of
from vlmtap.errors import UsageError


@dataclass(frozen=True)
class Query:
    """A text, an image or both. `system` and `answer` stand for columns that the store's rows had."""

    text: str | None = None
    image: Path | None = None
    system: str | None = None
    answer: str | None = None
    id: str | None = None

    @property
    def name(self) -> str:
        return self.id or " ".join(str(part) for part in (self.image, self.text) if part)


class _Line(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    id: str | None = None
    text: str | None = None
    image: str | None = None
    system: str | None = None
    answer: str | None = None


def read_queries(path: Path) -> list[Query]:
    """Read a `.txt` file with one text on each line, or a `.jsonl` file with one object on each line."""
    suffix = path.suffix.lower()
    if suffix not in (".txt", ".jsonl"):
        raise UsageError(f"cannot tell the format of {path}; give the queries as a .txt or a .jsonl file")
    try:
        data = path.read_bytes()
        text = data.decode(encoding_of(data, None))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8; save it as UTF-8") from None
    # str.splitlines would also split at characters that a JSON string may hold, such as U+2028.
    lines = enumerate(text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1)
    queries = [
        Query(line.strip()) if suffix == ".txt" else _parse(line, number, path)
        for number, line in lines
        if line.strip()
    ]
    if not queries:
        raise UsageError(f"{path} holds no query; write one on each line")
    return queries


def _parse(text: str, number: int, path: Path) -> Query:
    try:
        line = _Line.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        cause = ": ".join([*map(str, first["loc"]), first["msg"]])
        raise UsageError(
            f"line {number} of {path} is not a query ({cause}); "
            f"write an object with any of {', '.join(_Line.model_fields)}"
        ) from None
    if not (line.text or line.image):
        raise UsageError(f"line {number} of {path} has neither a text nor an image; give it one")
    image = path.parent / line.image if line.image else None
    return Query(line.text or None, image, line.system, line.answer, line.id)
