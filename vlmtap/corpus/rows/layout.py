"""`CorpusLayout`, which converts a reader's entries to rows of `ROW_SCHEMA`."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any, Literal

import pyarrow as pa

from vlmtap.corpus.columns.ids import cell_id, image_id, text_suffix
from vlmtap.corpus.columns.roles import KEY, Columns, plain_name
from vlmtap.corpus.columns.unused import is_filled
from vlmtap.corpus.redaction import redacted_array, redacted_text
from vlmtap.corpus.rows import meta
from vlmtap.corpus.rows.content import GROUNDED_OBJECTS, USUAL_CLIPS, RowReader
from vlmtap.corpus.schema import ROW_SCHEMA, Entry, unicode_text
from vlmtap.corpus.settings import CorpusSettings
from vlmtap.types.settings import DEFAULT_PROMPT

_PAGE_TYPES = (pa.string(), pa.int32())


@dataclass(frozen=True)
class Origin:
    """The file that entries come from."""

    name: str
    """The path relative to the corpus. It is empty for a Dataset, whose rows have no fixed order."""
    location: str


@dataclass(frozen=True)
class CorpusLayout:
    """How to convert a corpus's entries to rows. It is decided once, from a sample."""

    columns: Columns
    meta_type: pa.StructType | None
    settings: CorpusSettings
    unseen: frozenset[str] = frozenset()
    """Input columns that the sample lacked. A later row that fills one fails, rather than ignoring it."""
    misfits: Literal["none", "kept", "refused"] = "none"
    """What happens to later values that do not fit `meta_type`: kept in `_extra`, or their row fails."""
    default_prompt: str = DEFAULT_PROMPT
    """The prompt for a row that has a system message, but no other text."""
    captioned: bool = False
    """Whether loose images have caption files beside them."""
    skips_undownloaded: bool = False
    """Whether to skip rows whose `status` shows that img2dataset failed to download the image."""
    paged: bool = False
    """Whether the corpus is known to hold PDFs, or TIFFs of several pages."""
    page_fields: tuple[str, ...] = ()
    """The two fields of `meta` for a page's file and number, if the store has them."""

    def __post_init__(self) -> None:
        fields = list(self.meta_type or ())
        if (label := self.columns.label) and label not in (field.name for field in fields):
            object.__setattr__(self, "meta_type", pa.struct([*fields, (label, pa.string())]))

    def continuing(self, stored: pa.StructType | None) -> "CorpusLayout":
        """Adapt the layout to the `meta` type of the store that is being resumed.

        The store may have been started without captions or documents, or when the corpus was short enough to
        sample whole.
        """
        others = [field for field in stored or () if field.name not in self._free_page_fields]
        has_pages = len(others) + 2 == len(stored or ())
        own = (pa.struct(others) if others else None) if has_pages else stored
        layout = self._with_own_type(own)
        return layout.for_documents() if has_pages else replace(layout, page_fields=())

    def for_documents(self) -> "CorpusLayout":
        """Return the layout of a corpus that holds documents, whose pages are named in `meta`."""
        return replace(self, paged=True, page_fields=self._free_page_fields)

    @property
    def splits_pages(self) -> bool:
        """Whether a document becomes a row for each page.

        If the cells hold the images themselves, that takes reading them all, so the corpus must be `paged`.
        """
        are_images = not (self.columns.are_videos or self.columns.embeddings)
        return are_images and (self.paged or self.columns.by_path or self.columns.id == KEY)

    @property
    def stored_meta_type(self) -> pa.StructType | None:
        """The type of `meta` in the store: the corpus's own columns, and then a page's file and number."""
        if not self.page_fields:
            return self.meta_type
        return pa.struct([*(self.meta_type or ()), *zip(self.page_fields, _PAGE_TYPES, strict=True)])

    def with_pages(
        self, rows: pa.Table, files: Sequence[str | None], pages: Sequence[int | None]
    ) -> pa.Table:
        """Add each row's file and page number to its `meta`."""
        if not self.page_fields:
            return rows
        own = rows["meta"].combine_chunks().flatten() if self.meta_type else []
        added = [pa.array(values, kind) for values, kind in zip((files, pages), _PAGE_TYPES, strict=True)]
        whole = pa.StructArray.from_arrays([*own, *added], fields=list(self.stored_meta_type or ()))
        return rows.select(ROW_SCHEMA.names).append_column("meta", whole)

    @property
    def _free_page_fields(self) -> tuple[str, ...]:
        """`file` and `page`, with an underscore before either if the corpus has a column of that name."""
        taken = {field.name.lower() for field in self.meta_type or ()}  # SQL readers ignore case.
        return tuple(
            next(free for n in count() if (free := "_" * n + name) not in taken) for name in ("file", "page")
        )

    def _with_own_type(self, stored: pa.StructType | None) -> "CorpusLayout":
        if self.captioned and stored is None and not self.columns.texts:
            return replace(self, columns=replace(self.columns, own=()), meta_type=None, captioned=False)
        sampled = [field for field in self.meta_type or () if field.name != meta.EXTRA]
        if self.misfits == "kept" and sampled == list(stored or ()):
            return replace(self, meta_type=stored, misfits="refused")
        return self

    def reading(self) -> dict[str, Any]:
        """Return the settings that decide each id's request, and so must match when a job resumes."""
        named = {
            "id_column",
            "number_rows",
            "embeddings_stage",
            "encoding",
            "dpi",
            "image_template",
            "prompt_template",
        }
        choices = self.settings.model_dump(include=named, exclude_defaults=True)
        if images := self.settings.image_column:
            choices["image_column"] = images[0] if len(images) == 1 else list(images)
        if self.columns.are_videos and self.columns.images:
            choices["video_column"] = plain_name(self.columns.images[0])
        for role in ("embeddings", "prompt", "messages", "system", "history", "answer", "start", "end"):
            if name := getattr(self.columns, role):
                choices[f"{role}_column"] = plain_name(name)
        if self.columns.label:
            choices["closing_answer"] = "label"
        return choices

    def ids(self, entries: Sequence[Entry], origin: Origin) -> pa.Table:
        return pa.table({"id": pa.array([self._id(entry, origin) for entry in entries], pa.string())})

    def rows(self, entries: Sequence[Entry], origin: Origin, own: pa.Array | None = None) -> pa.Table:
        """Convert entries to rows. `own` is the `meta` column, if the reader already has it in Arrow."""
        root = self.root(origin)
        rows = [self._row(entry, origin, root) for entry in entries]
        table = pa.Table.from_pylist(rows, ROW_SCHEMA)
        if self.meta_type is None:
            return table
        if own is None:
            own = meta.from_values(
                (entry.values for entry in entries), self.meta_type, set(self.columns.read)
            )
        if self.columns.label:
            own = meta.with_field(own, self.columns.label, [row.get("label") for row in rows])
        return table.append_column("meta", redacted_array(own))

    def root(self, origin: Origin) -> str:
        """The folder that relative paths start from."""
        return self.settings.image_root or posixpath.dirname(origin.location)

    @cached_property
    def watched(self) -> list[str]:
        """Columns that no request is made from, but that can make a row fail."""
        names = {*self.unseen, *self.columns.clips, *USUAL_CLIPS, GROUNDED_OBJECTS}
        return sorted(names.difference(self.columns.read))

    def failed_row(self, row_id: str, cause: str) -> pa.Table:
        table = pa.Table.from_pylist([{"id": unicode_text(row_id), "error": unicode_text(cause)}], ROW_SCHEMA)
        return table if self.meta_type is None else table.append_column("meta", pa.nulls(1, self.meta_type))

    def id_columns(self, origin: Origin) -> list[str]:
        """The columns that ids are made from."""
        if self.columns.id:
            return [self.columns.id]
        return [] if self.is_numbered(origin) else self.columns.read

    @property
    def numbers_rows(self) -> bool:
        """Whether a row without an id gets one from its number, provided that the rows have a fixed order."""
        return self.settings.number_rows or (bool(self.columns.media) and not self.columns.by_path)

    def is_numbered(self, origin: Origin) -> bool:
        return bool(origin.name) and self.numbers_rows

    def _id(self, entry: Entry, origin: Origin) -> str:
        if self.columns.id:
            name = cell_id(entry.values.get(self.columns.id))
        else:
            name = None if self.is_numbered(origin) else self._id_from_content(entry.values)
        if name:
            return unicode_text(name)
        return unicode_text(f"{origin.name}:{entry.number}") if origin.name else "(no id)"

    def _id_from_content(self, values: dict[str, Any]) -> str:
        """Join the image's path and a digest of the text. Unlike a row number, this survives reordering."""
        texts = [values.get(name) for name in self.columns.texts]
        return image_id(self.columns.media_value(values)) + text_suffix(texts)

    def _row(self, entry: Entry, origin: Origin, root: str) -> dict[str, Any]:
        row_id, error = self._id(entry, origin), entry.error
        if error is None:
            try:
                return {"id": row_id, **self._content(entry.values, root)}
            except ValueError as cause:
                error = str(cause)
        return {"id": row_id, "error": unicode_text(redacted_text(error))}

    def _content(self, values: dict[str, Any], root: str) -> dict[str, Any]:
        columns = self.columns
        if columns.id and not cell_id(values.get(columns.id)):
            raise ValueError(f"the row has no text or number in its id column {columns.id!r}")
        if late := [name for name in self.unseen.intersection(values) if is_filled(values[name])]:
            raise ValueError(
                f"the corpus's first rows have nothing in the column {min(late)!r}, so it was not "
                "considered for the model's input; move this row to the top"
            )
        if self.misfits == "refused":
            kinds = {field.name: field.type for field in self.meta_type or ()}
            if extra := list(meta.fit(values, kinds, set(columns.read))[1]):
                raise ValueError(f"the store has no place for this row's {extra[0]!r}; use a new output")
        return RowReader(columns, self.settings, self.default_prompt).content(values, root)
