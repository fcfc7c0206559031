"""Images a second of vlmtap and its peers, as JSON, tables and a chart."""

import argparse
import json
import os
import tempfile
from contextlib import closing
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

import torch

from benchmarks.speed import inputs, report
from benchmarks.speed.race import CONTENDERS, HOOKED, OURS, Race, Result
from benchmarks.speed.workloads import WORKLOADS
from vlmtap.actors.preloaded import CPU_ALLOCATOR


def parse() -> argparse.Namespace:
    gpus = torch.cuda.device_count()
    fast_bfloat16 = gpus or torch.cpu.get_capabilities()["avx512_bf16"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a folder for the results")
    parser.add_argument("--models", nargs="+", choices=["smolvlm", "llava"], default=["smolvlm", "llava"])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list("acbdef"))
    parser.add_argument("--skip", nargs="+", choices=set(CONTENDERS) - {OURS, HOOKED}, default=[])
    parser.add_argument(
        "--images", type=int, default=256 if gpus else 8 if fast_bfloat16 else 4, help="in each repeat"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--dtype", default="bfloat16" if fast_bfloat16 else "float32")
    parser.add_argument("--ranks", type=int, default=1, help="of the LLaVA")
    parser.add_argument("--lens-python", help="the Python of an environment that has vllm-lens")
    return parser.parse_args()


def hardware() -> dict[str, object]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return {
        "processor": next(line.partition(": ")[2] for line in lines if line.startswith("model name")),
        "cores": len(os.sched_getaffinity(0)),
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        **{package: metadata.version(package) for package in ("torch", "transformers")},
    }


def main() -> None:
    args = parse()
    os.environ.update(CPU_ALLOCATOR, MALLOC_MMAP_MAX_="0")  # These help every contender, so each gets them.
    contenders = [name for name in CONTENDERS if name not in args.skip]
    settings = {name: getattr(args, name) for name in ("images", "repeats", "dtype", "ranks")}
    args.output.mkdir(parents=True, exist_ok=True)
    results: list[Result] = []
    for name in args.models:
        folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=args.output)).resolve()
        if name == "smolvlm":
            model = inputs.smolvlm(args.dtype)
        else:
            model = inputs.llava(args.dtype, args.ranks, folder / "model")
        with closing(Race(model, folder, args.images, args.repeats, contenders, args.lens_python)) as race:
            for result in race.run([WORKLOADS[letter] for letter in args.workloads]):
                results.append(result)
                content = {"hardware": hardware(), **settings, "results": list(map(asdict, results))}
                (args.output / "speed.json").write_text(json.dumps(content, indent=1) + "\n")
    grid = report.arrange(results)
    print("\n".join(report.tables(grid)))
    report.chart(grid, args.output / "speed.png")


if __name__ == "__main__":
    main()
