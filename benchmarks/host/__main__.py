"""CPU time and bytes that a job spends on a row outside its engine, against a plain loop."""

import argparse
import os
import pickle
import tempfile
import time
from contextlib import closing
from pathlib import Path

import PIL.Image
import torch
import transformers as hf

from benchmarks.host import job
from benchmarks.host.hollow import hollow
from benchmarks.speed.inputs import fresh_images
from benchmarks.speed.workloads import chat_text
from vlmtap.actors.pixel_buffer import SharedPixelBuffer
from vlmtap.actors.preprocess.packed_prompt import prepare_and_pack
from vlmtap.actors.preprocess.prompt_processor import PromptProcessor
from vlmtap.jobs.job import Job

SIZES = {"640x480": (640, 480), "1080p": (1920, 1080)}
_PLAIN_ROWS = 60


def plain_loop(model: Path, corpus: Path) -> float:
    """CPU seconds to decode a file and run the model's processor on it, in one thread."""
    processor = hf.AutoProcessor.from_pretrained(model)
    marks = []
    for file in sorted(corpus.iterdir())[: _PLAIN_ROWS + 1]:
        with PIL.Image.open(file) as image:
            processor(text=[chat_text(processor, "Describe it.")], images=[[image.convert("RGB")]])
        marks.append(time.process_time())
    return (marks[-1] - marks[0]) / _PLAIN_ROWS


def message_bytes(model: Path, corpus: Path, store: Path) -> tuple[int, int, int]:
    """Of one row: to the replica, from its preparer, and on the pixel buffer that the ranks map."""
    one = Job.check(corpus, store, None, {"model": str(model)})
    (request,), _ = one.loader()(one.corpus.head[:1])
    with closing(SharedPixelBuffer()) as pixel_buffer:
        ready = prepare_and_pack(
            PromptProcessor(one.plan(gpu=False), for_engine=True), request, pixel_buffer.address
        )
        return len(pickle.dumps(request)), len(pickle.dumps(ready)), os.fstat(pixel_buffer.address[1]).st_size


def run(model: Path, corpus: Path, store: Path, seconds: float) -> dict[str, str]:
    before = plain_loop(model, corpus)
    busy, net = job.measure(corpus, model, store, seconds)
    plain = (before + plain_loop(model, corpus)) / 2
    outside = sum(net.values()) - net[job.ENGINE]
    sent, prepared, buffered = message_bytes(model, corpus, store)
    return {
        "plain loop, ms": f"{1000 * plain:.1f}",
        **{f"{role}, ms": f"{1000 * net[role]:.1f}" for role in job.ROLES},
        "outside the engine ÷ plain loop": f"{outside / plain:.2f}",
        "replica ÷ plain loop": f"{net[job.REPLICA] / plain:.2f}",
        "idle polling, left out above, ms": f"{1000 * (sum(busy.values()) - sum(net.values())):.1f}",
        "rows a second that one replica could carry": f"{1 / net[job.REPLICA]:,.0f}",
        "feeder to replica, bytes": f"{sent:,}",
        "preparer to replica, bytes": f"{prepared:,}",
        "preparer to ranks, shared bytes": f"{buffered:,}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=["llava", "qwen3_vl"], default=["llava", "qwen3_vl"])
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--images", type=int, default=4000, help="at 640x480, and half as many at 1080p")
    parser.add_argument("--seconds", type=float, default=40, help="for which each job is watched")
    args = parser.parse_args()
    torch.set_num_threads(1)
    columns = {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        models = {name: hollow(name, folder / name) for name in args.models}
        for size in args.sizes:
            corpus = fresh_images(folder / size, args.images // (2 if size == "1080p" else 1), SIZES[size])
            for name, model in models.items():
                columns[f"{name}, {size}"] = run(model, corpus, folder / f"{name}-{size}", args.seconds)
    print(f"| A row | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for measure in next(iter(columns.values())):
        print(f"| {measure} | {' | '.join(column[measure] for column in columns.values())} |")


if __name__ == "__main__":
    main()
