"""Ranks that run at their own pace all get each turn's exact sum."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

pytestmark = pytest.mark.engine


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sums(ranks, dtype, tmp_path):
    from vlmtap.actors.vllm.cpu.communicator import Board

    torch.manual_seed(0)
    shapes = [(1, 8), (700, 1001), (0, 8), (3, 577, 64), (1, 1)] * 4
    turns = [torch.randint(-30, 30, (ranks, *shape)).to(dtype).transpose(1, 2) for shape in shapes]
    boards = [Board(str(tmp_path / "board"), rank, ranks) for rank in range(ranks)]

    def play(rank):
        pauses, sums = random.Random(rank), []
        for parts in turns:
            time.sleep(pauses.choice([0, 0.005]))
            sums.append(boards[rank].sum(parts[rank]))
        return sums

    with ThreadPoolExecutor(ranks) as threads:
        for sums in threads.map(play, range(ranks)):
            assert all(torch.equal(total, parts.sum(0)) for total, parts in zip(sums, turns, strict=True))
