"""Converts a request's edits into the `EditSpec`s that the ranks apply."""

from collections.abc import Sequence

import numpy as np

from vlmtap.actors.engine.selection import PointPositions, select
from vlmtap.actors.engine.tap_groups import SelectionContext
from vlmtap.actors.protocol import EditSpec, space_of
from vlmtap.errors import BadRequestError
from vlmtap.taps.edits import Tensors
from vlmtap.types.catalog import BoundEdit


def edit_specs_for(
    edits: Sequence[BoundEdit], tensors: Tensors, context: SelectionContext, are_defaults: bool
) -> tuple[list[EditSpec], list[bytes]]:
    """Return the specs, and the arrays that they index. The edits of a range of blocks share their arrays.

    `are_defaults` says that the edits are the engine's own, not ones that the request brought.
    """
    specs: list[EditSpec] = []
    blobs: dict[bytes, int] = {}
    for bound in edits:
        edit, space = bound.edit, space_of(bound.point.name)
        generated = max(context.max_new_tokens - 1, 0) if space == "tokens" else 0
        selected = select(
            edit.place.selections, PointPositions.of(context.layout, space, context.sample_key), generated
        )
        positions, vectors = (
            context.layout.in_engine(space, selected),
            edit.values(tensors, bound.point.width),
        )
        if not len(positions):
            _check_may_be_empty(bound, bool(context.layout.images), are_defaults)
            continue
        if len(vectors) not in (1, len(positions)):
            raise BadRequestError(
                f"edit '{edit}': {edit.tensor} has {len(vectors)} rows for {len(positions)} tokens"
            )
        if edit.change == "ablate":
            vectors = (vectors / np.linalg.norm(vectors.astype(np.float64))).astype(np.float32)
        order = positions.argsort()
        rows, values = (
            blobs.setdefault(array.tobytes(), len(blobs))
            for array in (positions[order], vectors[order] if len(vectors) > 1 else vectors)
        )
        factors = {
            "add": (1, edit.factor, 0),
            "ablate": (1, 0, 1),
            "set": (0, 1, 0),
            "scale": (edit.factor, 0, 0),
        }
        specs.append(EditSpec(bound.point.name, rows, values, *factors[edit.change]))
    return specs, list(blobs)


def _check_may_be_empty(bound: BoundEdit, has_images: bool, is_default: bool) -> None:
    """Refuse an edit that selects no row, unless that is to be expected.

    Otherwise a mistyped edit would look like an intervention that has no causal effect.
    """
    selections = bound.edit.place.selections
    if "generated" in selections:
        return
    needs_image = "image" in selections or not bound.point.per_token
    if needs_image and not has_images:
        if is_default:  # An engine's default edits are also applied to text-only requests.
            return
        raise BadRequestError(f"edit '{bound.edit}' selects no row, since the request has no image; drop it")
    raise BadRequestError(
        f"edit '{bound.edit}' selects no row of this request; tap {bound.point.name}:all to see its rows"
    )
