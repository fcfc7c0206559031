"""The time and the driver's peak memory for a new job's first pass over a manifest. No model runs.

    python -m benchmarks.driver --rows 1000000 10000000

The pass is the job's own: Ray tasks read the manifest, and the driver finds repeated ids and the rows to run.
Each measurement has a process and a Ray cluster of its own. `benchmarks.resume` measures a resumed job.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.listing import write_manifest
from vlmtap.corpus import CorpusSettings, find_corpus
from vlmtap.deployments.cluster import connect
from vlmtap.jobs.ray_data import ray_logs
from vlmtap.jobs.resume.backlog import find_backlog
from vlmtap.jobs.rows import rows_to_requests
from vlmtap.store import Manifest, WriteSession
from vlmtap.store.format.scratch import open_scratch
from vlmtap.types.settings import PromptSettings, SamplingSettings


def measure(path: Path) -> tuple[int, float, float]:
    """Rows to run, seconds and peak MiB."""
    load = partial(
        rows_to_requests, prompt_settings=PromptSettings(), sampling=SamplingSettings(), taps=(), refer=True
    )
    with tempfile.TemporaryDirectory() as output, ray_logs(verbose=False), connect(new=True):
        start = time.monotonic()
        with WriteSession(output, Manifest({}, ())) as session, open_scratch() as scratch:
            backlog = find_backlog(scratch, find_corpus(path, CorpusSettings()), None, session, load)
        seconds = time.monotonic() - start
    return backlog.pending.count, seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--format", choices=["csv", "jsonl"], default="csv")
    arguments = parser.parse_args()
    print("| Rows | Seconds | Time ÷ first | Peak MiB | Memory ÷ first |")
    print("|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "images").mkdir()
        Path(folder, f"images/{0:09}.jpg").touch()
        path, first = Path(folder, f"m.{arguments.format}"), None
        for rows in arguments.rows:
            write_manifest(path, rows, with_ids=True)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                listed, seconds, peak = process.submit(measure, path).result()
            assert listed == rows
            first = first or (seconds, peak)
            print(
                f"| {rows:,} | {seconds:.1f} | {seconds / first[0]:.1f} "
                f"| {peak:.0f} | {peak / first[1]:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
