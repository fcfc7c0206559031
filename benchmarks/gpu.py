"""Images a second on one GPU, from JPEG files: `vlmtap.load` against transformers behind a DataLoader."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import PIL.Image
import torch
from torch.utils.data import DataLoader

import vlmtap
from benchmarks.speed import inputs
from benchmarks.speed.hooked import Hooked
from benchmarks.speed.workloads import WORKLOADS, Model, Workload, chat_text
from vlmtap.actors.planning.hardware import usable_cores

_FOLDERS = 16
_BATCH_SIZES = (16, 64)

Rows = list[tuple[Path, str]]


class Prefetching(Hooked):
    """Decodes and processes the next batches on the other cores, as a careful script would."""

    def features(self, workload: Workload, rows: Rows) -> Iterator[torch.Tensor]:
        loader = DataLoader(
            rows, self.batch_size, num_workers=usable_cores() - 2, collate_fn=self._process, pin_memory=True
        )
        for batch in loader:
            yield from (output.features[-1] for output in self._run_batch(workload, batch))

    def _process(self, rows: Rows) -> dict[str, torch.Tensor]:
        batch = self._processor(
            text=[chat_text(self._processor, prompt) for _, prompt in rows],
            images=[[PIL.Image.open(file)] for file, _ in rows],
            padding=True,
            return_tensors="pt",
        )
        return dict(batch.to(torch.bfloat16))

    def _inputs(self, batch: Any) -> Any:
        return {name: values.cuda(non_blocking=True) for name, values in batch.items()}


def tapped(engine: Any, model: Model, workload: Workload, rows: Rows) -> Iterator[torch.Tensor]:
    requests = ({"image": file, "prompt": prompt} for file, prompt in rows)
    for record in engine.map(requests, taps=[workload.tap(model)], max_new_tokens=workload.new_tokens):
        yield list(record.features.values())[-1]


def steady_rate(features: Iterator[torch.Tensor], count: int) -> tuple[float, torch.Tensor]:
    """Rows a second after the first quarter, which pays for starting the workers, and the first feature."""
    first, arrivals = next(features), [time.perf_counter()]
    arrivals += [time.perf_counter() for _ in features]
    return (count - count // 4) / (arrivals[-1] - arrivals[count // 4 - 1]), first


def race(workload: Workload, ours: Callable[..., Any], theirs: Prefetching, files: list[Path]) -> str:
    rates: dict[int, float] = {}
    rows = [(file, prompt) for file in files for prompt in workload.prompts][: len(files)]
    own, first = steady_rate(ours(workload, rows), len(rows))
    for theirs.batch_size in _BATCH_SIZES:
        some = rows[: 16 * theirs.batch_size]
        rates[theirs.batch_size], expected = steady_rate(theirs.features(workload, some), len(some))
    rows_compared = 1 if workload.new_tokens else len(expected)
    pair = [torch.atleast_2d(one)[:rows_compared].float() for one in (first, expected)]
    cosine = statistics.mean(torch.cosine_similarity(*pair).tolist())
    best = max(rates, key=rates.__getitem__)
    peer = f"{rates[best]:.0f} at {best}"
    return f"({workload.letter}) | {own:.0f} | {peer} | {own / rates[best]:.2f} | {cosine:.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", default="acdb", help="letters of the workloads in docs/speed.md")
    parser.add_argument("--images", type=int, default=2048, help="for each workload")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        files = {}
        with ProcessPoolExecutor() as pool:
            for letter in args.workloads:
                folders = [Path(folder, f"{letter}{n}") for n in range(_FOLDERS)]
                list(pool.map(partial(inputs.fresh_images, count=args.images // _FOLDERS), folders))
                files[letter] = [file for one in folders for file in sorted(one.iterdir())]
        model = inputs.qwen3_vl(Path(folder, "model"))
        theirs = Prefetching(model)
        print("workload | vlmtap, rows a second | transformers, at its best batch size | ratio | cosine")
        for _, group in groupby(map(WORKLOADS.get, args.workloads), lambda workload: workload.point):
            workloads, started = list(group), time.perf_counter()
            with vlmtap.load(model.path, taps=workloads[0].tap(model)) as engine:
                print(f"loaded in {time.perf_counter() - started:.0f} s", flush=True)
                for workload in workloads:
                    line = race(workload, partial(tapped, engine, model), theirs, files[workload.letter])
                    print(line, flush=True)


if __name__ == "__main__":
    main()
