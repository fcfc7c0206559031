"""The step before a stage's engines that gives each page of a PDF or a TIFF a row of its own."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from vlmtap.corpus.readers.arrow import convert_table
from vlmtap.corpus.rows.layout import CorpusLayout, Origin
from vlmtap.corpus.rows.pages import pages_with_indices
from vlmtap.corpus.skipped import Skipped

CONVERTED = "_vlmtap_row"
"""The column that carries each page's converted row to the engine's actor, which drops it."""


def page_column(names: Sequence[str]) -> str:
    """The name of the column of page numbers, beside columns of these names."""
    name = "page"
    while name in names:
        name = f"_{name}"
    return name


def split_documents(batch: pa.Table, layout: CorpusLayout, column: str) -> Iterator[pa.Table]:
    """Repeat each row for each of its pages. A file's bytes stay only in the row of its first page."""
    origin, previous = Origin("", ""), -1
    rows = convert_table(batch, layout, origin, ids_only=False)
    held = () if layout.columns.by_path else layout.columns.images
    for pages, indices in pages_with_indices(rows, layout.for_documents(), origin, Skipped()):
        if not len(indices):
            continue
        is_repeat, previous = np.diff(indices, prepend=previous) == 0, indices[-1]
        firsts = pa.array(indices, mask=is_repeat)
        columns = [batch[name].take(firsts if name in held else indices) for name in batch.column_names]
        yield (
            pa.Table.from_arrays(columns, schema=batch.schema)
            .append_column(column, pages["meta"].combine_chunks().field("page"))
            .append_column(CONVERTED, pages.drop_columns("meta").to_struct_array())
        )
