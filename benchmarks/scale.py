"""Time per row and peak memory of a whole job, on corpora of two sizes and a tiny random model."""

import argparse
import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path

import PIL.Image
import psutil
import pyarrow.parquet as pq

from tests.tiny import build, picture

ROLES = {"ray::ServeReplica": "replica", "VLLM::": "engine", "ray::MapWorker": "feeder"}


def usage(driver: psutil.Process) -> tuple[Counter[str], float]:
    """MiB by role, and CPU seconds in all. Pages that processes share are divided among them."""
    sizes: Counter[str] = Counter()
    cpu_seconds = 0.0
    with suppress(psutil.NoSuchProcess):
        for process in [driver, *driver.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                cpu_seconds += sum(process.cpu_times()[:4])
                title, size = " ".join(process.cmdline()), process.memory_full_info().pss >> 20
                role = next((role for start, role in ROLES.items() if title.startswith(start)), "rest of Ray")
                sizes.update({"driver" if process is driver else role: size, "all": size})
    return sizes, cpu_seconds


@cache
def rows_in(shard: Path) -> int:
    return pq.read_metadata(shard).num_rows


def run(folder: Path, model: Path, images: int, tap: str) -> dict[str, float]:
    corpus, output = folder / f"corpus-{images}", folder / f"store-{images}"
    corpus.mkdir()
    for n in range(images):
        PIL.Image.fromarray(picture(160, 120, n)).save(corpus / f"{n}.jpg")
    command = [sys.executable, "-m", "vlmtap", "extract", corpus, output, "--model", model, "--tap", tap]
    command += ["--batch-size", "100"]  # By default, a small corpus would fill only a shard or two.
    driver = psutil.Popen(command, env=os.environ | {"RAY_ADDRESS": "local"})
    peaks: Counter[str] = Counter()
    arrivals: dict[int, tuple[float, float]] = {}
    while driver.poll() is None:
        sizes, cpu_seconds = usage(driver)
        peaks |= sizes
        stored = sum(map(rows_in, output.glob("part-*.parquet")))
        if 0 < stored < images:  # After the last shard, processes end, and take their CPU time with them.
            arrivals.setdefault(stored, (time.monotonic(), cpu_seconds))
        time.sleep(2)
    if driver.returncode:
        sys.exit(f"the job on {images} images exited with {driver.returncode}")
    if len(arrivals) < 2:
        sys.exit(f"the shards of {images} images all came at once; use more images")
    # From the first shard on, so that the engine's start does not flatter the larger corpus.
    first, last = min(arrivals), max(arrivals)
    rows = last - first
    wall, cpu = (end - start for start, end in zip(arrivals[first], arrivals[last], strict=True))
    figures = {"ms per row": 1000 * wall / rows, "CPU ms per row": 1000 * cpu / rows}
    return figures | {f"peak MiB, {role}": size for role, size in sorted(peaks.items())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs=2, default=[2_000, 20_000])
    parser.add_argument("--tap", default="layer.*:all")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = build("llava_siglip", Path(folder) / "model")
        small, large = (run(Path(folder), model, images, args.tap) for images in args.images)
    print(f"| Images | {args.images[0]:,} | {args.images[1]:,} | Ratio |\n|---|---|---|---|")
    for name, value in small.items():
        print(f"| {name} | {value:,.1f} | {large[name]:,.1f} | {large[name] / value:.2f} |")


if __name__ == "__main__":
    main()
