"""The memory of vLLM's engine core over thousands of different requests, on a tiny random model."""

import argparse
import asyncio
import math
import random
import tempfile
from collections import defaultdict

import psutil

from tests.tiny import build, picture
from vlmtap.actors.engine import Engine
from vlmtap.actors.planning.plan import plan_engine
from vlmtap.types.messages import build_prompt
from vlmtap.types.request import Request
from vlmtap.types.settings import EngineSettings, PromptSettings, SamplingSettings

TAPS = ("layer.*:all", "final:image:mean", "projector")
AT_ONCE, PARTS = 25, 8


def request(number: int) -> Request:
    sizes = random.Random(number)
    prompt = build_prompt(PromptSettings(prompt=f"{number}? " * sizes.randint(1, 20)), 1)
    image = picture(sizes.randint(40, 300), sizes.randint(40, 300), number)
    return Request(str(number), prompt, (image,), TAPS, SamplingSettings(max_new_tokens=number % 3))


async def run(model: str, requests: int) -> None:
    engine = await Engine.start(plan_engine(EngineSettings(model=model), None, True, gpu=False))
    (core,) = (child for child in psutil.Process().children() if child.name().startswith("VLLM::"))
    sizes: dict[int, list[int]] = defaultdict(list)
    try:
        for done in range(AT_ONCE, requests + 1, AT_ONCE):
            await asyncio.gather(*(engine.extract(request(n)) for n in range(done - AT_ONCE, done)))
            sizes[math.ceil(done * PARTS / requests) * requests // PARTS].append(core.memory_info().rss >> 20)
    finally:
        engine.shutdown()
    print("| Up to request |", " | ".join(f"{done:,}" for done in sizes), "|")
    print("|---" * (len(sizes) + 1) + "|")
    for name, pick in [("Least", min), ("Most", max)]:
        print(f"| {name} MiB |", " | ".join(f"{pick(part):,}" for part in sizes.values()), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=48_000)
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(run(str(build("llava_siglip", folder, layers=1)), parser.parse_args().requests))


if __name__ == "__main__":
    main()
