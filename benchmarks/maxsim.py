"""Exact MaxSim search of a store, beside a plain torch einsum over the same vectors in memory.

Run: python -m benchmarks.maxsim
It writes stores of random pages to TMPDIR, about 2.5 GB at the default size, and reads them from the page
cache. Each search runs in a process of its own, whose peak memory is reported.
"""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from vlmtap.store import Manifest, ShardWriter, WriteSession, open_store
from vlmtap.store.read.store import scan_column
from vlmtap.tools.search.maxsim import best_by_maxsim
from vlmtap.types.record import Column, Record

ROWS, WIDTH, QUERY_ROWS = 768, 128, 20  # ColQwen2's page, and a short question
TOP, SHARD_PAGES, EINSUM_PAGES = 10, 128, 128
FORMS = {"float32": "", "half": "+half", "int8": "+int8", "bits": "+bits"}


def page(number):
    return torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(number))


def write_store(url, pages, form):
    dtype = "float16" if form == "half" else "float32"
    column = Column("x", f"final:all{FORMS[form]}", WIDTH, dtype, one_row=False, per_token=True)
    positions = {"x": torch.arange(ROWS, dtype=torch.int32)}
    patches = {"x": torch.zeros(ROWS, 4, dtype=torch.int32)}
    with WriteSession(url, Manifest({}, (column,))) as session:
        for first in range(0, pages, SHARD_PAGES):
            numbers = range(first, min(first + SHARD_PAGES, pages))
            writer = ShardWriter(session.target, list(map(str, numbers)))
            for number in numbers:
                features = {"x": page(number).to(getattr(torch, dtype))}
                writer.write(Record(str(number), {}, features, positions, patches, [1], [], ""))
            writer.commit()
        session.finish()


def make_queries(count):
    return torch.randn(count, QUERY_ROWS, WIDTH, generator=torch.Generator().manual_seed(2**31))


def search(url, queries):
    hits = best_by_maxsim(scan_column(open_store(url), "x"), list(queries.numpy()), TOP)
    return [[int(hit.id) for hit in own] for own in hits]


def einsum(pages, queries):
    """Pages are scored 128 at a time, as colpali-engine does."""
    scores = [torch.einsum("qtd,prd->qptr", queries, x).amax(3).sum(2) for x in pages.split(EINSUM_PAGES)]
    return torch.cat(scores, 1).topk(TOP).indices.tolist()


def timed(clock, function, *arguments):
    """The result, and the shortest of five runs."""
    seconds = []
    for _ in range(5):
        start = clock()
        result = function(*arguments)
        seconds.append(clock() - start)
    return result, min(seconds)


def peak_megabytes(url):
    search(url, make_queries(16))
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", type=int, default=512)
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time, for a busy machine")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter
    with tempfile.TemporaryDirectory() as folder:
        for form in FORMS:
            write_store(f"{folder}/{form}", args.pages, form)
        pages = torch.stack([page(number) for number in range(args.pages)])
        print(f"{args.pages} pages of {ROWS} x {WIDTH}, {torch.get_num_threads()} threads")
        for queries in map(make_queries, (1, 4, 8, 16)):
            expected, plain = timed(clock, einsum, pages, queries)
            print(f"{len(queries)} at once: einsum {args.pages / plain:,.0f} pages/s")
            for form in FORMS:
                found, seconds = timed(clock, search, f"{folder}/{form}", queries)
                assert form != "float32" or found == expected
                print(f"  {form:8} {args.pages / seconds:8,.0f} pages/s, {plain / seconds:.2f} of einsum's")

        write_store(f"{folder}/large", 10 * args.pages, "float32")
        spawn = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
            few, many = pool.map(peak_megabytes, (f"{folder}/float32", f"{folder}/large"))
        print(f"peak memory: {few:.0f} MB, and {many:.0f} MB at ten times the pages ({many / few:.2f})")


if __name__ == "__main__":
    main()
