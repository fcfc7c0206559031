"""Sums over ranks through shared memory. vLLM's AVX2 build uses TCP, which halves the speed of decoding."""

import tempfile
import time
from functools import cache

import torch
from vllm.distributed import get_tp_group
from vllm.distributed.parallel_state import in_the_same_node_as

_SLOT_BYTES = 1 << 20
_CACHE_LINE = 64


def install() -> None:
    group = get_tp_group()
    if group.world_size > 1 and all(in_the_same_node_as(group.cpu_group)):
        _board()
        group.device_communicator.all_reduce = _all_reduce


class Board:
    """Each rank posts its part, then its turn's number. x86 shows other cores those writes in that order.

    Turns alternate between two sets of slots: no rank can start a turn while another reads the one before
    the last.
    """

    def __init__(self, path: str, rank: int, ranks: int) -> None:
        sizes = [ranks * _CACHE_LINE, 2 * ranks * _SLOT_BYTES]
        memory = torch.from_file(path, shared=True, size=sum(sizes), dtype=torch.uint8)
        turns, slots = memory.split(sizes)
        self._turns = turns.view(torch.int64).view(ranks, -1)[:, 0].numpy()
        self._slots, self._rank = slots.view(2, ranks, _SLOT_BYTES), rank

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank adds in the same order, so all get the same bits."""
        total, length = tensor.new_empty(tensor.shape), _SLOT_BYTES // tensor.itemsize
        for part, result in zip(tensor.flatten().split(length), total.view(-1).split(length), strict=True):
            turn = int(self._turns[self._rank]) + 1
            slots = self._slots[turn % 2, :, : part.nbytes].view(tensor.dtype)
            slots[self._rank].copy_(part)
            self._turns[self._rank] = turn
            while self._turns.min() < turn:
                time.sleep(0)
            torch.sum(slots, 0, out=result)
        return total


@cache
def _board() -> Board:
    group = get_tp_group()
    # The name goes once all have mapped it, so a rank that is killed leaves nothing behind.
    with tempfile.NamedTemporaryFile(dir="/dev/shm", prefix="vlmtap-") as file:
        path = group.broadcast_object(file.name)
        board = Board(path, group.rank_in_group, group.world_size)
        group.barrier()
    return board


# As an operator, it stays whole in a compiled graph.
@torch.library.custom_op("vlmtap::all_reduce", mutates_args=())
def _all_reduce(tensor: torch.Tensor) -> torch.Tensor:
    return _board().sum(tensor)


_all_reduce.register_fake(lambda tensor: tensor.new_empty(tensor.shape))
