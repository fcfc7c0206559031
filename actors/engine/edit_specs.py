"""Converts a request's edits into the specs that the ranks apply."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from vlmtap.actors.engine.selection import PointPositions, select_checked
from vlmtap.actors.engine.tap_groups import SelectionContext
from vlmtap.actors.protocol import AnyChange, BlockSpec, ClampSpec, EditSpec, SubspaceSpec, space_of
from vlmtap.actors.worker.attention import last_visible
from vlmtap.errors import BadRequestError
from vlmtap.taps.edits import Tensors
from vlmtap.taps.parser import Box, Selection
from vlmtap.types.catalog import BoundEdit

_SMALLEST_SINGULAR_VALUE = 1e-5
"""Relative to the largest. Below it, a direction is only the rounding of rows that depend on each other."""


def edit_specs_for(
    edits: Sequence[BoundEdit], tensors: Tensors, context: SelectionContext, are_defaults: bool
) -> tuple[list[AnyChange], list[bytes]]:
    """Return the specs, and the arrays that they index. The edits of a range of blocks share their arrays.

    `are_defaults` says that the edits are the engine's own, not ones that the request brought.
    """
    maker = _SpecMaker(tensors, context, are_defaults)
    specs = [maker.block(one) if one.edit.change == "block" else maker.row_edit(one) for one in edits]
    return [spec for spec in specs if spec is not None], list(maker.blobs)


class _SpecMaker:
    """Makes the specs of one request. An edit that rightly selects nothing gets None."""

    def __init__(self, tensors: Tensors, context: SelectionContext, are_defaults: bool) -> None:
        self._tensors, self._context, self._are_defaults = tensors, context, are_defaults
        self.blobs: dict[bytes, int] = {}

    def row_edit(self, bound: BoundEdit) -> AnyChange | None:
        edit, point = bound.edit, bound.point
        if not len(positions := self._positions(bound, edit.place.selections)):
            return None
        order, vectors = positions.argsort(), bound.values(self._tensors)
        rows = self._blob(positions[order])
        if edit.head is not None:
            return ClampSpec(point.name, rows, edit.head, edit.latent or 0, edit.factor)
        if bound.removes_subspace(self._tensors):
            narrow = _orthonormal(vectors.tobytes(), vectors.shape[1])
            basis = np.zeros((len(narrow), point.width), np.float32)
            basis[:, slice(None) if bound.columns is None else bound.columns] = narrow
            return SubspaceSpec(point.name, rows, self._blob(basis))
        if len(vectors) not in (1, len(positions)):
            raise BadRequestError(
                f"edit '{edit}': {edit.tensor} has {len(vectors)} rows for {len(positions)} tokens"
            )
        if edit.change == "ablate":
            vectors = (vectors / np.linalg.norm(vectors.astype(np.float64))).astype(np.float32)
        factors = {
            "add": (1, edit.factor, 0),
            "ablate": (1, 0, 1),
            "set": (0, 1, 0),
            "scale": (edit.factor, 0, 0),
        }
        values = self._blob(vectors[order] if len(vectors) > 1 else vectors)
        return EditSpec(point.name, rows, values, *factors[edit.change], self._columns(bound))

    def block(self, bound: BoundEdit) -> BlockSpec | None:
        place = bound.edit.place
        queries, keys = self._positions(bound, place.queries), self._positions(bound, place.selections)
        if not len(queries) or not len(keys):
            return None
        # The queries that never see these keys keep the result of the fast kernel.
        queries = queries[last_visible(queries, self._context.layout.two_way) >= keys[0]]
        if not len(queries):
            raise BadRequestError(
                f"edit '{bound.edit}' blocks nothing, since all of those keys come after those queries; "
                "the tokens that attend go in the brackets, as in layer.N.attention[text]:image+block"
            )
        return BlockSpec(bound.point.name, self._blob(queries), self._blob(keys), self._columns(bound))

    def _positions(self, bound: BoundEdit, chain: Sequence[Selection]) -> np.ndarray:
        """Return the rows that `chain` selects, as positions in the engine's order of rows."""
        context, space = self._context, space_of(bound.point.name)
        generated = max(context.max_new_tokens - 1, 0) if space == "tokens" else 0
        selected = select_checked(
            chain, PointPositions.of(context.layout, space, context.sample_key), generated
        )
        if not len(selected):
            _check_may_be_empty(bound, chain, bool(context.layout.images), self._are_defaults)
        return context.layout.in_engine(space, selected)

    def _columns(self, bound: BoundEdit) -> int | None:
        return None if bound.columns is None else self._blob(bound.columns.astype(np.int64))

    def _blob(self, array: np.ndarray) -> int:
        return self.blobs.setdefault(array.tobytes(), len(self.blobs))


@lru_cache(8)  # A job makes the same edit in each of its rows.
def _orthonormal(vectors: bytes, width: int) -> np.ndarray:
    """Return orthonormal rows that span the same subspace as the float32 rows of `vectors`."""
    rows = np.frombuffer(vectors, np.float32).reshape(-1, width).astype(np.float64)
    rows = rows[rows.any(1)]
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    squares, mixtures = np.linalg.eigh(rows @ rows.T)
    kept = squares > _SMALLEST_SINGULAR_VALUE**2 * squares[-1]
    return ((mixtures[:, kept] / np.sqrt(squares[kept])).T @ rows).astype(np.float32)


def _check_may_be_empty(
    bound: BoundEdit, selections: Sequence[Selection], has_images: bool, is_default: bool
) -> None:
    """Refuse an edit that selects no row, unless that is to be expected.

    Otherwise a mistyped edit would look like an intervention that has no causal effect.
    """
    if "generated" in selections:
        return
    needs_image = (
        any(one == "image" or isinstance(one, Box) for one in selections) or not bound.point.per_token
    )
    if needs_image and not has_images:
        if is_default:  # An engine's default edits are also applied to text-only requests.
            return
        raise BadRequestError(f"edit '{bound.edit}' selects no row, since the request has no image; drop it")
    raise BadRequestError(
        f"edit '{bound.edit}' selects no row of this request; tap {bound.point.name}:all to see its rows"
    )
