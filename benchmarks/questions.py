"""What scores, attention and edits cost, as ratios of images a second."""

import argparse
import itertools
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import torch

from benchmarks.speed import inputs
from benchmarks.speed.process import Contender, in_turns
from benchmarks.speed.report import spread
from benchmarks.speed.workloads import NEW_TOKENS, WORKLOADS, Model, Workload
from vlmtap.actors.preloaded import CPU_ALLOCATOR

_SHARES = Workload("", "layer.*.attention[generated]", "image+sum", new_tokens=NEW_TOKENS)


def ratios(model: Model, folder: Path, images: int, repeats: int) -> Iterator[tuple[str, list[float]]]:
    layer, plain, numbers = f"layer.{model.middle_layer}", WORKLOADS["a"], itertools.count()
    yes = Workload("", "final", 'last+logits+cols[" Yes"," No"]+softmax')
    looked = Workload("", f"{layer}.attention[last]", "image")
    steered = Workload("", "final", "last", edits=(f"{layer}+add[T]",))

    def fresh() -> Path:
        return inputs.fresh_images(folder / f"images-{next(numbers)}", images)

    def race(entries: dict[Contender, Workload]) -> list[float]:
        """The first one's rate over the second's. One more race warms them up."""
        times = [[seconds for seconds, _ in in_turns(entries, fresh()).values()] for _ in range(repeats + 1)]
        return [second / first for first, second in times[1:]]

    with ExitStack() as running:

        def start(kind: str, **arguments: object) -> Contender:
            contender = Contender(kind, folder / f"{next(numbers)}.log", model=model, **arguments)
            running.callback(contender.stop)
            return contender

        # An edit's point is declared by a tap on it.
        taps = [layer, *(workload.tap(model) for workload in (yes, _SHARES))]
        ours, base = start("tapped.Tapped", taps=taps), start("tapped.Tapped", taps=[plain.tap(model)])
        eager = start("hooked.Attending")
        yield "P(yes) against P(no) ÷ `final:last`", race({ours: yes, base: plain})
        yield "one layer's `attention[last]:image` ÷ `final:last`", race({ours: looked, base: plain})
        yield "one `+add` edit ÷ no edit", race({ours: steered, base: plain})
        best = min((1, images), key=lambda size: eager.run(_SHARES, fresh(), batch_size=size)[0])
        eager.run(_SHARES, fresh(), batch_size=best)
        yield "every layer's attention on the image ÷ transformers", race({ours: _SHARES, eager: _SHARES})


def main() -> None:
    fast = torch.cuda.is_available() or torch.cpu.get_capabilities()["avx512_bf16"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["smolvlm", "llava"], default="llava")
    parser.add_argument("--images", type=int, default=256 if torch.cuda.is_available() else 4)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--dtype", default="bfloat16" if fast else "float32")
    args = parser.parse_args()
    os.environ.update(CPU_ALLOCATOR)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        smolvlm = args.model == "smolvlm"
        model = inputs.smolvlm(args.dtype) if smolvlm else inputs.llava(args.dtype, 1, folder / "model")
        print("| Images a second | Ratio |\n|---|---|")
        for name, values in ratios(model, folder, args.images, args.repeats):
            print(f"| {name} | {spread(values)} |", flush=True)


if __name__ == "__main__":
    main()
