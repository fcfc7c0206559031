"""Requests a second with one layer's attention blocked, divided by the same engine's with no edit."""

import argparse
import itertools
import tempfile
import time
from pathlib import Path

import torch

import vlmtap
from benchmarks.speed import inputs
from benchmarks.speed.report import spread


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=128 if torch.cuda.is_available() else 2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--new-tokens", type=int, default=16)
    args = parser.parse_args()
    numbers = itertools.count()
    with (
        tempfile.TemporaryDirectory() as folder,
        vlmtap.load(inputs.SMOLVLM, processor_args={"do_image_splitting": False}) as engine,
    ):

        def seconds(edits: list[str], new_tokens: int) -> float:
            """Each run gets new images, so that neither side finds them in a cache."""
            images = sorted(inputs.fresh_images(Path(folder, str(next(numbers))), args.images).iterdir())
            start = time.perf_counter()
            list(engine.map(images, taps=["final:last"], edits=edits, max_new_tokens=new_tokens))
            return time.perf_counter() - start

        print("| One layer blocked ÷ no edit | Ratio |\n|---|---|")
        for queries, new_tokens in (("text", 0), ("all", args.new_tokens)):
            edit = f"layer.15.attention[{queries}]:image+block"
            seconds([edit], new_tokens)  # The first block also finds the layout of the cache.
            ratios = [seconds([], new_tokens) / seconds([edit], new_tokens) for _ in range(args.repeats)]
            print(f"| `{edit}`, {new_tokens} new tokens | {spread(ratios)} |", flush=True)


if __name__ == "__main__":
    main()
