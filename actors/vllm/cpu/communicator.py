"""Collectives between CPU ranks. Sums use shared memory, since gloo's TCP halves the speed of decoding."""

import platform
import tempfile
import time
from typing import Any

import torch
import torch.distributed
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.distributed.parallel_state import in_the_same_node_as

_SLOT_BYTES = 1 << 20
_CACHE_LINE = 64


class SharedMemoryCommunicator(DeviceCommunicatorBase):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        on_one_node = self.unique_name.startswith("tp") and all(in_the_same_node_as(self.cpu_group))
        # The board relies on x86's order of writes.
        self._board = self._shared_board() if on_one_node and platform.machine() == "x86_64" else None

    def all_reduce(self, input_: torch.Tensor) -> torch.Tensor:
        return super().all_reduce(input_.clone()) if self._board is None else self._board.sum(input_)

    def _shared_board(self) -> "Board":
        # The name goes once all have mapped it, so a rank that is killed leaves nothing behind.
        with tempfile.NamedTemporaryFile(dir="/dev/shm", prefix="vlmtap-") as file:
            paths = [file.name]
            torch.distributed.broadcast_object_list(paths, self.ranks[0], self.cpu_group)
            board = Board(paths[0], self.rank_in_group, self.world_size)
            torch.distributed.barrier(self.cpu_group)
        return board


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
