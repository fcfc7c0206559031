import pytest
import torch

from vlmtap.errors import UsageError
from vlmtap.types.record import Column, Record

TEXT, CLASS, NEWLINE = [-1, -1, -1, -1], [0, 0, -1, -1], [0, -1, -1, -1]
COLUMNS = {"x": Column("x", "final:all", 2, "bfloat16", one_row=False, per_token=True)}


def grid(*patches):
    """Row n holds n and -n."""
    rows = torch.arange(len(patches)).bfloat16()[:, None] * torch.tensor([1, -1])
    places = {"x": torch.tensor(patches, dtype=torch.int32).view(-1, 4)}
    return Record("row", COLUMNS, {"x": rows}, {}, places, [], [], "").grid("x")


def test_rows_go_to_their_patches_and_others_are_left_out():
    first, second = ([[0, 0, row, column] for column in range(3)] for row in (1, 0))
    got = grid(TEXT, CLASS, *first, NEWLINE, *second)
    assert got.dtype == torch.float32
    assert got.tolist() == [[[6, 7, 8], [2, 3, 4]], [[-6, -7, -8], [-2, -3, -4]]]


def test_tiles_come_first_image_by_image_and_gaps_are_nan():
    got = grid([1, 0, 0, 0], [0, 1, 0, 1], [0, 0, 0, 0], [0, 0, 0, 1])
    assert got.shape == (3, 2, 1, 2)
    assert got[:, 0, 0].nan_to_num(-1).tolist() == [[2, 3], [-1, 1], [0, -1]]


def test_a_tap_with_no_patches_is_refused():
    pooled = Record("row", {}, {"x": torch.ones(2)}, {}, {}, [], [], "")
    for attempt in (grid, lambda: grid(TEXT, CLASS), lambda: pooled.grid("x")):
        with pytest.raises(UsageError, match="no rows of patches"):
            attempt()
