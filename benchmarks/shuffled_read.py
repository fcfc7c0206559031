"""Check that an epoch of the shuffled reader has every row once, and time it against plain pyarrow.

It also times vlmtap's own reader of Parquet pages against pyarrow's, both verifying checksums.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import torch

import vlmtap
from vlmtap.store import Manifest, ShardWriter, WriteSession
from vlmtap.store.format import token_row_group
from vlmtap.store.read.store import scan_column
from vlmtap.types.record import Column, Record

TOKENS = 256
REQUESTS_PER_SHARD = 256


def fill(folder: Path, width: int, shards: int) -> None:
    """Each row's first eight bytes are its serial number."""
    column = Column("tokens", "layer.8:all", width, "bfloat16", one_row=False, per_token=True)
    noise, positions = torch.randn(TOKENS, width).bfloat16(), torch.arange(TOKENS, dtype=torch.int32)
    patches = torch.where(positions % 4 > 0, positions, -1)[:, None].repeat(1, 4)
    with WriteSession(folder, Manifest({}, (column,))) as session:
        for shard in range(shards):
            numbers = range(shard * REQUESTS_PER_SHARD, (shard + 1) * REQUESTS_PER_SHARD)
            writer = ShardWriter(session.target, list(map(str, numbers)))
            for number in numbers:
                values = noise.clone()
                values.view(torch.int64)[:, 0] = number * TOKENS + positions.long()
                taps = ({"tokens": values}, {"tokens": positions}, {"tokens": patches})
                writer.write(Record(str(number), {}, *taps, positions.tolist(), [], ""))
            writer.commit()
        session.finish()


def check_epoch(folder: Path, total: int) -> None:
    seen, requests = np.zeros(total, np.int64), []
    for batch in vlmtap.open(folder).shuffled():
        serials = batch["features"].view(torch.int64)[:, 0].numpy()
        np.add.at(seen, serials, 1)
        assert np.array_equal(serials, batch["ids"].astype(np.int64) * TOKENS + batch["positions"].numpy())
        assert np.array_equal(serials % 4 > 0, batch["is_image"])
        requests.append(len(set(batch["ids"])))
    assert (seen == 1).all()
    print(f"Each of {total:,} rows came once, with its own id, position and mask")
    print(f"The median batch of 4,096 rows mixes {median(requests):,.0f} requests")


def read_row_groups(folder: Path) -> None:
    for path in sorted(folder.glob("part-*.parquet")):
        with pq.ParquetFile(path, pre_buffer=False) as file:
            for group in range(file.num_row_groups):
                file.read_row_group(group, use_threads=False)


def read_tables(folder: Path) -> None:
    for path in sorted(folder.glob("part-*.parquet")):
        pq.read_table(path)


def read_shuffled(folder: Path) -> None:
    for _ in vlmtap.open(folder).shuffled():
        pass


def read_in_order(folder: Path) -> None:
    """As `export` and `search` read."""
    for _ in scan_column(vlmtap.open(folder), "tokens"):
        pass


def with_pyarrow_pages(read: Callable[[Path], None]) -> Callable[[Path], None]:
    return mock.patch.object(token_row_group, "is_plain", lambda chunk: False)(read)


def seconds(read: Callable[[Path], None], folder: Path) -> tuple[float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    read(folder)
    return time.perf_counter() - wall, time.process_time() - cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=2048, help="a multiple of 4")
    parser.add_argument("--shards", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    readers = {
        "pyarrow, by row group": read_row_groups,
        "pyarrow, read_table": read_tables,
        "shuffled": read_shuffled,
        "shuffled, pyarrow's pages": with_pyarrow_pages(read_shuffled),
        "in order": read_in_order,
        "in order, pyarrow's pages": with_pyarrow_pages(read_in_order),
    }

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        fill(folder, args.width, args.shards)
        gigabytes = sum(path.stat().st_size for path in folder.glob("part-*.parquet")) / 1e9
        check_epoch(folder, args.shards * REQUESTS_PER_SHARD * TOKENS)
        # Interleaved, so that other work on the machine slows every reader alike.
        rounds = [[seconds(read, folder) for read in readers.values()] for _ in range(args.rounds)]
    speeds = dict(zip(readers, gigabytes / np.median(rounds, axis=0), strict=True))
    print(f"{gigabytes:.1f} GB, median of {args.rounds} rounds")
    for label, (wall, cpu) in speeds.items():
        print(f"{label:<28}{wall:6.2f} GB/s{cpu:6.2f} GB/CPU-s")
    plain = np.maximum(speeds["pyarrow, by row group"], speeds["pyarrow, read_table"])
    ratios = {"Shuffled over the faster plain read": speeds["shuffled"] / plain}
    for label in ("shuffled", "in order"):
        ratios[f"Own pages over pyarrow's, {label}"] = speeds[label] / speeds[f"{label}, pyarrow's pages"]
    for label, (wall, cpu) in ratios.items():
        print(f"{label}: {wall:.2f} by wall time, {cpu:.2f} by CPU time")


if __name__ == "__main__":
    main()
