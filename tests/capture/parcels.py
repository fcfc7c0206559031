import torch


def tensors(parcel):
    """The rows of each piece, at its first point."""
    return [
        torch.from_numpy(values[0].copy()).view(getattr(torch, block.dtype))
        for block, _, values in parcel.pieces()
    ]


def deliver(parcel, assembly):
    for piece in parcel.pieces():
        assembly.add(*piece)
