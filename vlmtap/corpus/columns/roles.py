"""`Columns`: the role of each column of a corpus, such as id, image or prompt."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from vlmtap.corpus.columns.blobs import parse_list_cell
from vlmtap.corpus.templates import Template

KEY = "__key__"
"""The column in which the readers of folders and archives put a row's name."""

FirstRows = Mapping[str, Sequence[Any]]
"""A sample of each column's non-null values, by column name."""


@dataclass(frozen=True)
class Columns:
    """The name of the column for each role, or None if no column has that role."""

    id: str | None = None
    images: tuple[str, ...] = ()
    are_videos: bool = False
    """Whether each row's `images` are one video, or its frames."""
    embeddings: str | None = None
    prompt: str | None = None
    messages: str | None = None
    system: str | None = None
    history: str | None = None
    answer: str | None = None
    start: str | None = None
    end: str | None = None
    label: str | None = None
    """If set, a conversation's last assistant turn goes to this field of `meta`, not to the model."""
    refuses_closing_answer: bool = False
    """Whether a conversation that ends in an assistant turn fails, as that turn may be a label."""
    needs_text: bool = False
    """Whether a row with an empty prompt fails, because the user gave no prompt to fall back on."""
    has_credentials: bool = False
    """Whether the first rows' images or texts hold URLs with passwords or signatures."""
    image_template: Template | None = None
    prompt_template: Template | None = None
    clips: tuple[str, ...] = ()
    """The columns of audio, or of video beside images. They are not read."""
    own: tuple[str, ...] = ()
    """The columns that are copied into the store's `meta`."""
    by_path: bool = False
    """Whether the images or embeddings are given as paths or URLs."""

    @cached_property
    def media(self) -> list[str]:
        if self.image_template:
            return self.image_template.columns
        return [self.embeddings] if self.embeddings else list(self.images)

    @cached_property
    def texts(self) -> list[str]:
        """The columns besides the images that go into a request. Ids depend on their order."""
        fields = self.prompt_template.columns if self.prompt_template else []
        others = (self.prompt, self.messages, self.answer, self.system, self.history, self.start, self.end)
        return [name for name in (*fields, *others) if name]

    @cached_property
    def read(self) -> list[str]:
        """All columns that go into a request, including the id."""
        return [name for name in dict.fromkeys((self.id, *self.media, *self.texts)) if name]

    def media_value(self, values: Mapping[str, Any]) -> Any:
        """Return all of a row's images as one value, as if a single cell held them."""
        if self.image_template:
            return None if self.image_template.empty_columns(values) else self.image_template.fill(values)
        cells = [parse_list_cell(values[name]) for name in self.media if values.get(name) is not None]
        return cells if len(cells) > 1 else next(iter(cells), None)


@lru_cache(4096)
def plain_name(name: str) -> str:
    """Normalise a column name for comparison: lower case, without punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def quoted(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:30])) + (", ..." if len(names) > 30 else "")
