"""Guessing which column is the id, the image and the text, from names and a sample of values."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vlmtap.corpus.blobs import is_inline
from vlmtap.corpus.files import is_image, is_url
from vlmtap.corpus.schema import Located
from vlmtap.corpus.settings import NO_COLUMN, CorpusSettings
from vlmtap.errors import UsageError

KEY = "__key__"
"""The column in which folders and archives give a row's name."""

# Names are compared in lower case without punctuation. An earlier group wins over a later one.
_ID = ({"id"}, {"questionid"}, {"uid", "uuid", "key", "sampleid"})
_IMAGE = {"image", "images"}
_IMAGE_FILE = {
    "img",
    "imagepath",
    "imgpath",
    "imagefile",
    "imageurl",
    "filename",
    "filepath",
    "file",
    "path",
    "url",
}
_PROMPT = ({"prompt"}, {"question", "instruction"})
_MESSAGES = {"messages", "conversations", "conversation"}
_EMBEDDINGS = {"imageembeds", "imageembedsall", "imageembeddings", "embeddings"}

_CONTENT = {"image": _IMAGE, "prompt": set.union(*_PROMPT), "messages": _MESSAGES, "answer": {"answer"}}

KNOWN_NAMES = _IMAGE_FILE.union(_EMBEDDINGS, *_ID, *_CONTENT.values())

FirstRows = Mapping[str, Sequence[Any]]
"""Some values of each column, none of them null."""


@dataclass(frozen=True)
class Columns:
    id: str | None
    image: str | None
    embeddings: str | None
    prompt: str | None
    messages: str | None
    answer: str | None
    own: tuple[str, ...]
    """Those carried into the store."""
    by_path: bool
    """The image or embeddings column holds paths or URLs."""

    @property
    def media(self) -> str | None:
        return self.image or self.embeddings

    @property
    def texts(self) -> list[str]:
        return [name for name in (self.prompt, self.messages, self.answer) if name]

    @property
    def read(self) -> list[str]:
        """Those that go into a request."""
        return [name for name in (self.id, self.media, *self.texts) if name]


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def is_reference(value: Any) -> bool:
    """Whether a value looks like an image's path or URL."""
    return isinstance(value, str) and (is_image(value.strip()) or is_url(value.strip()))


def choose_columns(sample: FirstRows, settings: CorpusSettings) -> Columns:
    given = {value for key, value in settings if key.endswith("_column") and value}
    free = {name: values for name, values in sample.items() if name not in given}

    def named(names: set[str]) -> list[str]:
        return [name for name in free if plain_name(name) in names]

    def choose(role: str, *guesses: list[str]) -> str | None:
        name = _choose(role, getattr(settings, f"{role}_column"), guesses, list(sample))
        free.pop(name or "", None)
        return name

    embeddings = choose("embeddings")
    image = None if embeddings else choose("image", *_image_guesses(free))
    if not image and not embeddings:
        embeddings = choose("embeddings", named(_EMBEDDINGS))
    messages = choose("messages", named(_MESSAGES))
    # Beside a question's id, `text` is the question. Elsewhere it is a caption.
    prompts = [*map(named, _PROMPT), named({"text"}) if "questionid" in map(plain_name, sample) else []]
    prompt = choose("prompt") if messages else choose("prompt", *prompts)
    if prompt and messages:
        if settings.messages_column:
            raise UsageError("give either --prompt-column or --messages-column")
        messages = None
    answer = choose("answer", [] if messages else named({"answer"}))
    ids = [[KEY] if KEY in free else [], *map(named, _ID), [] if prompt or messages else named({"imageid"})]
    id_column = None if settings.number_rows else choose("id", *ids)

    media = image or embeddings
    if not media:
        _check_text_only(sample, bool(prompt or messages), settings)
    by_path = bool(media) and all(map(_is_path, sample[media or ""]))
    # An answer doubles as a label, and a path says which image a row was, unless it is the id.
    keep_path = by_path and bool(id_column or prompt or messages or answer or settings.number_rows)
    used = {id_column, prompt, messages, None if keep_path else media}
    own = tuple(name for name in sample if name not in used)
    return Columns(id_column, image, embeddings, prompt, messages, answer, own, by_path)


def unseen_names(sample: FirstRows, settings: CorpusSettings) -> frozenset[str]:
    """Names that would have changed the requests, had the sample held such a column."""
    guessed = [names for role, names in _CONTENT.items() if getattr(settings, f"{role}_column") is None]
    return frozenset().union(*guessed).difference(sample)


def _choose(role: str, given: str | None, guesses: Sequence[list[str]], names: list[str]) -> str | None:
    if given in names:
        return given
    if given == NO_COLUMN:
        return None
    if given is not None:
        guesses = [[name for name in names if plain_name(name) == plain_name(given)]]
        if not guesses[0]:
            raise UsageError(f"--{role}-column: there is no column {given!r}; the columns are {_list(names)}")
    candidates = next(filter(None, guesses), [])
    if len(candidates) > 1:
        raise UsageError(
            f"the {role} column could be any of {_list(candidates)}; name it with --{role}-column"
        )
    return candidates[0] if candidates else None


def _image_guesses(sample: FirstRows) -> list[list[str]]:
    firsts = {
        name: [_first(value) for value in values[:20]] for name, values in sample.items() if name != KEY
    }
    named = [name for name in firsts if plain_name(name) in _IMAGE | _IMAGE_FILE]
    files = [
        name for name, values in firsts.items() if any(isinstance(v, str) and is_image(v) for v in values)
    ]
    return [
        [name for name in named if plain_name(name) in _IMAGE],
        [name for name, values in firsts.items() if any(map(_holds_image, values))],
        [name for name in firsts if name in files or name in named],
        [name for name, values in firsts.items() if any(map(is_reference, values))],
    ]


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, list) and value else value


def _is_path(value: Any) -> bool:
    return isinstance(_first(value), str) and not is_inline(_first(value))


def _holds_image(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype == np.uint8 and value.ndim > 1
    if isinstance(value, dict):
        return "bytes" in value and "path" in value
    if isinstance(value, bytes):
        return value.startswith((b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"RIFF", b"II*\0", b"MM\0*"))
    return isinstance(value, Located) or (isinstance(value, str) and is_inline(value))


def _check_text_only(sample: FirstRows, has_text: bool, settings: CorpusSettings) -> None:
    hints = any(re.search("image|img|photo|picture", name.casefold()) for name in sample)
    if not has_text or (hints and settings.image_column != NO_COLUMN):
        advice = ", or pass --image-column none for text alone" if has_text else ""
        raise UsageError(f"no image column among {_list(list(sample))}; name it with --image-column{advice}")


def _list(names: list[str]) -> str:
    return ", ".join(map(repr, names[:30])) + (", ..." if len(names) > 30 else "")
