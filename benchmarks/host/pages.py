"""CPU time that a job spends on a PDF's page outside its engine, against a plain loop at the same size."""

import argparse
import random
import string
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import pypdfium2
import torch
import transformers as hf

from benchmarks.host import job
from benchmarks.host.hollow import hollow
from benchmarks.speed.workloads import chat_text
from tests.documents import pdf
from vlmtap.actors.pixel_buffer import SharedPixelBuffer
from vlmtap.actors.preprocess.packed_prompt import prepare_and_pack
from vlmtap.actors.preprocess.prompt_processor import PromptProcessor
from vlmtap.jobs.digests import load_with_digests
from vlmtap.jobs.job import Job

_LETTER = (612, 792)
_PAGES_A_FILE = 500
_TIMED_PAGES = 40
_RETRIEVER_PIXELS = {"shortest_edge": 256 * 256, "longest_edge": 768 * 32 * 32}
_FONT = "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"


def write_books(folder: Path, count: int) -> Path:
    """PDFs whose pages each have 55 lines of text, on a colour of their own."""
    folder.mkdir()
    for number in range(count):
        letters = random.Random(number)
        lines = ("".join(letters.choices(string.ascii_lowercase + " " * 5, k=100)) for _ in range(55))
        text = "1 g BT /F 10 Tf 12 TL 60 740 Td " + "".join(f"({line})'" for line in lines) + " ET"
        (folder / f"{number}.pdf").write_bytes(pdf(_PAGES_A_FILE, _LETTER, page=_FONT, draw=text))
    return folder


def write_model(name: str, folder: Path) -> Path:
    hollow(name, folder)
    if name == "qwen3_vl":  # A retriever takes about 768 tokens a page.
        processor = hf.AutoProcessor.from_pretrained(folder)
        patch_size = processor.image_processor.patch_size
        processor.image_processor = hf.Qwen2VLImageProcessor(patch_size=patch_size, size=_RETRIEVER_PIXELS)
        processor.save_pretrained(folder)
    return folder


def seconds_a_page(run: Callable[[int], object]) -> float:
    run(0)
    started = time.process_time()
    for index in range(1, _TIMED_PAGES + 1):
        run(index)
    return (time.process_time() - started) / _TIMED_PAGES


def plain_loop(model: Path, corpus: Path, width: int) -> float:
    processor = hf.AutoProcessor.from_pretrained(model)
    text = chat_text(processor, "Describe it.")
    with pypdfium2.PdfDocument(corpus / "0.pdf") as book:

        def process(index: int) -> None:
            processor(text=[text], images=[[book[index].render(scale=width / _LETTER[0]).to_pil()]])

        return seconds_a_page(process)


def preparer_alone(model: Path, corpus: Path) -> tuple[float, int]:
    """Return a preparer's CPU seconds a page, and the width at which it renders."""
    one = Job.check(corpus / "0.pdf", corpus.parent / "unused", None, {"model": str(model)})
    processor = PromptProcessor(one.plan(gpu=False), for_engine=True)
    requests, _ = load_with_digests(one.loader(), next(one.corpus.tables()))

    def prepare(index: int) -> None:
        with closing(SharedPixelBuffer()) as pixel_buffer:
            prepare_and_pack(processor, requests[index], pixel_buffer.address)

    return seconds_a_page(prepare), processor.prepare(requests[0]).images[0].picture_size[0]


def run(model: Path, corpus: Path, seconds: float) -> dict[str, str]:
    alone, width = preparer_alone(model, corpus)
    plain = plain_loop(model, corpus, width)
    figures = {
        "width in pixels": str(width),
        "plain loop, ms": f"{1000 * plain:.1f}",
        "a preparer alone ÷ plain loop": f"{alone / plain:.2f}",
    }
    if seconds:
        _, net = job.measure(corpus, model, model.with_suffix(".store"), seconds)
        plain = (plain + plain_loop(model, corpus, width)) / 2
        figures |= {f"{role}, ms": f"{1000 * net[role]:.1f}" for role in job.ROLES}
        figures["outside the engine ÷ plain loop"] = f"{(sum(net.values()) - net[job.ENGINE]) / plain:.2f}"
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["llava", "qwen3_vl"], default="qwen3_vl")
    parser.add_argument("--files", type=int, default=12, help=f"of {_PAGES_A_FILE} pages each")
    parser.add_argument("--seconds", type=float, default=25, help="for which the job is watched; 0 runs none")
    args = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary:
        model = write_model(args.model, Path(temporary) / args.model)
        figures = run(model, write_books(Path(temporary) / "books", args.files), args.seconds)
    print(f"| A page | {args.model} |\n|---|---|")
    for measure, figure in figures.items():
        print(f"| {measure} | {figure} |")


if __name__ == "__main__":
    main()
