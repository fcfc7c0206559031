"""Time and driver memory to find what is left of a manifest that is 99% stored. No model runs."""

import argparse
import resource
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from vlmtap.corpus import CorpusSettings, find_corpus
from vlmtap.deployments.cluster import connect
from vlmtap.jobs.digests import row_digests
from vlmtap.jobs.ray_data import configured, ray_logs
from vlmtap.jobs.resume.backlog import find_backlog
from vlmtap.jobs.rows import rows_to_requests
from vlmtap.store import Manifest, WriteSession
from vlmtap.store.format.footer import footer_metadata
from vlmtap.store.format.manifest import MANIFEST
from vlmtap.store.format.schema import shard_schema
from vlmtap.store.format.scratch import open_scratch
from vlmtap.store.format.shards import shard_name
from vlmtap.types.settings import PromptSettings, SamplingSettings

SHARD_ROWS = 500
IMAGES = 100
STORE = Manifest({}, ())


def write_manifest(path: Path, rows: int) -> str:
    with open(path, "w") as manifest:
        manifest.write("id,image,label\n")
        manifest.writelines(f"row{n},{n % IMAGES}.jpg,{n % IMAGES}\n" for n in range(rows))
    return str(path)


def make_inputs(folder: Path, rows: int) -> None:
    """A CSV manifest, and shards that hold all its ids but every hundredth."""
    for n in range(IMAGES):
        (folder / f"{n}.jpg").touch()  # looked for, never read
    write_manifest(folder / "manifest.csv", rows)
    (folder / MANIFEST).write_bytes(STORE.to_json())
    first = pa.concat_tables(
        find_corpus(write_manifest(folder / "first.csv", IMAGES), CorpusSettings()).tables()
    )
    digests = [str(digest._replace(content="1" * 8)) for digest in row_digests(first.to_pylist())]
    for start in range(0, rows, SHARD_ROWS):
        stored = {
            f"row{n}": digests[n % IMAGES] for n in range(start, min(start + SHARD_ROWS, rows)) if n % 100
        }
        table = pa.Table.from_pylist([{"id": row_id} for row_id in stored], shard_schema(STORE))
        table = table.replace_schema_metadata(footer_metadata(STORE, stored, {}))
        pq.write_table(table, folder / shard_name(stored), write_page_checksum=True)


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
        make_inputs(Path(folder), rows)
        load = partial(
            rows_to_requests,
            prompt_settings=PromptSettings(),
            sampling=SamplingSettings(),
            taps=(),
            refer=True,
        )
        started = clocks()
        corpus = find_corpus(f"{folder}/manifest.csv", CorpusSettings())
        with WriteSession(folder, STORE) as session, open_scratch() as scratch:
            backlog = find_backlog(scratch, corpus, None, session, load)
        counted = clocks()
        selected = configured(backlog.pending.rows()).materialize().count()
        ended = clocks()
    assert not (backlog.changed.count or backlog.relabelled or backlog.unchecked)
    assert selected == backlog.pending.count == len(range(0, rows, 100))
    print(f"{selected:,} of {rows:,} rows left, known after {between(started, counted)}")
    print(f"picking those rows out of the manifest: {between(counted, ended)}")
    print(f"driver's peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB")


if __name__ == "__main__":
    main()
