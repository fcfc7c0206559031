"""Runs a search: embeds the queries, ranks the store's rows, reranks the best, and finds their patches."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from vlmtap.errors import BadRequestError, UsageError
from vlmtap.store import Store
from vlmtap.store.read.scan import ColumnScan
from vlmtap.taps.parser import parse_tap
from vlmtap.tools.search.contact_sheet import QueryResult
from vlmtap.tools.search.embedder import Embedder
from vlmtap.tools.search.image_files import row_pictures
from vlmtap.tools.search.matches import keeps_every_patch, match_patches
from vlmtap.tools.search.neighbours import nearest
from vlmtap.tools.search.pictures import Picture
from vlmtap.tools.search.query import document_request
from vlmtap.tools.search.query_file import Query
from vlmtap.tools.search.ranking import Hit
from vlmtap.tools.search.rerank import Reranker
from vlmtap.types.record import Record
from vlmtap.types.request import Request

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Search:
    store: Store
    scan: ColumnScan
    embedder: Embedder
    image_root: Path
    tensors: Mapping[str, Any] | None = None
    """The tensors of the store's edits."""

    def embed(self, queries: Sequence[Query], requests: Sequence[Request]) -> list[Record]:
        records, column = self.embedder.extract(requests, [one.name for one in queries]), self.scan.column
        for query, record in zip(queries, records, strict=True):
            if (features := record.features[column.name]) is None or not len(features):
                raise UsageError(f"{column.tap} selects no row of {query.name!r}; search another column")
        return records

    def rank(self, records: Sequence[Record], count: int) -> list[list[Hit]]:
        """Return the best `count` hits of each embedded query, after one pass over the column."""
        column, queries = self.scan.column, [self._values(record) for record in records]
        if not column.one_row:
            from vlmtap.tools.search.maxsim import best_by_maxsim  # torch takes seconds to import.

            return best_by_maxsim(self.scan, queries, count)
        indices = (
            np.stack([one.indices[column.name].numpy() for one in records]) if column.has_indices else None
        )
        return nearest(self.scan, np.stack(queries), count, indices)

    def pictures(self, hits: Sequence[Sequence[Hit]]) -> dict[str, Picture]:
        """Return the image of each hit that has one, by id."""
        return row_pictures(self.store, sorted({hit.id for own in hits for hit in own}), self.image_root)

    def rerank(
        self, reranker: Reranker, queries: Sequence[Query], hits: Sequence[Sequence[Hit]]
    ) -> list[list[Hit]]:
        pictures = self.pictures(hits)
        for lacking in (hit.id for own in hits for hit in own if hit.id not in pictures):
            raise UsageError(
                f"a reranker scores each hit's image, and {lacking!r} has none in {self.image_root}; "
                "give --image-root, or drop --rerank"
            )
        if reranker.plan is not None:
            self.embedder.close()  # The device may not hold both models.
        return reranker.rerank(queries, hits, pictures)

    def with_matches(
        self, results: Sequence[QueryResult], records: Sequence[Record], pictures: Mapping[str, Picture]
    ) -> list[QueryResult]:
        """Add the patches that each query's token vectors matched, where their places are known."""
        column = self.scan.column
        if column.one_row or not pictures:
            return list(results)
        if not keeps_every_patch(column):
            logger.warning("The sheet marks no patches, because %s does not keep all of them", column.tap)
            return list(results)
        try:
            view = self.embedder.image_view()
            documents = self._unmerged(pictures)
        except BadRequestError as error:
            logger.warning("The sheet marks no patches: %s", error)
            return list(results)
        marked = []
        for result, record in zip(results, records, strict=True):
            query, ids = self._values(record), [hit.id for hit in result.hits if hit.id in documents]
            found = {row_id: match_patches(query, documents[row_id], column.name, view) for row_id in ids}
            marked.append(
                replace(result, matches={key: one for key, one in found.items() if one is not None})
            )
        return marked

    def _unmerged(self, pictures: Mapping[str, Picture]) -> dict[str, Record]:
        """Return each hit's vector for every patch. A merged vector has no one place, so those run again."""
        column, settings = self.scan.column, self.scan.manifest.settings
        if parse_tap(column.tap).merge_factor is None:
            return {row_id: self.store[row_id] for row_id in pictures}
        requests = (document_request(settings, column, one, self.tensors) for one in pictures.values())
        return dict(zip(pictures, self.embedder.extract(requests, list(pictures)), strict=True))

    def _values(self, record: Record) -> np.ndarray:
        features = record.features[self.scan.column.name]
        assert features is not None
        return features.float().numpy()
