import torch


def tensors(step_output):
    """The rows of each piece, at its first point."""
    return [
        torch.from_numpy(values[0].copy()).view(getattr(torch, tensor_info.dtype))
        for tensor_info, _, values in step_output.row_ranges()
    ]


def deliver(step_output, builder):
    for row_range in step_output.row_ranges():
        builder.add(*row_range)
