"""A replica's memory, with its preparers', on 12-megapixel files and a store that takes a row a second."""

import argparse
import asyncio
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.host.hollow import hollow
from benchmarks.speed.inputs import fresh_images
from vlmtap.actors.engine import Engine
from vlmtap.jobs.job import Job
from vlmtap.types.request import Request

_FILES = 16


def held_mib() -> float:
    """Pages that processes share count once. The pixel buffers count too, though no process need map them."""
    me, total = psutil.Process(), 0
    for process in [me, *(one for one in me.children(True) if "vlmtap::Preparer" in str(one.cmdline()))]:
        total += process.memory_full_info().pss
    for file in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            total += file.stat().st_size * ("memfd:vlmtap" in str(file.readlink()))
    return total / 2**20


async def peaks(job: Job, counts: list[int]) -> None:
    engine, store = await Engine.start(job.plan(gpu=False)), asyncio.Lock()
    requests = [request for rows in job.corpus.tables() for request in job.loader()(rows)[0]]

    async def run_and_store(request: Request) -> None:
        async with engine.admit(request) as run:
            record = await run()
            async with store:
                await asyncio.sleep(1, record)

    print(f"| Rows sent at once | Peak MiB |\n|---|---|\n| 0 | {held_mib():,.0f} |")
    try:
        for count in counts:
            work, peak = asyncio.gather(*(run_and_store(requests[n % _FILES]) for n in range(count))), 0.0
            while not work.done():
                peak = max(peak, await asyncio.to_thread(held_mib))
                await asyncio.sleep(0.2)
            await work
            print(f"| {count} | {peak:,.0f} |", flush=True)
    finally:
        engine.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[64, 256])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        corpus = fresh_images(folder / "corpus", _FILES, (4000, 3000))
        settings = {"model": str(hollow("llava", folder / "model")), "preparers": 2}
        asyncio.run(peaks(Job.check(corpus, folder / "store", ["final:all"], settings), args.rows))


if __name__ == "__main__":
    main()
