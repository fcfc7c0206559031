"""Applies the operations that end a chain, `+mergeK` and the compact forms, to a finished record."""

import torch

from vlmtap.actors.engine.merging import merge_rows
from vlmtap.errors import BadRequestError
from vlmtap.taps.compact import pack, unpack
from vlmtap.types.catalog import BoundTap
from vlmtap.types.record import Record


def apply_storage_ops(record: Record, bound: BoundTap) -> None:
    """Replace one tap's values in the record by their merged and rounded form. They must be finite."""
    name, tap = bound.column.name, bound.tap
    if not tap.storage_ops or (features := record.features[name]) is None:
        return
    values = features.float().numpy()
    if tap.merge_factor and len(values):
        values, members = merge_rows(values, tap.merge_factor)
        record.positions[name] = record.positions[name][torch.from_numpy(members)]
        record.patches[name] = record.patches[name][torch.from_numpy(members)]
    if tap.compact:
        try:
            values = unpack(pack(values, tap.compact), tap.compact, bound.column.width)
        except OverflowError as error:
            raise BadRequestError(
                f"tap '{bound.column.tap}': {error}; put +l2 before +half, or store it without +half"
            ) from None
    # The copy lets go of the tensor that this tap shared with the others of its group.
    record.features[name] = torch.tensor(values)
