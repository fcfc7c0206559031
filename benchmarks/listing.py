"""The CPU time and memory that listing a manifest takes, beside pyarrow reading the same file.

    python -m benchmarks.listing --rows 1000000 10000000

Listing is recognising the corpus and turning every row into the one schema, here in a single process. Each
measurement has a process of its own. The manifest has the columns id, image, prompt and label.
"""

import argparse
import json
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import pyarrow.csv
import pyarrow.json

from vlmtap.corpus import CorpusSettings, find_corpus
from vlmtap.corpus.corpus import FileCorpus
from vlmtap.corpus.skipped import Skipped


def write_manifest(path: Path, rows: int, with_ids: bool) -> None:
    names = ["id", "image", "prompt", "label"][not with_ids :]
    with path.open("w") as file:
        if path.suffix == ".csv":
            file.write(",".join(names) + "\n")
        for n in range(rows):
            cells = [f"r{n}", f"images/{n:09}.jpg", f"What is in picture {n}?", f"c{n % 1000}"][
                not with_ids :
            ]
            line = (
                ",".join(cells) if path.suffix == ".csv" else json.dumps(dict(zip(names, cells, strict=True)))
            )
            file.write(line + "\n")


def with_pyarrow(path: Path) -> int:
    return len(pyarrow.csv.read_csv(path) if path.suffix == ".csv" else pyarrow.json.read_json(path))


def with_vlmtap(path: Path) -> int:
    """Includes the count of lines that splits a large manifest among tasks."""
    corpus = find_corpus(path, CorpusSettings())
    assert isinstance(corpus, FileCorpus)
    parts = corpus.parts[0].split(corpus.layout.settings, map)
    return sum(len(table) for part in parts for table in part.tables(corpus.layout, False, Skipped()))


def measure(read, path: Path) -> tuple[int, float, float]:
    """Rows, CPU seconds and peak MiB."""
    pyarrow.array([0])  # Its first call imports pandas, which is no part of reading.
    start = time.process_time()
    rows = read(path)
    return rows, time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--no-ids", action="store_true", help="leave out the id column, so ids are digests")
    arguments = parser.parse_args()
    print("| Format | Rows | pyarrow, s | vlmtap, s | Ratio | Time ÷ first | Peak MiB | Memory ÷ first |")
    print("|---" * 8 + "|")
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, context.Pool(1, maxtasksperchild=1) as pool:
        Path(folder, "images").mkdir()
        Path(folder, f"images/{0:09}.jpg").touch()
        for name in ("csv", "jsonl"):
            path, first = Path(folder, f"m.{name}"), None
            for rows in arguments.rows:
                write_manifest(path, rows, not arguments.no_ids)
                _, baseline, _ = pool.apply(measure, (with_pyarrow, path))
                listed, seconds, peak = pool.apply(measure, (with_vlmtap, path))
                assert listed == rows
                first = first or (seconds, peak)
                print(
                    f"| {name} | {rows:,} | {baseline:.2f} | {seconds:.2f} | {seconds / baseline:.1f} "
                    f"| {seconds / first[0]:.1f} | {peak:.0f} | {peak / first[1]:.2f} |"
                )


if __name__ == "__main__":
    main()
