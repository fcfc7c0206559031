"""Time reconciling a store of many shards, then opening it and looking up one id."""

import argparse
import resource
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

from vlmtap.store import Manifest, WriteSession, open_store
from vlmtap.store.backends.folder import Folder
from vlmtap.store.format.schema import shard_schema
from vlmtap.types.record import Column

COLUMN = Column("final_last", "final:last", width=1, dtype="float32", one_row=True, per_token=True)
MANIFEST = Manifest({}, (COLUMN,))


def fill(folder: Path, shards: int, rows: int) -> None:
    """Write shards in bulk, with the ids dealt across them so that no shard's range gives an id away."""
    no_tokens = pa.repeat(pa.scalar([], pa.list_(pa.int32())), rows)
    for shard in range(shards):
        numbers = np.arange(rows) * shards + shard
        ids = pc.binary_join_element_wise("images/", pa.array(numbers).cast(pa.string()), ".jpg", "")
        values = pa.FixedSizeListArray.from_arrays(numbers.astype(np.float32), 1)
        table = pa.table(
            [ids, no_tokens, no_tokens, pa.repeat("", rows), values], schema=shard_schema(MANIFEST)
        )
        pq.write_table(table, folder / f"part-{shard:032x}.parquet", use_dictionary=False)


def peak_megabytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


@contextmanager
def measure(step: str) -> Iterator[None]:
    opened, real_open = [], Folder.open
    with mock.patch.object(Folder, "open", lambda self, name: opened.append(name) or real_open(self, name)):
        wall, cpu = time.perf_counter(), time.process_time()
        yield
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    shards = sum(name.startswith("part-") for name in opened)
    print(f"{step:<22}{wall:9.3f} s{cpu:9.3f} CPU-s{shards:8} shards read{peak_megabytes():7} MB peak")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=10_000)
    parser.add_argument("--rows", type=int, default=100, help="rows in each shard")
    args = parser.parse_args()
    total = args.shards * args.rows

    with tempfile.TemporaryDirectory() as folder:
        with WriteSession(folder, MANIFEST) as session:
            fill(Path(folder), args.shards, args.rows)
            print(f"{args.shards:,} shards, {total:,} ids, {peak_megabytes()} MB peak before the first step")
            with measure("reconcile"):
                assert session.finish().stored == total
        with measure("rerun, nothing new"), WriteSession(folder, MANIFEST) as session:
            assert session.finish().stored == total
        with measure("open and look up"):
            record = open_store(folder)[f"images/{total // 2}.jpg"]
        torch.testing.assert_close(
            record.features[COLUMN.name], torch.tensor([float(total // 2)]), rtol=0, atol=0
        )
        with measure("open and count"):
            assert len(open_store(folder)) == total


if __name__ == "__main__":
    main()
