"""The memory of vLLM's engine core over thousands of different requests, on a tiny random model."""

import argparse
import asyncio
import random
import tempfile

import psutil

from tests.tiny import build, picture
from vlmtap.actors.engine import Engine
from vlmtap.actors.plan import plan_engine
from vlmtap.request import Request, single_turn
from vlmtap.settings import EngineSettings, Prompting, Sampling

TAPS = ("layer.*:all", "final:image:mean", "projector")
AT_ONCE = 25


def request(number: int) -> Request:
    sizes = random.Random(number)
    prompt = single_turn(Prompting(prompt=f"{number}? " * sizes.randint(1, 20)), 1)
    image = picture(sizes.randint(40, 300), sizes.randint(40, 300), number)
    return Request(str(number), prompt, (image,), TAPS, Sampling(max_new_tokens=number % 3))


async def run(model: str, requests: int) -> None:
    engine = await Engine.start(plan_engine(EngineSettings(model=model), None, True, gpu=False))
    (core,) = (child for child in psutil.Process().children() if child.name().startswith("VLLM::"))
    sizes = {0: core.memory_info().rss >> 20}
    try:
        for done in range(AT_ONCE, requests + 1, AT_ONCE):
            await asyncio.gather(*(engine.extract(request(n)) for n in range(done - AT_ONCE, done)))
            if done % (requests // 8) < AT_ONCE:
                sizes[done] = core.memory_info().rss >> 20
    finally:
        engine.shutdown()
    print("| Requests |", " | ".join(f"{done:,}" for done in sizes), "|")
    print("|---" * (len(sizes) + 1) + "|")
    print("| MiB |", " | ".join(f"{size:,}" for size in sizes.values()), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=12_000)
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(run(str(build("llava_siglip", folder)), parser.parse_args().requests))


if __name__ == "__main__":
    main()
