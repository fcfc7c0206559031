"""Time and driver memory to find what is left of a manifest that is 99% stored. No model runs."""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from vlmtap.corpus import CorpusSettings, find_corpus
from vlmtap.deployments.cluster import connect
from vlmtap.jobs.digests import row_digest
from vlmtap.jobs.execution import configured, ray_logs
from vlmtap.jobs.resume import find_backlog
from vlmtap.store import Manifest
from vlmtap.store.footer import notes
from vlmtap.store.manifest import MANIFEST
from vlmtap.store.rows import shard_schema
from vlmtap.store.shards import shard_name

SHARD_ROWS = 500


def make_inputs(folder: Path, rows: int) -> list[str]:
    """A CSV manifest, and shards that hold all its ids but every hundredth. Returns the shards' names."""
    for n in range(100):
        (folder / f"{n}.jpg").touch()  # looked for, never read
    with open(folder / "manifest.csv", "w") as manifest:
        manifest.write("id,image,label\n")
        manifest.writelines(f"row{n},{n % 100}.jpg,{n % 1000}\n" for n in range(rows))
    store = Manifest({}, ())
    (folder / MANIFEST).write_bytes(store.to_json())
    row = {"prompt": None, "messages": None, "answer": None, "images": [{"location": None}]}
    digest = row_digest(row, sizes=[0])
    shards = []
    for start in range(0, rows, SHARD_ROWS):
        ids = [f"row{n}" for n in range(start, min(start + SHARD_ROWS, rows)) if n % 100]
        shards.append(shard_name(ids))
        table = pa.Table.from_pylist([{"id": row_id} for row_id in ids], shard_schema(store))
        footer = notes(store, dict.fromkeys(ids, digest), {})
        pq.write_table(table.replace_schema_metadata(footer), folder / shards[-1], write_page_checksum=True)
    return shards


def clocks() -> tuple[float, float]:
    """Seconds on the wall, and of CPU in the driver and every Ray process."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return time.monotonic(), sum(sum(process.cpu_times()[:4]) for process in processes)


def between(start: tuple[float, float], end: tuple[float, float]) -> str:
    return f"{end[0] - start[0]:.1f} s ({end[1] - start[1]:.1f} CPU-s)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as folder, ray_logs(verbose=False), connect(new=True):
        shards = make_inputs(Path(folder), rows)
        started = clocks()
        corpus = find_corpus(f"{folder}/manifest.csv", CorpusSettings())
        backlog = find_backlog(corpus.ids(), None, folder, shards, corpus.dataset())
        counted = clocks()
        selected = configured(backlog.select(corpus.dataset())).materialize().count()
        ended = clocks()
    assert not backlog.changed
    assert selected == backlog.pending == len(range(0, rows, 100))
    print(f"{backlog.pending:,} of {rows:,} rows left, known after {between(started, counted)}")
    print(f"reading the manifest again for those rows: {between(counted, ended)}")
    print(f"driver's peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB")


if __name__ == "__main__":
    main()
